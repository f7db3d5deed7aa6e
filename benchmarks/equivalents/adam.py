"""One training step of a linear layer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class AdamStep(nn.Module):
    """Minimises the sum of the layer's outputs. The layer owns its parameters, so those arguments go unused."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layer = nn.Linear(*reversed(values["params_2"].shape))
        self.layer.load_state_dict({"bias": values["params_1"], "weight": values["params_2"]})
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.01, fused=True)

    def forward(self, bias: Tensor, weight: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        self.optimizer.zero_grad()
        with torch.enable_grad():
            self.layer(x).sum().backward()
        self.optimizer.step()
        return self.layer.bias.detach(), self.layer.weight.detach()
