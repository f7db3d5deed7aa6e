import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import grimp
import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.compiler import pipeline
from graphweld.compiler.cache import compiler_sources, folder, limit
from graphweld.ir import TensorType, symbol
from tests.graphs import assert_close, normal, trace

X, ROWS = normal(5, 40), np.array([3, 0])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    gw.compile(trace(ops.exp, X))  # or the first test to compile would also find the shared code in its cache
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    seen, original = [], pipeline.schedule
    monkeypatch.setattr(pipeline, "schedule", lambda *arguments: seen.append(1) or original(*arguments))
    return seen


def layer(weight):
    types = TensorType((symbol("n", 1, 9), 40)), TensorType((2,), np.int64)
    return replace(trace(lambda x, rows: ops.take(x, rows, 0) @ ops.constant(weight), *types), provenance="files")


def check(weight, **options):
    model = gw.compile(layer(weight), **options)
    assert_close(model(X, ROWS)[0], X[ROWS] @ weight)
    return model


def test_a_hit_is_the_same_model_without_compiling(cache, compilations):
    first, second = check(normal(40, 30)), check(normal(40, 30))
    assert len(compilations) == 1
    assert (second.inputs, second.outputs, second.stats) == (first.inputs, first.outputs, first.stats)
    with pytest.raises(gw.RunError, match="out of range"):
        second(X, ROWS + 5)
    with pytest.raises(gw.InputError, match="n <= 9"):
        second(normal(10, 40), ROWS)


def test_any_change_misses(cache, compilations):
    weight = normal(40, 40)
    changed = weight.copy()
    changed[17, 3] += 1
    for variant in (weight, changed, weight.T, weight[::-1]):
        check(variant)
    check(weight, precision="strict")
    assert len(compilations) == 5


@pytest.mark.parametrize("place", [0, 10, 40, 4200, -4000])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_entry_is_rebuilt(cache, compilations, place, damage):
    check(normal(40, 64))
    (entry,) = cache.glob("*.gwc")
    data = bytearray(entry.read_bytes())
    data[place] ^= 1
    entry.write_bytes(data if damage == "flip" else data[:place])
    check(normal(40, 64)), check(normal(40, 64))
    assert len(compilations) == 2


def test_an_entry_that_others_can_write_is_not_run(cache, compilations):
    check(normal(40, 30))
    next(cache.glob("*.gwc")).chmod(0o666)
    check(normal(40, 30))
    assert len(compilations) == 2


def test_the_entries_used_longest_ago_make_room(cache, compilations, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE_MB", "1")
    cache.mkdir()
    (cache / "notes.txt").write_text("not ours")
    for seed in (0, 1, 0, 2, 0):
        check(normal(40, 2500, seed=seed))
    assert len(compilations) == 3
    assert sum(path.stat().st_size for path in cache.glob("*.gwc")) < 10**6
    assert (cache / "notes.txt").exists()


def test_a_cache_that_cannot_be_written_is_no_error(cache, compilations):
    cache.write_text("a file in the way")
    check(normal(40, 30)), check(normal(40, 30))
    assert len(compilations) == 2


def test_processes_may_race_for_one_entry(cache, compilations):
    program = "from tests.compiler.test_cache import *; check(normal(40, 30))"
    racers = [subprocess.Popen([sys.executable, "-c", program], env=os.environ) for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    check(normal(40, 30))
    assert (len(compilations), len(list(cache.glob("*.gwc")))) == (
        0,
        2,
    )  # the model, and the code that all models share


def test_writing_lists_the_folder_only_when_it_is_full(cache, monkeypatch):
    check(normal(40, 30))
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(Path(path)) or listdir(path))
    check(normal(40, 31))
    assert cache not in listed and len(list(cache.glob("*.gwc"))) == 2


@pytest.mark.parametrize("text", [b"", b"-5", b"\xff" * 50, b"9" * 30])
def test_a_damaged_ledger_is_counted_afresh(text, cache):
    check(normal(40, 30))
    (cache / "ledger").write_bytes(text)
    check(normal(40, 31))
    assert int((cache / "ledger").read_bytes()) == sum(path.stat().st_size for path in cache.glob("*.gwc"))


def test_a_killed_writer_leaves_nothing_behind_the_next(cache):
    kill = "from graphweld import pages; pages.write_out = lambda *_: os.kill(os.getpid(), 9)"
    program = f"from tests.compiler.test_cache import *; {kill}; check(normal(40, 30))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert list(cache.glob("drafts/*"))
    check(normal(40, 30))
    assert not list(cache.glob("drafts/*"))


@pytest.mark.parametrize("word", ["off", "OFF", "0", "false", "False", "no", "", " off "])
def test_the_cache_can_be_switched_off(word, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE", word)
    assert folder() is None


@pytest.mark.parametrize(
    ("text", "size"),
    [("0.5", 500_000), ("2GB", 2 * 10**9), ("1.5 g", 1_500_000_000), ("3MiB", 3 << 20), ("0", 0), ("", 4 * 10**9)],
)
def test_the_limit_may_have_a_fraction_or_a_unit(text, size, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE_MB", text)
    assert limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "1,5", "2 GB each"])
def test_a_limit_that_is_no_size_is_refused(text, cache, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE_MB", text)
    with pytest.raises(gw.InputError, match=f"GRAPHWELD_CACHE_MB is '{text}'"):
        check(normal(40, 30))


def test_the_key_covers_every_module_that_the_stages_import():
    graph = grimp.build_graph("graphweld", exclude_type_checking_imports=True, cache_dir=None)
    roots = {"graphweld.compiler.driver", *graph.find_descendants("graphweld.backends")}
    roots |= graph.find_descendants("graphweld.formats")
    modules = roots.union(*map(graph.find_upstream_modules, roots))
    source = Path(gw.__file__).parent.parent
    hashed = {".".join(Path(path).relative_to(source).with_suffix("").parts) for path in compiler_sources()}
    assert "graphweld.interpreter" in modules
    assert modules <= {name.removesuffix(".__init__") for name in hashed}
