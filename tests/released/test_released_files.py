"""Files that release 0.1.0 wrote must open for ever. If a test here fails, change the readers and not the files.

They were made by running this file as a script under that release, commit 1cfebf2.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphweld as gw

HERE = Path(__file__).parent


def waves(*shape, phase=0):
    """Values that depend on no generator of random numbers."""
    return torch.tensor(np.sin(np.arange(np.prod(shape)) * 1.7 + phase).reshape(shape), dtype=torch.float32)


def network():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(36), nn.Linear(36, 3)
    module = nn.Sequential(*layers)
    module.load_state_dict({k: waves(*w.shape, phase=at) / 2 for at, (k, w) in enumerate(module.state_dict().items())})
    return module


def exported():
    return gw.torch.export(network(), (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))


X, LABELS, OPTIONS = waves(5, 2, 6, 6, phase=0.3), torch.arange(5) % 3, {"lr": 0.01, "weight_decay": 0.1}


@pytest.mark.parametrize("options", [{}, {"trust": True}, {"mapped": True}, {"recompile": True}])
def test_a_saved_model_gives_pytorchs_answers(options):
    model = gw.load_model(HERE / "network.gwm", **options)
    for x in (X, X[:2]):
        np.testing.assert_allclose(model(x)[0], network()(x).detach(), atol=1e-5)


def test_a_pickled_model_gives_pytorchs_answers():
    model = pickle.loads((HERE / "network.pickle").read_bytes())
    np.testing.assert_allclose(model(X)[0], network()(X).detach(), atol=1e-5)


def test_a_pickled_model_opens_before_graphweld_is_imported():
    program = "import pickle, sys; assert pickle.load(sys.stdin.buffer).threads == 1"
    subprocess.run([sys.executable, "-c", program], input=(HERE / "network.pickle").read_bytes(), check=True)


def test_a_saved_model_is_a_source_with_its_weights():
    weights = gw.load(HERE / "network.gwm").weights
    for name, weight in network().state_dict().items():
        np.testing.assert_allclose(weights[name], weight, atol=1e-7)


def test_training_goes_on_from_a_checkpoint_as_pytorch_does():
    module, losses = network(), []
    optimizer = torch.optim.AdamW(module.parameters(), **OPTIONS)
    for _ in range(6):
        optimizer.zero_grad()
        (loss := F.cross_entropy(module(X), LABELS)).backward()
        optimizer.step()
        losses.append(loss.item())
    step = gw.train_step(gw.load(HERE / "network.gwm"), "cross_entropy", gw.AdamW(**OPTIONS))
    step.restore(HERE / "after_three_steps.safetensors")
    assert step.steps == 3
    np.testing.assert_allclose([float(step(X, LABELS)) for _ in range(3)], losses[3:], rtol=1e-4)


if __name__ == "__main__":
    gw.compile(exported()).save(HERE / "network.gwm")
    (HERE / "network.pickle").write_bytes(pickle.dumps(gw.load_model(HERE / "network.gwm", threads=1)))
    step = gw.train_step(exported(), "cross_entropy", gw.AdamW(**OPTIONS))
    for _ in range(3):
        step(X, LABELS)
    step.save(HERE / "after_three_steps.safetensors")
