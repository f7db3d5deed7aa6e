"""The cycle collector's pace is the caller's again once a graph is built."""

import gc

import pytest

from graphweld.collector import collecting_rarely


@pytest.fixture(autouse=True)
def restored():
    usual = gc.get_threshold()
    yield
    gc.set_threshold(*usual)


def test_the_outermost_call_restores_the_pace_even_after_an_error():
    gc.set_threshold(500, 7, 9)
    with pytest.raises(KeyError), collecting_rarely():
        with collecting_rarely():
            pass
        assert gc.get_threshold()[0] > 500
        raise KeyError
    assert gc.get_threshold() == (500, 7, 9)


@pytest.mark.parametrize("allocations", [0, 10**7])
def test_a_collector_that_is_off_or_slower_is_left_alone(allocations):
    gc.set_threshold(allocations)
    with collecting_rarely():
        assert gc.get_threshold()[0] == allocations
    assert gc.get_threshold()[0] == allocations
