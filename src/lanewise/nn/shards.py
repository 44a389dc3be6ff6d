"""DTensors, as the optimiser sees them: each process works on its own shards. Other tensors pass through unchanged."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lanewise as lw

_ORDINARY = {Tensor, torch.nn.Parameter}


def _distributed() -> Any:
    """torch's module, which whoever has a DTensor has imported."""
    return sys.modules.get("torch.distributed.tensor")


def _is_distributed(x: object) -> bool:
    return bool(_distributed()) and isinstance(x, _distributed().DTensor)


def are_among(tensors: Sequence[Tensor]) -> bool:
    return bool(_distributed()) and not _ORDINARY.issuperset(map(type, tensors)) and any(map(_is_distributed, tensors))


def local(x: Any) -> Any:
    """What is written to it is written to the DTensor."""
    if not _is_distributed(x):
        return x
    shard = x.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # a collective may still be under way


def whole(x: Any) -> Any:
    return (
        local(x.redistribute(placements=[_distributed().Replicate()] * x.device_mesh.ndim)) if _is_distributed(x) else x
    )


def placed_like(grad: Any, weight: Any) -> Any:
    """The gradient of a replicated weight may yet have to be summed."""
    if not _is_distributed(weight):
        return grad
    if any(placement.is_partial() for placement in weight.placements):
        raise lw.ArgumentError("a parameter is a partial sum, which cannot be updated; redistribute it")
    return grad if grad.placements == weight.placements else grad.redistribute(placements=weight.placements)


class Spread(NamedTuple):
    """Along which dimensions of a mesh some tensors are sharded."""

    mesh: Any
    is_sharded: tuple[bool, ...]

    def combined(self, parts: Tensor, operation: str) -> Any:
        """From a value for each shard here, to one for each whole tensor."""
        module = _distributed()
        placements = [module.Partial(operation) if each else module.Replicate() for each in self.is_sharded]
        return whole(module.DTensor.from_local(parts, self.mesh, placements))

    def replicated(self, x: Tensor) -> Any:
        return _distributed().DTensor.from_local(x, self.mesh)


def by_spread(parameters: Sequence[Any], grads: list[Any]) -> dict[Spread | None, list[Tensor]]:
    """This process's shards of the gradients. One that is a partial sum is first summed, in its parameter."""
    if not are_among(grads):
        return {None: grads}
    found: dict[Spread | None, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if _is_distributed(parameter.grad):
            parameter.grad = grad = placed_like(parameter.grad, parameter)
            is_sharded = tuple([not placement.is_replicate() for placement in grad.placements])
            found[Spread(grad.device_mesh, is_sharded)].append(local(grad))
        elif parameter.grad is not None:
            found[None].append(parameter.grad)
    return found
