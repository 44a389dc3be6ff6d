"""Cases that no one plan makes: a forward pass with its backward pass, or an optimiser's step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from lanewise.bench.workload import Call, Case, Input, Rival

Function = Callable[..., Any]
_SLACK = 1e-3  # of a gradient's mean size. Terms that cancel leave an error that goes with theirs, not with the sum's


def with_gradients(function: Function, has_grad: bool, *given: Any) -> tuple[Any, ...]:
    """The result, and a gradient for each float input. With `has_grad`, the last input is the result's gradient."""
    import torch

    grad = given[-1] if has_grad else None
    # New leaves for each call, since a CUDA graph is captured on another stream than old ones would remember.
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in (given[:-1] if has_grad else given)]
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], grad)


def forward_and_backward(
    inputs: Sequence[Input],
    grad: Input | None,
    ours: Function,
    torchs: Function,
    passes: int,
    ligers: Function | None = None,
    graph: bool = True,
) -> Case:
    """A function and its gradients, through autograd. The least traffic is so many passes over the first input.

    `grad` is the result's gradient, or None for a loss. `torchs` is timed eagerly and compiled, and is the reference.
    """
    import torch

    both = partial(partial, with_gradients)

    def is_right(found: Sequence[Any], _: Any, *given: Any) -> bool:
        exact = with_gradients(torchs, bool(grad), *[x.float() if x.is_floating_point() else x for x in given])
        return len(found) == len(exact) and all(map(is_near, found, exact))

    def compiled(*given: Any) -> Callable[[], object]:
        torch.compiler.reset()
        return both(torch.compile(torchs, dynamic=False), bool(grad), *given)

    rivals = [Rival("compile", compiled, "gpu", is_compiled=True)]
    if ligers:  # on copies, since it writes gradients over its inputs
        rivals.append(Rival("liger", lambda *given: both(ligers, bool(grad), *map(torch.clone, given)), "gpu", True))
    return Case(
        [*inputs, grad] if grad else inputs,
        lambda *given: Call(with_gradients, ours, bool(grad), *given),
        lambda _, *given: with_gradients(torchs, bool(grad), *given),
        ("torch",),
        tuple(rivals),
        check=is_right,
        traffic=passes * prod(inputs[0].shape) * getattr(torch, inputs[0].dtype).itemsize,
        takes_out=False,
        graph=graph,
        is_planned=False,
    )


def is_near(found: Any, exact: Any) -> bool:
    """Within a step of its own type, and a little of the mean size."""
    import torch

    limits, size = torch.finfo(found.dtype), exact.abs()
    allowed = limits.eps * (size + limits.tiny) + _SLACK * size.mean()
    return found.shape == exact.shape and bool(((found - exact).abs() <= allowed).all())
