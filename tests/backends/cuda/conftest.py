"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from tests.native import RUNNABLE_TARGETS

pytest.importorskip("triton")


def pytest_collection_modifyitems(items):
    """Tests that are borrowed from the CPU run once, not for each of its targets. One takes the interpreter minutes."""

    def is_dropped(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        is_repeat = params.get("target", RUNNABLE_TARGETS[0]) != RUNNABLE_TARGETS[0]
        return item.path.name == "test_whole_graphs.py" and (is_repeat or params.get("name") == "gather in a loop")

    items[:] = [item for item in items if not is_dropped(item)]


@pytest.fixture(autouse=True)
def interpreter_unless_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")


@pytest.fixture(scope="session", autouse=True)
def own_triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield
