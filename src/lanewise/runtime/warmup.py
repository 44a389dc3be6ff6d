"""Compiles the kernels of a call for other extents and alignments. Planning needs no memory, so none is allocated."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lanewise.arrays.tensor import geometry
from lanewise.core.checks import integers, normal_axis
from lanewise.core.dtypes import U8
from lanewise.core.errors import ArgumentError, DTypeError, LimitError
from lanewise.core.view import ALIGNMENT
from lanewise.ir import Spec
from lanewise.ops.job import Call
from lanewise.problem import Problem
from lanewise.runtime.call import prepare, read_operands
from lanewise.runtime.operands import Argument, readable_operands, with_arrays
from lanewise.runtime.prepared import Prepared

MAX_SHAPES = 1 << 18  # planning takes about 0.3 ms a shape
EVERY_EXTENT_TO = 1024
SAMPLED_EXTENTS_TO = 1 << 16
# Up to this many arrays are also misaligned one at a time.
SINGLY_MISALIGNED = 4


def warm_up(call: Call, vary: Mapping[int, Iterable[int]] | None) -> int:
    """The number of kernels that the call and its variants use."""
    operation, options, operands = call
    operands = readable_operands(operation, operands)
    addresses: list[Any] = []
    signature = read_operands(operation, operands, addresses, [])
    example = prepare(operation, options, signature)
    name = example.device_name
    aliases = example.check(addresses)
    kernels = {launch.spec for launch in example.bind(name, aliases).schedule.launches}
    if example.is_batch:
        from lanewise.kernels.batch.planner import suits_any_size

        if suits_any_size(example.bind(name, aliases).schedule):
            return len(kernels)

    def compile_for(arguments: Sequence[Argument]) -> frozenset[Spec]:
        with suppress(ArgumentError, DTypeError):  # no call has these extents: they are below a top-k's k, say
            arrays = iter([(each.description, each.geometry) for each in arguments])
            variant = Prepared(operation, options, with_arrays(signature, arrays))
            for check in variant.value_checks:
                check.compile()
            specs = frozenset(launch.spec for launch in variant.schedule(name, aliases).launches)
            if not specs <= kernels:
                variant.bind(name, aliases)
                kernels.update(specs)
            return specs
        return frozenset()

    tables = _tables(example.problem)
    first, kinds = example.arguments[tables.get(0, 0)], set()
    by_indices = range(len(example.arguments)) if 0 in tables else tables.values()
    for extents in _combinations(first.view.shape, vary):
        with suppress(ArgumentError):
            resized = [
                _resized(each, first, {} if each.view.slot in tables else extents, each.view.slot in by_indices)
                for each in example.arguments
            ]
            # Other alignments are tried once for each choice of kernels, order of size and power of two in the extents.
            kind = compile_for(resized), *[(n.bit_length(), min(n & -n, ALIGNMENT)) for n in extents.values()]
            for arguments in () if kind in kinds else _misaligned(resized):
                compile_for(arguments)
            kinds.add(kind)
    return len(kernels)


def _tables(problem: Problem) -> dict[int, int]:
    """The slot of each indexed array that keeps its shape whatever the number of indices, with the slot of those."""
    views = problem.indexed_inputs + problem.indexed_outputs
    return {view.slot: view.lookup.indices.slot for view in views if view.lookup and not view.lookup.indexing.is_along}


def _combinations(shape: tuple[int, ...], vary: Mapping[int, Iterable[int]] | None) -> list[dict[int, int]]:
    if vary is None:
        vary = {0: _usual_extents(shape[0])} if shape else {}
    if not isinstance(vary, Mapping):
        raise ArgumentError("vary maps axes of the first array to their extents, as in {0: range(1, 257)}")
    choices = {
        normal_axis(axis, len(shape), "vary's axis"): integers(_listed(extents), "vary")
        for axis, extents in zip(integers(vary, "vary's axes"), vary.values())
    }
    combinations = list(itertools.islice(itertools.product(*choices.values()), MAX_SHAPES + 1))
    if len(combinations) > MAX_SHAPES:
        raise LimitError(f"vary names more than the limit of {MAX_SHAPES} shapes")
    if any(extent < 0 for extents in choices.values() for extent in extents):
        raise ArgumentError("vary has a negative extent")
    return [{}, *[dict(zip(choices, extents)) for extents in combinations]]


def _listed(extents: Any) -> Any:
    return tuple(itertools.islice(extents, MAX_SHAPES + 1)) if isinstance(extents, Iterable) else extents


def _usual_extents(example: int) -> Iterator[int]:
    """Every small extent. Beyond, four sizes an octave, each as a multiple of every power of two up to 32."""
    yield from range(1, EVERY_EXTENT_TO + 1)
    octave = EVERY_EXTENT_TO
    while octave < max(example, SAMPLED_EXTENTS_TO):
        for quarter in (5, 6, 7, 8):
            yield from (octave * quarter // 4 - short for short in (0, 1, 2, 4, 8, 16, 32))
        octave *= 2


def _resized(argument: Argument, first: Argument, extents: Mapping[int, int], by_indices: bool) -> Argument:
    old, shape = argument.view.shape, list(argument.view.shape)
    for axis, extent in extents.items():
        if (tied := _tied_axis(argument, first, axis, by_indices)) is not None:
            shape[tied] = extent
    if argument.geometry:
        sums = tuple((each.kind, each.axes) for each in argument.geometry.sums)
        dense = geometry(tuple(shape), argument.geometry.layout, argument.geometry.dtype, sums)
        buffer = argument.description._replace(dtype=U8, shape=(dense.size,), strides=(1,))
        return argument._replace(description=buffer, geometry=dense)
    # An axis that followed another with no gap still does. One that left room, as in a slice of a cache, stays put.
    strides, old_reach, reach = list(argument.description.strides), 1, 1
    for axis in sorted(range(len(old)), key=lambda axis: (abs(strides[axis]), -axis)):
        if step := abs(strides[axis]):
            moved = reach if step == old_reach else max(step, reach)
            strides[axis], old_reach, reach = moved * strides[axis] // step, step * old[axis], moved * shape[axis]
    return argument._replace(description=argument.description._replace(shape=tuple(shape), strides=tuple(strides)))


def _tied_axis(argument: Argument, first: Argument, axis: int, by_indices: bool) -> int | None:
    """The axis that grows with one of the first array's: one of the same extent, in the same place if possible."""
    shape, extent = argument.view.shape, first.view.shape[axis]
    if argument is first:
        return axis
    if by_indices:  # which stand for leading axes as a rule, and so do not line up from the end
        return shape.index(extent) if extent in shape else None
    from_end = axis + len(shape) - len(first.view.shape)
    if extent == 1 and shape != first.view.shape and not argument.name.startswith(("out", "xs", "lengths")):
        return None  # it broadcasts
    if from_end >= 0 and shape[from_end] == extent:
        return from_end
    is_broadcast = len(shape) < len(first.view.shape) and not argument.name.startswith(("out", "lengths"))
    return shape.index(extent) if extent in shape and not is_broadcast else None


def _misaligned(arguments: list[Argument]) -> Iterator[list[Argument]]:
    """The arrays as views that start a few elements further on."""
    slots = range(len(arguments))
    groups = [slots, *([slot] for slot in slots if 1 < len(slots) <= SINGLY_MISALIGNED)]
    for group, elements in itertools.product(groups, (1, 2, 4, 8)):
        shifts = {slot: elements * arguments[slot].view.dtype.bytes for slot in group}
        if min(shifts.values()) < ALIGNMENT:
            yield [_shifted(argument, shifts.get(slot, 0)) for slot, argument in enumerate(arguments)]


def _shifted(argument: Argument, shift: int) -> Argument:
    found = argument.description
    return argument._replace(description=found._replace(misalignment=(found.misalignment + shift) % ALIGNMENT))
