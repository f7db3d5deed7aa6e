import subprocess
import sys

import pytest

WORK = """
import atexit, threading

def work():
    import numpy as np
    import graphweld as gw

    np.savez("w.npz", w=np.float32([1, 2]))
    text = "fn (%x: Tensor[(2), float32], %w: Tensor[(2), float32]) { (add(%x, %w), subtract(%w, %x)) }"
    graph = gw.loads(text, weights="w.npz")
    gw.compile(graph).save("m.gwm")
    gw.save(graph, "m.onnx")
    for model in (gw.load_model("m.gwm"), gw.compile(gw.load("m.onnx"))):
        print(model(np.float32([3, 4]))[0], model.stream({"x": "output_0"}).step()[0])
"""


@pytest.mark.parametrize(
    "when",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()",
        "import graphweld.threads, concurrent.futures.thread; atexit.register(work)",
    ],
)
def test_everything_works_after_the_main_thread_has_ended(when, tmp_path):
    done = subprocess.run([sys.executable, "-c", WORK + when], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[4. 6.] [1. 2.]\n" * 2, done.stderr
