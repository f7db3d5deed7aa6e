"""Trains the example model with PyTorch, and writes its dump and its weights beside this file."""

from pathlib import Path

import numpy as np
import torch
from drawings import FIGURES, SIDE, draw
from safetensors.torch import save_file
from torch import nn

HERE = Path(__file__).parent
WIDTH, STEPS, BATCH = 16, 300, 32


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, WIDTH, 5, stride=2, padding=2)
        self.block = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.widen = nn.Conv2d(WIDTH, 2 * WIDTH, 3, stride=2, padding=1)
        self.head = nn.Linear(2 * WIDTH, len(FIGURES))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image).relu()
        x = (x + self.block(x)).relu()
        return self.head(self.widen(x).relu().mean((2, 3))).softmax(-1)


def train() -> Classifier:
    torch.manual_seed(0)
    model, rng, figures = Classifier(), np.random.default_rng(0), list(FIGURES)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(STEPS):
        labels = torch.randint(len(figures), (BATCH,))
        images = torch.from_numpy(np.stack([draw(figures[label], rng) for label in labels]))
        optimizer.zero_grad()
        nn.functional.nll_loss(model(images).log(), labels).backward()
        optimizer.step()
    return model.eval()


def write(model: Classifier) -> None:
    program = torch.export.export(model, (torch.zeros(1, 1, SIDE, SIDE),))
    (HERE / "figures.txt").write_text(f"{program.graph}\n")
    weights = {name: program.state_dict[key] for name, key in program.graph_signature.inputs_to_parameters.items()}
    save_file(weights, HERE / "figures.safetensors")


if __name__ == "__main__":
    write(train())
