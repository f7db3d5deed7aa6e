"""Names many drawings with Dask, on two local workers or the scheduler whose address is given."""

import sys
from contextlib import nullcontext
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from drawings import FIGURES, SIDE, draw

import graphweld as gw

HERE = Path(__file__).parent
BLOCKS, ROWS = 16, 100


def predict(model: gw.Model, rows: da.Array) -> da.Array:
    """The model's only output, for an array that is chunked along its first axis."""
    (output,) = model.outputs.values()
    # As a task of its own, the model is sent once to each worker, and again if that worker is replaced.
    shared = dask.delayed(model, traverse=False)
    run = dask.delayed(lambda model, block: model(block)[0])
    blocks = zip(rows.to_delayed().ravel(), rows.chunks[0], strict=True)
    return da.concatenate([da.from_delayed(run(shared, x), (n, *output.shape[1:]), output.dtype) for x, n in blocks])


def local_cluster() -> LocalCluster:
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=quiet)


def main() -> None:
    shapes = {"image": ("batch", 1, SIDE, SIDE)}
    graph = gw.load(HERE / "figures.txt", weights=HERE / "figures.safetensors", shapes=shapes)
    model = gw.compile(graph, threads=1)  # Dask already runs a task on each core

    rng = np.random.default_rng(2)
    truth = rng.integers(len(FIGURES), size=BLOCKS * ROWS)
    images = np.stack([draw(list(FIGURES)[figure], rng) for figure in truth])
    with nullcontext(sys.argv[1]) if sys.argv[1:] else local_cluster() as cluster, Client(cluster):
        named = predict(model, da.from_array(images, chunks=(ROWS, -1, -1, -1))).argmax(axis=1).compute()
    print(f"{len(named)} drawings, {np.mean(named == truth):.1%} named correctly")


if __name__ == "__main__":
    main()
