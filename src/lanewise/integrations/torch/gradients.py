"""Backward passes. That of a map is derived from its formula, and is one kernel too."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import torch

from lanewise.arrays.torch_arrays import TorchLibrary
from lanewise.core.checks import integers
from lanewise.core.errors import ArgumentError
from lanewise.formula.gradient import gradient
from lanewise.formula.tracing import Formula
from lanewise.integrations.torch.encoding import lanewise
from lanewise.ops.job import Scalar
from lanewise.runtime.operands import follow
from lanewise.runtime.prepared import Prepared

Gradients: TypeAlias = dict[int, torch.Tensor]  # by slot


class Request(NamedTuple):
    """A call that has passed its checks."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[Any, ...]
    numbers: list[Any]
    prepared: Prepared

    @property
    def name(self) -> str:
        return "fused" if hasattr(self.function, "_unbind") else str(self.function.__name__)

    def tensors(self) -> list[torch.Tensor]:
        """The tensor in each slot."""
        return [follow(self.operands, argument.path) for argument in self.prepared.arguments]

    def argument(self, name: str) -> Any:
        position, default = _parameter(self.function._describe, name)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@cache
def _parameter(function: Callable[..., Any], name: str) -> tuple[int, Any]:
    parameters = inspect.signature(function).parameters
    return list(parameters).index(name), parameters[name].default


class Rule(NamedTuple):
    """`backward(saved, grads)` gets the tensors that `saved` numbers: the slots' first, and then the results'."""

    saved: Sequence[int]
    backward: Callable[[dict[int, torch.Tensor], Sequence[Any]], Gradients]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compute: Callable[[], Any], rule: Rule, *tensors: torch.Tensor) -> Any:
        results = compute()
        known = (*tensors, *(results if isinstance(results, tuple) else (results,)))
        context.save_for_backward(*[known[place] for place in rule.saved])
        context.set_materialize_grads(False)
        context.rule, context.count = rule, len(tensors)
        return results

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        found = {}
        if any(grad is not None for grad in grads):
            grads = tuple([None if grad is None else grad.resolve_conj().resolve_neg() for grad in grads])
            found = context.rule.backward(dict(zip(context.rule.saved, context.saved_tensors)), grads)
        return None, None, *[found.get(slot) for slot in range(context.count)]


