import itertools
import math

import pytest

import graphweld as gw
from graphweld.backends.cpu import peak
from graphweld.backends.cpu.llvm.machine_code import assembly
from graphweld.backends.cpu.targets import TARGETS


def test_every_figure_is_measured(monkeypatch):
    monkeypatch.setattr(peak, "_SECONDS", 1e-9)
    assert all(0 < figure < math.inf for figure in vars(peak.measure(2)).values())


@pytest.mark.parametrize("busy", [range(7), range(5, 12)])
def test_a_busy_spell_does_not_lower_a_figure(busy, monkeypatch):
    monkeypatch.setattr(peak, "_best_time", lambda _: 1.0)
    quiet = peak.measure(1)
    times = (2.0 if trial in busy else 1.0 for trial in itertools.count())
    monkeypatch.setattr(peak, "_best_time", lambda _: next(times))
    assert peak.measure(1) == quiet


@pytest.mark.parametrize(("target", "mnemonic", "count"), [("x86-64-v4", "vfmadd", 24), ("x86-64-v3", "vfmadd", 12)])
def test_every_counted_multiply_add_is_in_the_code(target, mnemonic, count):
    assert assembly([peak._multiply_add(TARGETS[target].machine)], TARGETS[target]).count(mnemonic) == count


def test_threads_are_checked():
    with pytest.raises(gw.InputError, match="threads"):
        peak.measure(0)
