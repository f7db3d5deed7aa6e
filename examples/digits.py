"""Trains a classifier of scikit-learn's handwritten digits. The model is an ONNX graph, and PyTorch is not needed."""

import time

import numpy as np
import onnx.parser
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import graphweld as gw

EPOCHS, BATCH, LR = 30, 32, 1e-2

NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 1, 8, 8] image, float[32, 1, 3, 3] filters, float[32] shifts, float[10, 512] head, float[10] bias)
    => (float[batch, 10] logits)
{
    features = Conv<pads = [1, 1, 1, 1]>(image, filters, shifts)
    active = Relu(features)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    flat = Flatten(pooled)
    logits = Gemm<transB = 1>(flat, head, bias)
}
"""


def main() -> None:
    rng, digits = np.random.default_rng(0), load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    images, unseen, labels, answers = train_test_split(images, digits.target, test_size=0.25, random_state=0)

    graph = gw.loads(onnx.parser.parse_model(NETWORK).SerializeToString())
    graph = graph.bind({name: rng.normal(0, 0.1, x.shape) for name, x in graph.inputs.items() if name != "image"})

    started = time.perf_counter()
    step = gw.train_step(graph, "cross_entropy", gw.AdamW(LR))
    for epoch in track(range(EPOCHS), "training"):
        order = rng.permutation(len(images))
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            step(images[batch], labels[batch], lr=LR * (1 - epoch / EPOCHS))
    print(f"{step.steps} steps in {time.perf_counter() - started:.1f} s, compiling included")

    (logits,) = gw.compile(step.graph())(unseen)
    print(f"held-out accuracy: {np.mean(logits.argmax(1) == answers):.1%}")


if __name__ == "__main__":
    main()