def is_wanted(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def check(request: Request) -> bool:
    """Whether a result can carry a gradient. As in torch an integer cannot; any other loss of one is an error."""
    prepared, remedy = request.prepared, "; detach the tensors, or call under torch.no_grad()"
    if request.kwargs.get("out") is not None:
        raise ArgumentError(f"out= cannot be differentiated, but a tensor needs a gradient{remedy}")
    floats = [result for result in prepared.job.results if result.view.dtype.kind in ("float", "complex")]
    if not floats:
        return False
    if request.name not in _RULES or request.kwargs.get("quantize") is not None:
        raise ArgumentError(f"quantising has no gradient, but a tensor needs one{remedy}")
    if any(result.view.strides is None or result.view.dtype.bits < 8 for result in floats):
        raise ArgumentError(f"an lw.Tensor cannot carry a gradient, but an operand needs one{remedy}")
    for argument in prepared.arguments:
        if argument.geometry or not isinstance(argument.description.library, TorchLibrary):
            raise ArgumentError(f"a tensor needs a gradient, so {argument.name} must be a torch tensor too")
    return True


def attach(request: Request, compute: Callable[[], Any]) -> Any:
    """The results of `compute`, which makes the call, joined to autograd's graph."""
    if not check(request):
        with torch.no_grad():
            return compute()
    if request.name in ("concat", "stack") and request.kwargs.get("post"):
        return _join_and_then_post(request)
    tensors = request.tensors()
    return _Differentiable.apply(compute, _RULES[request.name](request, tensors), *tensors)  # type: ignore[no-untyped-call]


class _Slot(NamedTuple):
    number: int


class _Map:
    """The backward pass of a formula whose arguments are slots and numbers."""

    def __init__(self, formula: Formula, arguments: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        slots = {at: each.number for at, each in enumerate(arguments) if isinstance(each, _Slot)}
        wanted = tuple([at for at, slot in slots.items() if tensors[slot].requires_grad])
        self._formula, self._wanted, derived = formula, wanted, _derive(formula, wanted, None)
        self._arguments = [each if at in derived.used else 0.0 for at, each in enumerate(arguments)]
        self._targets = [(slots[at], tensors[slots[at]].shape, tensors[slots[at]].dtype) for at in wanted]
        self.saved = [slot for at, slot in slots.items() if at in derived.used]

    def backward(self, saved: dict[int, torch.Tensor], grads: Sequence[Any]) -> Gradients:
        used = tuple([index for index, grad in enumerate(grads) if grad is not None])
        derived = _derive(self._formula, self._wanted, None if len(used) == len(grads) else used)
        grads = [grads[index] for index in used]
        shape = grads[0].shape
        arguments = [
            _shared(saved[each.number], shape) if isinstance(each, _Slot) else each for each in self._arguments
        ]
        # A gradient that is yet to be summed keeps the precision in which it was computed.
        types = tuple(
            dtype if own == shape or dtype == torch.float64 else torch.float32
            for (_, own, dtype), passed in zip(self._targets, derived.passed)
            if passed is None
        )
        computed = iter(derived.function(*arguments, *grads, dtype=types) if types else ())
        full = [next(computed) if passed is None else grads[passed] for passed in derived.passed]
        return {slot: _summed(grad, own) for (slot, own, _), grad in zip(self._targets, full) if grad is not None}


class _Derived(NamedTuple):
    function: Any  # of the arguments and then the results' gradients; gives the gradients that need computing
    passed: list[int | None]  # for each wanted argument, the result whose gradient it simply gets
    used: set[int | str]  # the arguments that the function reads


@lru_cache(maxsize=1024)
def _derive(formula: Formula, wanted: tuple[int, ...], results: tuple[int, ...] | None) -> _Derived:
    if not wanted:
        return _Derived(None, [], set())
    whole, count = gradient(formula, wanted, results), formula.argument_count
    passed = [
        int(step.attribute) - count if step.operation == "argument" and int(step.attribute) >= count else None
        for step in [whole.steps[result] for result in whole.results]
    ]
    used = {step.attribute for step in whole.steps if step.operation == "argument"}
    function = lanewise.fuse(lambda *given: [value for value, at in zip(whole(*given), passed) if at is None])
    return _Derived(function, passed, used)


def _shared(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A tensor that broadcasts to the shape, from one whose values may be shared by groups."""
    for axis in range(-min(tensor.dim(), len(shape)), 0):
        if tensor.shape[axis] != 1 and tensor.shape[axis] != shape[axis]:
            tensor = tensor.repeat_interleave(shape[axis] // tensor.shape[axis], axis)
    return tensor if tensor.dim() <= len(shape) else tensor.reshape(())


def _summed(grad: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The adjoint of `_shared` and of broadcasting."""
    if len(shape) > grad.dim():
        return grad.sum().reshape(shape)
    for axis in range(-len(shape), 0):
        if shape[axis] != 1 and shape[axis] != grad.shape[axis]:
            grad = torch.unflatten(grad, axis, (shape[axis], -1)).sum(axis)
    return grad.sum_to_size(shape)


def _map_of(formula: Formula, terms: Sequence[Any], request: Request, tensors: Sequence[torch.Tensor]) -> _Map:
    arguments = [request.numbers[term.position] if isinstance(term, Scalar) else _Slot(term.slot) for term in terms]
    return _Map(formula, arguments, tensors)


def _elementwise(request: Request, tensors: list[torch.Tensor]) -> Rule:
    (stated,) = request.prepared.job.maps
    backward = _map_of(*stated, request, tensors)
    return Rule(backward.saved, backward.backward)


def _fused(request: Request, tensors: list[torch.Tensor]) -> Rule:
    formula, args, _ = request.function._unbind(request.args, request.kwargs)
    slots = map(_Slot, range(len(tensors)))
    backward = _Map(formula, [next(slots) if isinstance(each, torch.Tensor) else each for each in args], tensors)
    return Rule(backward.saved, backward.backward)


def _permute(request: Request, tensors: list[torch.Tensor]) -> Rule:
    axes = [axis % tensors[0].ndim for axis in integers(request.argument("axes"), "axes")]
    inner = _elementwise(request, [tensors[0].permute(axes), *tensors[1:]])

    def backward(saved: dict[int, torch.Tensor], grads: Sequence[Any]) -> Gradients:
        found = inner.backward({slot: x.permute(axes) if slot == 0 else x for slot, x in saved.items()}, grads)
        inverse = [axes.index(axis) for axis in range(len(axes))]
        return {slot: grad.permute(inverse) if slot == 0 else grad for slot, grad in found.items()}

    return Rule(inner.saved, backward)


def _join(request: Request, tensors: list[torch.Tensor]) -> Rule:
    axis, problems = request.argument("axis"), request.prepared.job.maps
    sizes = None if request.name == "stack" else [x.shape[axis] for x in tensors[: len(problems)]]
    pieces = [_map_of(*problem, request, tensors) for problem in problems]

    def backward(saved: dict[int, torch.Tensor], grads: Sequence[Any]) -> Gradients:
        parts = grads[0].unbind(axis) if sizes is None else grads[0].split(sizes, axis)
        return {slot: x for piece, part in zip(pieces, parts) for slot, x in piece.backward(saved, [part]).items()}

    return Rule([slot for piece in pieces for slot in piece.saved], backward)


def _join_and_then_post(request: Request) -> Any:
    """The post-ops' gradient needs the joined value, so here it is kept, in the type of the arithmetic."""
    kwargs, (result,) = dict(request.kwargs), request.prepared.job.results
    last = {name: kwargs.pop(name) for name in ("post", "layout", "saturate") if name in kwargs}
    is_wide = any(view.dtype.name == "f64" for view in request.prepared.views())
    joined = request.function(*request.args, **{**kwargs, "dtype": "f64" if is_wide else "f32"})
    return lanewise.reorder(joined, dtype=result.view.dtype.name, **last)


def _split(request: Request, tensors: list[torch.Tensor]) -> Rule:
    axis, dtype = request.argument("axis"), tensors[0].dtype
    shapes = [result.view.shape for result in request.prepared.job.results]

    def backward(saved: dict[int, torch.Tensor], grads: Sequence[Any]) -> Gradients:
        like = next(grad for grad in grads if grad is not None)
        parts = [like.new_zeros(()).expand(shape) if grad is None else grad for grad, shape in zip(grads, shapes)]
        return {0: lanewise.concat(parts, axis, dtype=dtype)}

    return Rule((), backward)


def _sort(request: Request, tensors: list[torch.Tensor]) -> Rule:
    """For the sorts that give no indices: they are found again, by sorting the keys."""
    axis, descending, count = request.argument("axis"), request.argument("descending"), len(tensors)
    has_offsets = request.argument("offsets") is not None

    def backward(saved: dict[int, torch.Tensor], grads: Sequence[Any]) -> Gradients:
        offsets = saved[count - 1] if has_offsets else None
        indices = lanewise.argsort(saved[0].detach(), axis, descending=descending, offsets=offsets)
        return {slot: grad.scatter(axis, indices, grad) for slot, grad in enumerate(grads) if grad is not None}

    return Rule((0, count - 1) if has_offsets else (0,), backward)


def _by_indices(request: Request, tensors: list[torch.Tensor]) -> Rule:
    axis, shape, place = request.argument("axis"), tensors[0].shape, len(tensors) + 1
    has_gaps = request.name == "topk" and request.argument("lengths") is not None

    def backward(saved: dict[int, torch.Tensor], grads: Sequence[Any]) -> Gradients:
        grad, indices = grads[0], saved[place].long()
        if has_gaps:  # a slot that a short row could not fill has index -1, and no source
            return {0: grad.new_zeros(shape).scatter_add(axis, indices.clamp(min=0), grad.where(indices >= 0, 0))}
        return {0: grad.new_zeros(shape).scatter(axis, indices, grad)}

    return Rule((place,), backward)


_RULES: dict[str, Callable[[Request, list[torch.Tensor]], Rule]] = {
    **dict.fromkeys(("reorder", "binary", "where", "eltwise", "eltwise_backward"), _elementwise),
    **dict.fromkeys(("concat", "stack"), _join),
    **dict.fromkeys(("sort", "sort_pairs"), _sort),
    **dict.fromkeys(("sort_with_indices", "topk"), _by_indices),
    "fused": _fused,
    "permute": _permute,
    "split": _split,
}
