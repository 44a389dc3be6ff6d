"""torch.func's transforms, and forward-mode differentiation.

grad    the backward pass of the call's problem, whose own calls come back here
jvp     the transpose of that, which is linear in the gradients and so is its own derivative
vmap    one call with a leading axis, or where the operation has no such form, a call for each entry
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from lanewise.core.errors import ArgumentError
from lanewise.integrations.backward import backward_of
from lanewise.integrations.torch import gradients
from lanewise.integrations.torch.namespace import TORCH
from lanewise.integrations.torch.templates import Operand, Outlined, Template, Tensors, stand_in
from lanewise.problem.ordering import DATA_DEPENDENT, Marked


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[torch.Tensor] = []
    template = Template(function, args, kwargs, tensors)
    if gradients.is_wanted(tensors):
        gradients.check(Outlined(template, [stand_in(x.shape, x.dtype) for x in tensors]).prepared)
    results = _Transformed.apply(template, *tensors)  # type: ignore[no-untyped-call]
    return template.finish(results, tensors, args, kwargs)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(template: Template, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(template.make(tensors))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        context.template, *tensors = inputs
        context.count = len(tensors)
        context.save_for_backward(*tensors, *output)
        context.save_for_forward(*tensors, *output)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        found = {}
        if any(grad is not None for grad in grads):
            found = _pullback(context, context.saved_tensors, context.needs_input_grad[1:])(*grads)
        return None, *map(found.get, range(context.count))

    @staticmethod
    def jvp(context: Any, of_template: None, *tangents: Any) -> Any:
        results = context.saved_tensors[context.count :]
        floats = [at for at, result in enumerate(results) if result.is_floating_point() or result.is_complex()]
        if not floats:
            return (None,) * len(results)
        primals = [
            x if tangent is None else unpack_dual(x).primal  # type: ignore[no-untyped-call]
            for x, tangent in zip(context.saved_tensors, tangents)
        ]
        pull = _pullback(context, [*primals, *results], [tangent is not None for tangent in tangents])
        found, push = torch.func.vjp(  # type: ignore[misc]
            lambda grads: pull(*map(grads.get, range(len(results)))),
            {at: torch.zeros_like(results[at]) for at in floats},
        )
        (pushed,) = push({place: tangents[place].to(grad.dtype) for place, grad in found.items()})
        return tuple(map(pushed.get, range(len(results))))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], template: Template, *tensors: torch.Tensor) -> Any:
        are_batched = [axis is not None for axis in axes[1:]]
        tensors = tuple([x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1:])])
        results = _batched(template, tensors, are_batched, info.batch_size)
        return tuple(results), (0,) * len(results)


def _pullback(context: Any, saved: Tensors, are_wanted: Sequence[bool]) -> Callable[..., dict[int, torch.Tensor]]:
    """From the results' gradients to those of the wanted tensors, by their places."""
    tensors, results = saved[: context.count], saved[context.count :]
    outlined = Outlined(context.template, [stand_in(x.shape, x.dtype) for x in tensors])
    gradients.check(outlined.prepared)
    places = outlined.places
    rule = backward_of(TORCH, outlined.problem, [_Needing(tensors[place], are_wanted[place]) for place in places])
    known = [*[tensors[place] for place in places], *results]

    def pull(*grads: Any) -> dict[int, torch.Tensor]:
        found = rule.run({slot: known[slot] for slot in rule.saved}, grads, outlined.numbers)
        return {places[slot]: grad for slot, grad in found.items() if are_wanted[places[slot]]}

    return pull


class _Needing:
    """All that a backward pass is made from. No tensor may be told to need a gradient under a transform."""

    def __init__(self, tensor: torch.Tensor, requires_grad: bool) -> None:
        self.shape, self.dtype, self.requires_grad = tensor.shape, tensor.dtype, requires_grad


def _batched(template: Template, tensors: Tensors, are_batched: Sequence[bool], count: int) -> Sequence[torch.Tensor]:
    """The batched tensors have the batch as their first axis, and so have all results."""
    entries = [stand_in(x.shape[is_batched:], x.dtype) for x, is_batched in zip(tensors, are_batched)]
    outlined = Outlined(template, entries)
    if isinstance(outlined.problem.ordered, Marked):
        raise ArgumentError(DATA_DEPENDENT)
    form = outlined.broadcasting()
    operands = [each for each in form.operands if isinstance(each, Operand)] if form else []
    indexed = [place for each in operands if each.indices is not None for place in (each.place, each.indices)]
    if form and not form.outs and not any(are_batched[place] for place in indexed):
        rank = len(outlined.problem.shape) + 1
        aligned = [x[(slice(None), *[None] * (rank - x.ndim))] if own else x for x, own in zip(tensors, are_batched)]
        results = form.make(form.formula, [x.of(aligned) if isinstance(x, Operand) else x for x in form.operands])
        return [x.reshape(count, *like.shape) for x, like in zip(results, outlined.results())]
    whole = [x if is_batched else x.expand(count, *x.shape) for x, is_batched in zip(tensors, are_batched)]
    if (axis := template.only_axis(entries)) is not None:
        return template.make(whole, axis=axis + 1)
    if not count:
        return [tensors[0].new_empty((0, *like.shape), dtype=like.dtype) for like in outlined.results()]
    return [torch.stack(parts) for parts in zip(*[template.make([x[at] for x in whole]) for at in range(count)])]
