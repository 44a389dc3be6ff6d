"""All that can be settled about a call from its signature, and the little that is left to do at each call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from lanewise.arrays.library import HOST, Allocator, Foreign, Library, Signature
from lanewise.arrays.numpy_arrays import array_at
from lanewise.arrays.tensor import Tensor
from lanewise.arrays.types import to_numpy
from lanewise.core.dtypes import U8
from lanewise.core.errors import ArgumentError, DTypeError, LanewiseError, OutOfMemoryError
from lanewise.core.view import View, row_major_strides
from lanewise.ir import Schedule
from lanewise.ops.job import APART, Aliases, Job, Operation, Result
from lanewise.ops.operands import Operands, Path, follow, memory_of, operand_names
from lanewise.ops.overlap import OverlapCheck, Pair
from lanewise.targets import registry
from lanewise.targets.device import Device, Footprint, Runner


class Bound(NamedTuple):
    """A prepared call on one device."""

    device: Device
    schedule: Schedule
    run: Runner
    allocate_scratch: Allocator | None


class BareLaunch(NamedTuple):
    """What is left of a call that allocates nothing, for as long as none of the pairs' spans meet."""

    pairs: Sequence[Pair]
    find_stream: Callable[[Any], Any] | None
    marks: Sequence[tuple[int, Callable[[Any], None]]]  # for the slots that are written


class NewArray(NamedTuple):
    allocate: Allocator
    wrap: Callable[[Any], Any] | None  # from the library's array to the result, if they differ


class Prepared:
    """An operation with its options, checked against the signature of its operands."""

    def __init__(self, operation: Operation, options: tuple[Hashable, ...], signature: Signature) -> None:
        names = operand_names(operation, len(signature) - 1)
        operands = Operands(signature, names)
        self.arguments = operands.arguments
        self.job = job = Job([argument.geometry for argument in self.arguments])
        self._planner = operation(job, *options, *operands.values)
        first = operands.first_array()
        self._library, self.place = first.description.library, first.description.place
        self.is_host, self._has_addresses = self.place == HOST, isinstance(self.place, str)
        self._bound: dict[tuple[str | None, Aliases], Bound] = {}

        self.integration = next(filter(None, (library.integration(self.place) for library in operands.libraries)), None)
        self._host_checks = job.host_checks if self.is_host else []
        self.find_first = _finder(first.path)
        self._first_is_wrapped = first.geometry is not None
        self._find_stream = None if self.is_host else self._library.stream_finder(self.place)
        self._new = [new_array(self._library, self.place, result) for result in job.results if result.geometry]
        given = {at: result for at, result in enumerate(job.results) if not result.geometry}
        outs = {at: self.arguments[result.view.slot] for at, result in given.items()}
        self._overlap = self._overlap_check(list(given.values())) if given else None
        self._check_overlap = self._overlap and (self._overlap.check if self._has_addresses else self._check_buffers)
        self._given = [(at, out.path[1:]) for at, out in outs.items()]
        self._marks = [(mark, out.path[1:]) for out in outs.values() if (mark := out.description.library.mark_written)]
        self._assemble = job.assemble or (itemgetter(0) if len(job.results) == 1 else tuple)
        # Most calls give one new array of the library's own, and need nothing else.
        is_simple = len(job.results) == len(self._new) == 1 and not (self._new[0].wrap or self._library.publish)
        self._allocate_sole = self._new[0].allocate if is_simple and not job.assemble else None

    def check(self, addresses: Sequence[Any]) -> Aliases:
        """Check what only a call's addresses can tell. Gives the outputs that are in place, if the kernels mind."""
        for view, check in self._host_checks:
            check(array_at(addresses[view.slot], to_numpy(view.dtype), view.shape, view.strides))
        aliases = self._check_overlap(addresses) if self._check_overlap else APART
        return aliases if self.job.in_place_planner else APART

    def schedule(self, name: str | None, aliases: Aliases) -> Schedule:
        """The launches on the named device, or with no name on the one that the arrays are on."""
        planner = self.job.in_place_planner(aliases) if aliases and self.job.in_place_planner else self._planner
        return planner(self._device(name).traits)

    def bind(self, name: str | None, aliases: Aliases) -> Bound:
        """Plan and compile, unless that was done before."""
        if (name, aliases) not in self._bound:
            device, schedule, allocate_scratch = self._device(name), self.schedule(name, aliases), None
            if schedule.scratch_bytes and not self.is_host:
                allocate_scratch = self._library.scratch_allocator(self.place, U8, schedule.scratch_bytes)
            footprints = self.footprints(aliases) if self.is_host else None
            run = device.bind(schedule, footprints) if schedule.launches else _nothing
            self._bound[name, aliases] = Bound(device, schedule, run, allocate_scratch)
        return self._bound[name, aliases]

    def _device(self, name: str | None) -> Device:
        return registry.device(name) if name else _device_at(self.place)

    def run(self, name: str | None, first: Any, out: Any, addresses: list[Any], numbers: list[Any]) -> Any:
        """Make the call on the named device, or on the one that the arrays are on. `first` is the first array."""
        if self.integration:
            raise Foreign(self.integration, "an array that has no address")
        aliases = self.check(addresses) if self._check_overlap or self._host_checks else APART
        bound = self._bound.get((name, aliases)) or self.bind(name, aliases)
        like = first.buffer if self._first_is_wrapped else first
        if self._allocate_sole and not bound.allocate_scratch:
            try:
                array, address = self._allocate_sole(like)
            except self._library.memory_errors as error:
                raise out_of_memory(self._library, error) from error
            addresses.append(address)
            bound.run(addresses, numbers, self._find_stream and self._find_stream(like))
            return array
        arrays = self.allocate(bound.allocate_scratch, like, addresses) if self._new or bound.allocate_scratch else ()
        bound.run(addresses, numbers, self._find_stream and self._find_stream(like))
        for mark, path in self._marks:
            written = follow(out, path) if path else out
            mark(written.buffer if type(written) is Tensor else written)
        return self.results(arrays, like, out) if self._new else out

    def bare_launch(self, bound: Bound) -> BareLaunch | None:
        """`bound` is for calls that are not in place."""
        if self._new or bound.allocate_scratch or self._host_checks or not self._has_addresses:
            return None
        written = [self.arguments[result.view.slot] for result in self.job.results]
        if not self._overlap or self._overlap.pairs is None:
            return None
        marks = [(out.view.slot, mark) for out in written if (mark := out.description.library.mark_written)]
        find_stream = self._find_stream
        if any(argument.geometry for argument in self.arguments):
            marks = [(slot, partial(_on_memory, mark)) for slot, mark in marks]
            find_stream = find_stream and partial(_on_memory, find_stream)
        return BareLaunch(self._overlap.pairs, find_stream, marks)

    def unset_results(self, first: Any, out: Any) -> Any:
        """What `run` would return, with nothing run."""
        like = memory_of(first)
        return self.results(self.allocate(None, like, []), like, out) if self._new else out

    def results(self, arrays: Sequence[Any], like: Any, out: Any) -> Any:
        """What the caller gets, from the new arrays once they are written."""
        publish, results = self._library.publish, []
        for array, (_, wrap) in zip(arrays, self._new):
            array = publish(array, like) if publish else array
            results.append(wrap(array) if wrap else array)
        for position, path in self._given:
            results.insert(position, follow(out, path))
        return self._assemble(results)

    def allocate(self, allocate_scratch: Allocator | None, like: Any, addresses: list[Any]) -> list[Any]:
        """The new results and then the scratch, whose addresses take the next slots."""
        arrays = []
        try:
            for allocate, _ in self._new:
                array, address = allocate(like)
                arrays.append(array)
                addresses.append(address)
            if allocate_scratch:
                array, address = allocate_scratch(like)
                arrays.append(array)
                addresses.append(address)
        except self._library.memory_errors as error:
            raise out_of_memory(self._library, error) from error
        return arrays

    def views(self) -> list[View]:
        """The view in each slot."""
        given = [argument.view for argument in self.arguments]
        return given + [result.view for result in self.job.results if result.geometry]

    def footprints(self, aliases: Aliases = APART) -> list[Footprint]:
        written = {result.view.slot for result in self.job.results}
        read = self.job.read_results | {slot for slot, _ in aliases}
        footprints = []
        for view, geometry in zip(self.views(), self.job.geometries):
            start, stop = (0, geometry.size) if geometry else view.span()
            is_written = view.slot in written
            is_dense = prod(view.padded) * view.dtype.bits == 8 * (stop - start)
            is_read = not is_written or view.slot in read
            footprints.append(Footprint(start, stop, is_read, is_written, is_dense and not is_read))
        return footprints

    def _overlap_check(self, outputs: Sequence[Result]) -> OverlapCheck:
        for out in [self.arguments[output.view.slot] for output in outputs]:
            if not out.description.is_writable:
                raise ArgumentError(f"{out.name} is a read-only {out.description.library.name} array")
        views = [argument.view for argument in self.arguments]
        spans = [(0, each.geometry.size) if each.geometry else each.view.span() for each in self.arguments]
        return OverlapCheck(views, spans, [argument.name for argument in self.arguments], outputs)

    def _check_buffers(self, arrays: Sequence[Any]) -> Aliases:
        from lanewise.arrays.opencl_arrays import position

        assert self._overlap is not None
        return self._overlap.check([position(array) for array in arrays])


