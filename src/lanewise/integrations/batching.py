"""A batch of calls, restated as one call on arrays with a leading axis."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from lanewise.arrays.reading import Static
from lanewise.core.view import Indexing, View
from lanewise.integrations.namespace import Array, Namespace, lanewise
from lanewise.integrations.stated import Stated
from lanewise.ops import arithmetic
from lanewise.ops.formats import Format
from lanewise.problem import Joined, Moved, Permuted, QuantisedStore, Scalar, Scales, Selected, Split, Store
from lanewise.problem.movements import Flip, Pad, Roll
from lanewise.problem.ordering import Kept, Lexical, Quantiles, Routed, Searched
from lanewise.runtime.prepared import Prepared

_SHAPING = ("a", "b", "cond", "x", "grad", "src", "dst", "args")  # operands that give a map its shape
_FIRST_TERM = re.compile(r"\s*(\([^)]*\)|\w+)")


class Batched(NamedTuple):
    """Each result of the call holds those of the entries in turn, after its first few axes."""

    stated: Stated
    arrays: list[Array]
    leading: int = 0


def batched(
    xp: Namespace, stated: Stated, entry: Prepared, arrays: Sequence[Array], are_batched: Sequence[bool]
) -> Batched | None:
    """The arrays that are batched have the batch as their first axis. None if the operation has no such form.

    The call may yet fail its checks, as one with an axis too many does.
    """
    options = stated.named_options
    if any(argument.geometry for argument in entry.arguments) or options.get("layout") or options.get("compensation"):
        return None
    return _Batch(xp, stated, entry, arrays, are_batched).restated()


class _Batch:
    def __init__(
        self, xp: Namespace, stated: Stated, entry: Prepared, arrays: Sequence[Array], are_batched: Sequence[bool]
    ) -> None:
        self._xp, self._stated, self._entry, self._problem = xp, stated, entry, entry.problem
        self._arrays, self._are_batched = list(arrays), are_batched
        self._shapes = [argument.view.shape for argument in entry.arguments]
        self._count = next(x.shape[0] for x, is_batched in zip(arrays, are_batched) if is_batched)

    def restated(self) -> Batched | None:
        problem = self._problem
        first, output = problem.inputs[0], problem.outputs[0]
        if problem.copies:
            return self._of_put()
        if problem.is_quantised and not all(map(_keeps_entries_apart, self._formats())):
            return None
        is_map = all(isinstance(given, View | Scalar | Permuted | Scales) for given in problem.inputs)
        if is_map and isinstance(output, Store | QuantisedStore):
            return self._of_map()
        looked_up = self._look_up(None)
        slots = [slot for slot in range(len(self._arrays)) if slot not in looked_up]
        if isinstance(first, Moved):
            return self._of_movement(first)
        if looked_up and not isinstance(output, Split) and not (isinstance(first, Joined) and len(problem.inputs) == 1):
            return None
        if isinstance(first, Joined):
            pieces = [piece.slot for piece in first.pieces if not piece.lookup]
            self._align(set(slots) - set(pieces))
            return self._with(pieces, axis=first.axis + 1)
        if isinstance(output, Selected) and not (output.segments or output.runs):
            if output.flattens or not self._shapes[0]:
                self._flatten([view.slot for view in problem.inputs if isinstance(view, View)])
            return self._with(slots, axis=output.axis + 1)
        if isinstance(output, Split) or (isinstance(output, Lexical) and type(self._stated.operands[0]) is tuple):
            return self._with(slots, axis=output.axis + 1) if self._shapes[0] else None
        if isinstance(output, Kept) and len(slots) == 2 and not self._are_batched[1] and output.results:
            if output.axis is None:
                self._flatten([0])
            return self._with([], axis=(output.axis or 0) + 1) if "axis" in self._stated.named_options else None
        if isinstance(output, Searched):
            return None if self._are_batched[0] else self._with([])
        if any(self._are_batched[1:]):
            return None
        if isinstance(output, Quantiles):
            leading = len(output.view.shape) - len(problem.shape)
            return self._with([], axes=_shifted(output.axes))._replace(leading=leading)
        if isinstance(output, Routed):
            tokens, experts = problem.shape
            self._arrays[0] = self._arrays[0].reshape(self._count * tokens, experts)
            return self._with([])
        return None

    def _with(self, slots: Sequence[int], **options: Any) -> Batched:
        """With the batch in all of these slots."""
        self._repeat(slots)
        return Batched(self._stated.with_options(**options), self._arrays)

    def _repeat(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if not self._are_batched[slot] and self._arrays[slot].ndim == len(self._shapes[slot]):
                self._arrays[slot] = self._xp.broadcast(self._arrays[slot], (self._count, *self._shapes[slot]))

    def _flatten(self, slots: Sequence[int]) -> None:
        self._repeat(slots)
        for slot in slots:
            self._arrays[slot] = self._arrays[slot].reshape(self._count, prod(self._shapes[slot]))

    def _align(self, slots: Iterable[int]) -> None:
        """So that they broadcast against the batch of problems."""
        for slot in slots:
            if self._are_batched[slot] or self._shapes[slot]:
                ones = (1,) * (len(self._problem.shape) - len(self._shapes[slot]))
                count = self._count if self._are_batched[slot] else 1
                self._arrays[slot] = self._arrays[slot].reshape(count, *ones, *self._shapes[slot])

    def _formats(self) -> list[Format]:
        options = self._stated.named_options
        formats = options["options"][-1] if "options" in options else options["formats"]
        return [each for each in (formats if isinstance(formats, tuple) else [formats]) if each]

    def _of_map(self) -> Batched:
        problem, arguments, options = self._problem, self._entry.arguments, self._stated.named_options
        looked_up = self._look_up(len(problem.shape))
        self._align([slot for slot in range(len(arguments)) if slot not in looked_up])
        shaping = [at for at, argument in enumerate(arguments) if re.split(r"\W", argument.name)[0] in _SHAPING]
        if shaping and not any(self._are_batched[slot] or slot in looked_up for slot in shaping):
            x = self._arrays[shaping[0]]
            self._arrays[shaping[0]] = self._xp.broadcast(x, (self._count, *(x.shape[1:] or [1] * len(problem.shape))))
        if "keepdims" in options:
            return Batched(as_fused(self._stated, self._entry), self._arrays)
        axes = _shifted(problem.inputs[0].axes) if isinstance(problem.inputs[0], Permuted) else None
        return self._with([], formula=problem.formula, axes=None if axes is None else (0, *axes), equal_groups=True)

    def _look_up(self, rank: int | None) -> set[int]:
        """Gives each indexed input the batch and then this many axes, or its own. The result is their slots."""
        slots = set()
        for view in self._problem.indexed_inputs:
            assert view.lookup
            x, indices = view.slot, view.lookup.indices.slot
            how, path = self._indexing(x, indices, view.lookup.indexing, rank), self._entry.arguments[x].path
            if "indexing" in self._stated.named_options:
                self._stated = self._stated.with_options(indexing=how)
            else:
                self._stated = self._stated.with_operand((*path[:-1], 2), Static(how))
            slots |= {x, indices}
        return slots

    def _indexing(self, x: int, indices: int, how: Indexing, rank: int | None) -> Indexing:
        assert how.axes
        arrays, shape, own = self._arrays, self._shapes[x], self._shapes[indices]
        if how.is_along:
            for slot in (x, indices):
                arrays[slot] = arrays[slot] if self._are_batched[slot] else arrays[slot][None]
            return how._replace(axes=_shifted(how.axes))
        ones = (1,) * (0 if rank is None else rank - len(shape) + len(how.axes) - len(own))
        if self._are_batched[x] and not self._are_batched[indices]:
            arrays[x] = arrays[x].reshape(self._count, *ones, *shape)
            return how._replace(axes=tuple([axis + 1 + len(ones) for axis in how.axes]))
        self._repeat([indices])
        outer = (*[self._count] * self._are_batched[x], *shape[: how.axes[0]])
        if outer:
            arrays[indices] = self._positions(arrays[indices], outer, shape, how)
        arrays[indices] = arrays[indices].reshape(self._count, *ones, *shape[: how.axes[0]], *own)
        return how._replace(axes=tuple(range(len(outer) + len(how.axes))))

    def _positions(self, indices: Array, outer: tuple[int, ...], shape: Sequence[int], how: Indexing) -> Array:
        """Row-major among the outer axes and the indexed ones. An index that is out of range stays so."""
        assert how.axes
        extent, (count, *own) = prod([shape[axis] for axis in how.axes]), indices.shape
        total, module = prod(outer) * extent, self._xp.module
        dtype = module.int32 if max(total, prod(outer)) < 1 << 31 else module.int64
        rows = self._xp.arange(indices, prod(outer), dtype).reshape((*outer, *[1] * len(own)))
        return _position(rows, indices.reshape(count, *[1] * how.axes[0], *own), extent, total, how.masked, dtype=dtype)

    def _of_put(self) -> Batched:
        (store,) = self._problem.outputs
        assert isinstance(store, Store) and store.view.lookup and store.view.lookup.indexing.axes
        how = store.view.lookup.indexing._replace(reduce=None)
        self._align(range(2, len(self._arrays)))
        axes = _shifted(store.view.lookup.indexing.axes)
        if self._are_batched[1]:
            outer = (self._count, *self._shapes[0][: axes[0] - 1])
            self._arrays[1] = self._positions(self._arrays[1], outer, self._shapes[0], how)
            axes = tuple(range(axes[-1] + 1))
        self._repeat([0])
        return self._with([], indexing=how._replace(axes=axes))

    def _of_movement(self, moved: Moved) -> Batched | None:
        movement, slots, options = moved.movement, range(len(self._arrays)), self._stated.named_options
        axes = _shifted(range(len(self._shapes[0])))
        if isinstance(movement, Flip):
            return self._with(slots, axes=_shifted(movement.axes))
        if isinstance(movement, Roll):
            if movement.is_flat:
                self._flatten(slots)
            return self._with(slots, shifts=movement.shifts, axes=(1,) if movement.is_flat else axes)
        if isinstance(movement, Pad):
            constants = options["constants"]
            return self._with(
                slots, axes=axes, rows=movement.widths, constants=constants[: len(constants) > 1] + constants
            )
        before, after = options["pattern"].split("->")
        name = "b" * (len(before) + len(after))  # which no axis has
        term = _FIRST_TERM.match(before)
        if moved.is_list and not term:
            return None
        at = term.end() if term and moved.is_list else 0
        return self._with(slots, pattern=f"{before[:at]} {name} {before[at:]} -> {name} {after}")


def as_fused(stated: Stated, prepared: Prepared) -> Stated:
    """A reduction or a scan as the fused function of its formula, whose result keeps all axes."""
    (store,) = prepared.problem.outputs
    assert isinstance(store, Store)
    call = arithmetic.fused(
        prepared.problem.formula, None, store.view.dtype.name, True, None, stated.operands[:1], None
    )
    return Stated(*call)


def _shifted(axes: Iterable[int]) -> tuple[int, ...]:
    return tuple([axis + 1 for axis in axes])


def _keeps_entries_apart(format: Format) -> bool:
    is_plain = format.scale_layout == format.data_layout == "row_major" and not format._recipe.has_tensor_scale
    return is_plain and format.axis < 0 and format.group != "tensor"


@lanewise.fuse  # type: ignore[untyped-decorator]
def _position(row: Any, index: Any, extent: Any, total: Any, masked: bool) -> Any:
    along = index if masked else lanewise.math.where(index < 0, index + extent, index)
    return lanewise.math.where((along >= 0) & (along < extent), row * extent + along, total)
