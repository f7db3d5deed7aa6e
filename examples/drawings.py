"""Noisy drawings of four figures, of any size and place."""

import numpy as np

SIDE = 24
FIGURES = {
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.85) < 0.2,
    "square": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.85) < 0.2,
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.2) & (np.hypot(x, y) < 1.1),
    "triangle": lambda x, y: (2 * abs(x) < y + 1) & (y < 0.9),
}


def draw(figure: str, rng: np.random.Generator) -> np.ndarray:
    """A float32 image of shape [1, SIDE, SIDE]."""
    radius = rng.uniform(6, 9)
    centre = rng.uniform(radius, SIDE - 1 - radius, (2, 1, 1))
    y, x = (np.indices((SIDE, SIDE)) - centre) / radius
    return (FIGURES[figure](x, y) + rng.normal(0, 0.15, (1, SIDE, SIDE))).astype(np.float32)