def _on_memory(function: Callable[[Any], Any], array: Any) -> Any:
    return function(memory_of(array))


def new_array(library: Library, place: Hashable, result: Result) -> NewArray:
    """How to allocate a result: as the library's own array if it can express one, or else as an lw.Tensor."""
    view, geometry = result.view, result.geometry
    assert geometry is not None
    strides = None if geometry.layout.blocks or geometry.sums else view.strides
    if strides is not None:
        dense = row_major_strides(view.shape)
        is_row_major = view.size == 0 or all(n == 1 or a == b for n, a, b in zip(view.shape, strides, dense))
        if library.expresses(view.dtype, is_row_major):
            return NewArray(library.allocator(place, view.dtype, view.shape, strides), None)
    if view.dtype.kind == "void":
        raise DTypeError(f"{library.name}, the library of the first operand, has no type {view.dtype}; give out=")
    return NewArray(library.allocator(place, U8, (geometry.size,), (1,)), partial(Tensor.over, geometry=geometry))


def out_of_memory(library: Library, error: Exception) -> LanewiseError:
    if isinstance(error, LanewiseError):
        return error
    return OutOfMemoryError(f"{library.name} could not allocate a result or its scratch: {error}")


def _finder(path: Path) -> Callable[[Sequence[Any]], Any]:
    return itemgetter(path[0]) if len(path) == 1 else partial(follow, path=path)


def _device_at(place: Any) -> Device:
    if isinstance(place, str):
        return registry.device(place)
    import pyopencl

    from lanewise.targets import opencl

    return opencl.device_of(pyopencl.CommandQueue(*place))


def _nothing(addresses: Sequence[Any], numbers: Sequence[float], stream: Any) -> None:
    """The runner of an empty schedule."""
