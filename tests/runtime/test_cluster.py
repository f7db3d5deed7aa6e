import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from tests.graphs import assert_close, normal, trace

distributed = pytest.importorskip("distributed")

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_no_row_is_lost_with_a_worker(monkeypatch):
    import dask.array as da

    monkeypatch.syspath_prepend(EXAMPLES)
    batch = importlib.import_module("batch")
    weight, x = normal(20, 7), normal(1003, 20)
    graph = trace(lambda x: ops.tanh(x @ ops.constant(weight)), TensorType((symbol("rows"), 20)))

    def held_back(block, block_id):
        if block_id[0] >= 6:
            distributed.Event("killed").wait()
        return block

    with batch.local_cluster() as cluster, distributed.Client(cluster) as client:
        rows = da.from_array(x, chunks=(100, -1)).map_blocks(held_back, meta=x[:0])
        blocks = batch.predict(gw.compile(graph, threads=1), rows).to_delayed().ravel()
        early = client.compute(list(blocks[:6]))
        distributed.wait(early, timeout=120)
        late = client.compute(list(blocks[6:]))
        # The victim has the only copy of a finished block, and the job is still under way.
        (victim,) = client.who_has(early[:1])[early[0].key]
        processes = client.run(os.getpid)
        assert len(set(processes.values()) - {os.getpid()}) == 2
        os.kill(processes[victim], signal.SIGKILL)
        distributed.Event("killed").set()
        distributed.wait(late, timeout=120)
        results = client.gather([*early, *late])
        assert victim not in client.who_has(early[:1])[early[0].key]
    assert_close(np.concatenate(results), np.tanh(x @ weight))


@pytest.mark.exhaustive
def test_the_example_names_its_drawings():
    printed = subprocess.run([sys.executable, EXAMPLES / "batch.py"], capture_output=True, text=True, check=True).stdout
    count, _, share, *_ = printed.split()
    assert int(count) == 1600
    assert float(share.removesuffix("%")) > 90
