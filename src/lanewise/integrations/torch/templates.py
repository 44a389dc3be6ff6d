"""A call with its tensors set aside, so that it can be made on others: unwrapped ones, batches or shards."""

from __future__ import annotations

from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

import torch

from lanewise.arrays.torch_arrays import to_torch
from lanewise.core.dtypes import F64
from lanewise.core.errors import ArgumentError
from lanewise.core.view import View
from lanewise.formula.text import to_text
from lanewise.formula.tracing import Formula
from lanewise.integrations.torch.encoding import (
    decode,
    encode,
    fused_from,
    lanewise,
    plain,
    plain_arguments,
    rich,
    tensors_in,
)
from lanewise.integrations.torch.outline import outline
from lanewise.ops.formats import Quantized
from lanewise.ops.lookups import fill_of
from lanewise.problem import Scalar, Store

Tensors = Sequence[torch.Tensor]

# These treat all places along the other axes alike and apart, unless they are given one of the keywords below.
_ALONG_ONE_AXIS = frozenset(
    ("argsort", "concat", "sort", "sort_pairs", "sort_with_indices", "split", "stack", "take_along_axis", "topk")
)
_OF_OTHER_SHAPES = ("layout", "lengths", "offsets", "out", "post", "quantize", "scales")


class Template:
    """Its tensors are those that it reads, and then those that it writes."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> None:
        """The call's own are appended to the list."""
        self.function, self._written = function, "target" if function is lanewise.put else "out"
        self._has_one_axis = any(function is getattr(lanewise, name) for name in _ALONG_ONE_AXIS)
        if function is lanewise.put or self._has_one_axis:
            args, kwargs = (), _by_name(function, args, kwargs)
        out = kwargs.get(self._written)
        outs = out if isinstance(out, (tuple, list)) else [out]
        if out is not None and any(each is None or isinstance(each, Quantized) for each in outs):
            raise ArgumentError("for transformed or distributed tensors, out= must give every result, and no Quantized")
        written: list[torch.Tensor] = []
        others = {key: value for key, value in kwargs.items() if key != self._written}
        self._arguments = encode(plain_arguments(function, args, others), tensors, [])
        self._out = encode(plain(out), written, [], tensors)
        self.reads = len(tensors)
        tensors += written
        self._form: Any = None  # of the results, once they are known

    def arguments(self, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = rich(decode(self._arguments, tensors, ()))
        if self._out is not None:
            kwargs[self._written] = rich(decode(self._out, tensors[self.reads :], (), tensors))
        return args, kwargs

    def make(self, tensors: Tensors, **changed: Any) -> list[torch.Tensor]:
        """The tensors of the results. A call that writes is made on copies, and gives those."""
        written = [tensor.clone() for tensor in tensors[self.reads :]]
        args, kwargs = self.arguments([*tensors[: self.reads], *written])
        results = self.function(*args, **kwargs | changed)
        return written or self.taken_apart(results)

    def taken_apart(self, results: Any) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        self._form = encode(plain(results), tensors, [])
        return tensors

    def finish(self, results: Tensors, tensors: Tensors, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the caller gets, who gave these tensors in these arguments."""
        if self._out is None:
            return rich(decode(self._form, results, ()))
        for out, result in zip(tensors[self.reads :], results):
            if result is not out:
                out.copy_(result)
        return kwargs[self._written] if self._written in kwargs else args[0]

    def only_axis(self, tensors: Tensors) -> int | None:
        """Counted from the start of the results, if the call works along one axis of tensors of one rank."""
        _, kwargs = self.arguments(tensors)
        if not self._has_one_axis or kwargs["axis"] is None or {x.ndim for x in tensors} != {tensors[0].ndim or None}:
            return None
        if any(torch.is_tensor(given) or given for given in map(kwargs.get, _OF_OTHER_SHAPES)):
            return None
        return int(kwargs["axis"] % (tensors[0].ndim + (self.function is lanewise.stack)))


def _by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor without memory, and outside any transform."""
    return torch.func.debug_unwrap(torch.empty(shape, dtype=dtype, device="meta"))


class Operand(NamedTuple):
    """One of a template's tensors, by its place, as it stands in a formula."""

    place: int
    view: View
    indices: int | None  # the place of those, if it is indexed

    def of(self, tensors: Tensors) -> Any:
        if self.indices is None:
            return tensors[self.place]
        assert self.view.lookup
        how = self.view.lookup.indexing
        return lanewise.at(tensors[self.place], tensors[self.indices], how.axes, masked=how.masked, fill=fill_of(how))


class Broadcasting(NamedTuple):
    """A call that is a formula of operands which broadcast. Its axes count from the end, so it takes leading ones."""

    formula: Formula
    operands: list[Operand | float]
    outs: list[Operand]
    types: tuple[torch.dtype, ...]
    saturate: bool

    def make(self, formula: Formula, operands: Sequence[Any], outs: Sequence[Any] = ()) -> tuple[torch.Tensor, ...]:
        function = fused_from(to_text(Formula(formula.steps, formula.results, formula.argument_count, True)))
        results: tuple[torch.Tensor, ...] = function(
            *operands, saturate=self.saturate, **({"out": tuple(outs)} if outs else {"dtype": self.types})
        )
        return results


class Outlined:
    """What a template's call comes to for tensors like these, which are stand-ins. It has passed the call's checks."""

    def __init__(self, template: Template, tensors: Tensors) -> None:
        self._template, self.tensors = template, tensors
        self.prepared, self._operands, self.numbers = request = outline(template.function, *template.arguments(tensors))
        self.problem, places = self.prepared.problem, {id(tensor): at for at, tensor in enumerate(tensors)}
        self.places = [places[id(tensors_in(array)[0])] for array in request.tensors()]  # by slot

    def results(self) -> list[torch.Tensor]:
        """Stand-ins for what `Template.make` gives."""
        written = list(self.tensors[self._template.reads :])
        return written or self._template.taken_apart(self.prepared.unset_results(self._operands))

    def broadcasting(self) -> Broadcasting | None:
        problem, results = self.problem, self.prepared.job.results
        stores = [output for output in problem.outputs if type(output) is Store and not output.compensation]
        are_tensors = not any(new.wrap for new in self.prepared.new) and len(results) == len(stores)
        if len(stores) < len(problem.outputs) or not are_tensors or problem.copies:
            return None
        operands = [self._number(given) if type(given) is Scalar else self._operand(given) for given in problem.inputs]
        outs = [None if store.axes else self._operand(store.view) for store in stores] if not self.prepared.new else []
        if any(each is None for each in (*operands, *outs)):
            return None
        types = tuple([to_torch(store.view.dtype) for store in stores])
        return Broadcasting(problem.formula, operands, outs, types, problem.saturate)  # type: ignore[arg-type]

    def _number(self, given: Scalar) -> float:
        number: float = self.numbers[given.position]
        return float(number) if given.dtype is F64 else number

    def _operand(self, view: Any) -> Operand | None:
        if type(view) is not View or self.prepared.arguments[view.slot].geometry:
            return None
        place, lookup = self.places[view.slot], view.lookup
        shape, indices = tuple(self.tensors[place].shape), self.places[lookup.indices.slot] if lookup else None
        if lookup and indices is not None:
            axes = lookup.indexing.axes
            if not axes or lookup.indexing.is_along or lookup.indexing.reduce:
                return None
            shape = (*shape[: axes[0]], *self.tensors[indices].shape, *shape[axes[-1] + 1 :])
        whole = self.problem.shape
        fits = len(shape) <= len(whole) and all(own in (1, extent) for own, extent in zip(shape[::-1], whole[::-1]))
        return Operand(place, view, indices) if fits else None
