"""Compiles a small convolutional network from its PyTorch dump, and has it name some drawings."""

import statistics
import time
import timeit
from pathlib import Path

import numpy as np
from drawings import FIGURES, SIDE, draw

import graphweld as gw

HERE = Path(__file__).parent

started = time.perf_counter()
graph = gw.load(HERE / "figures.txt", weights=HERE / "figures.safetensors", shapes={"image": (1, 1, SIDE, SIDE)})
model = gw.compile(graph)
print(f"read and compiled in {time.perf_counter() - started:.2f} s: {model.inputs} -> {model.outputs}\n")

rng = np.random.default_rng(1)
images = [draw(figure, rng)[None] for figure in FIGURES]
for row in np.concatenate(images, axis=-1)[0, 0, ::2]:
    print("".join(np.where(row > 0.5, "#", " ")).rstrip())
for image in images:
    (probabilities,) = model(image)
    print(f"{list(FIGURES)[probabilities.argmax()]} {probabilities.max():.0%}".center(SIDE), end="")

compiled = statistics.median(timeit.repeat(lambda: model(images[0]), number=200, repeat=9)) / 200
interpreted = statistics.median(timeit.repeat(lambda: gw.interpret(graph, images[0]), number=1, repeat=9))
print(f"\n\none call: {compiled * 1e6:.1f} us compiled, {interpreted * 1e6:.0f} us in the NumPy interpreter")
