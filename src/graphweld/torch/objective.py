"""A module and its loss as one graph, whose inputs are the batch and then every parameter and buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from graphweld.errors import Error, InputError, UnsupportedError
from graphweld.ir import Graph
from graphweld.torch.exporting import export
from graphweld.torch.optimizers import refuse

_OUR_OPERATIONS = "GeneratedBackwardFor_graphweld_"  # how PyTorch names the gradient of a recurrent layer's stand-in


class Objective(nn.Module):
    def __init__(self, module: nn.Module, loss_fn: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.loss_fn = module, loss_fn

    def forward(self, *batch: torch.Tensor) -> Any:
        return self.loss_fn(self.module(*batch[:-1]), batch[-1])

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def graph(self, batch: Sequence[torch.Tensor]) -> Graph:
        self._check_gradients_are_plain()
        tensors = self.tensors()
        # The tracer would take an input that is also the target for one argument.
        examples = [x.detach().clone() for x in batch], list(tensors.values())
        try:
            with torch.enable_grad():
                graph = export(_Pure(self), examples)
        except UnsupportedError as error:
            raise (error.__cause__ if isinstance(error.__cause__, Error) else error) from error.__cause__
        names = (*(f"input {at}" for at in range(len(batch) - 1)), "target", *tensors)
        renamed = dict(zip(graph.input_names, names, strict=True))
        return replace(graph, input_names=names, written=tuple(renamed[name] for name in graph.written))

    def _check_gradients_are_plain(self) -> None:
        for name, weight in self.named_parameters():
            if weight._backward_hooks or weight._post_accumulate_grad_hooks:
                raise refuse(f"the gradient hook on {name}")
        for name, part in self.named_modules():
            if isinstance(part, nn.parallel.DistributedDataParallel):
                raise refuse("the averaging that DistributedDataParallel does")
            if part._backward_hooks or part._backward_pre_hooks:
                raise refuse(f"the backward hook on {name}")
            for option in ("sparse", "scale_grad_by_freq"):
                if isinstance(part, nn.Embedding | nn.EmbeddingBag) and getattr(part, option):
                    raise refuse(f"{option}=True in {name}")


class _Pure(nn.Module):
    """The objective as a function of its tensors, which the tracer then takes for inputs."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self._hidden = (objective,)

    def forward(self, batch: list[torch.Tensor], tensors: list[torch.Tensor]) -> torch.Tensor:
        (objective,) = self._hidden
        named = dict(zip(objective.tensors(), tensors))
        loss = torch.func.functional_call(objective, named, tuple(batch))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{loss.dtype}{list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InputError(f"the loss is {found}", remedy="Make loss_fn return one floating-point number.")
        _check_no_custom_backward(loss)
        for tensor, now in zip(tensors, named.values()):
            if now is not tensor:  # the module assigned to a buffer
                tensor.detach().copy_(now.detach())
        return loss.reshape(())


def _check_no_custom_backward(loss: torch.Tensor) -> None:
    """The trace holds only the forward half of a `torch.autograd.Function`."""
    pending, seen = [loss.grad_fn], {None, loss.grad_fn}
    while pending:
        node: Any = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction) and _OUR_OPERATIONS not in node.name():
            raise refuse(f"the custom gradient {type(node).__name__}")
        following = {earlier for earlier, _ in getattr(node, "next_functions", ())} - seen
        pending += following
        seen |= following
