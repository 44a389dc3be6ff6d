"""A GPU's pad or roll of a dense array, in one launch that writes whole vectors.

As slices, a narrow border is a launch of its own, and each of its rows shares sectors with the interior: on an H100,
RGB images of 224 x 224 take 1.58 x a copy so, and 0.99 here. A thread takes aligned vectors of the flat result, and
works out where each one's first element comes from. Along an axis there are three *zones*: before the source, the
source, and after it. For a row of ten, reflected by one:

    result     b a b c | d e f g | h i j i
    is whole      no       yes       no         a vector is whole if its sources are neighbours

In long rows nearly all are whole, and take one misaligned load. The others are listed in shared memory, and then go an
element to a thread, so that no warp waits for a few of its lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lanewise import ir
from lanewise.blocks.vectors import load_misaligned, store_vector
from lanewise.core.dtypes import POINTER, S32, U32, U64, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.core.view import View, row_major_strides
from lanewise.ir import Address, Entry, Kernel, Launch, Value
from lanewise.kernels.moved.views import strides_of
from lanewise.problem.maps import Computation, Map

THREADS = 256
UNROLL = 2  # on an H100, 4 is 2 % slower on long rows and 20 % on short ones
LISTED_UNROLL = 4  # where a thread has several listed elements
_REACH = (1 << 31) - (1 << 20)  # positions and offsets have 32 bits


class Zones(NamedTuple):
    """Along an axis, index i of the result is j = i - `before` of the source.

    Where j is below 0 it is `low + step * j` instead, and where it is beyond the source, `high + step * j`.
    """

    before: int
    low: int
    high: int
    step: int


class _Axis(NamedTuple):
    total: int
    extent: int
    stride: int
    zones: Zones | None


class _Source(NamedTuple):
    offset: Value
    neighbours: Value  # from here on, so many of the result's elements are neighbours in the source, or all constant
    is_constant: Value | None


class ZonesKernel(NamedTuple):
    computation: Computation
    source: DType  # both raw
    result: DType
    has_zones: tuple[bool, ...]  # for each axis, the innermost first. The first that has is the last of a row
    is_constant: bool  # the outer zones hold one value
    threads: int
    listed_unroll: int

    @property
    def width(self) -> int:
        return ir.VECTOR_BYTES // max(self.source.bytes, self.result.bytes)

    def build(self, traits: Traits) -> Kernel:
        with ir.building("zones", traits, self.threads) as builder:
            vectors, size = self.threads * UNROLL, ir.parameter("size", U32)
            count, listed = ir.shared_memory(4), ir.shared_memory(4 * vectors)
            ir.store(count, 0, ir.constant(0, U32), mask=ir.thread_index().equal(0))
            ir.barrier()
            first = (ir.block_index() * vectors + ir.thread_index()) * self.width
            positions = [first + turn * self.threads * self.width for turn in range(UNROLL)]
            sources = list(map(self._locate, positions))
            are_whole = [(each.neighbours >= self.width) & (at < size) for at, each in zip(positions, sources)]
            for position, is_whole in zip(positions, are_whole):
                with ir.when(~is_whole & (position < size)):
                    ir.store(listed, ir.atomic("add", count, 0, ir.constant(1, U32)), position)
            ir.barrier()
            self._move(positions, sources, are_whole, self.width)
            items = ir.load(count, 0, U32) * self.width
            with ir.count(ir.thread_index(), items, self.threads * self.listed_unroll) as first_item:
                own = [first_item + turn * self.threads for turn in range(self.listed_unroll)]
                positions = [ir.load(listed, at // self.width, U32, mask=at < items) + at % self.width for at in own]
                masks = [(at < items) & (position < size) for at, position in zip(own, positions)]
                self._move(positions, list(map(self._locate, positions)), masks, 1)
        return builder.finish()

    def _locate(self, position: Value) -> _Source:
        """Inner axes without zones, and the first with them, are contiguous in the source."""
        rank, row = len(self.has_zones), self.has_zones.index(True)
        totals, extents, strides = (ir.parameters(name, S32, rank) for name in ("totals", "extents", "strides"))
        indices = [digit.to(S32) for digit in ir.digits(position, "radices", rank)] if rank > 1 else [position.to(S32)]
        offset, is_inside = ir.constant(0, S32), []
        neighbours = totals[0] - indices[0] if row else ir.constant(1, S32)
        for axis, index in enumerate(indices):
            if self.has_zones[axis]:
                before, low, high, step = ir.parameters(f"zones{axis}", S32, 4)
                own = index - before
                is_before, is_own = own < 0, own.to(U32) < extents[axis].to(U32)
                if axis == row:
                    end = ir.select(is_own, ir.minimum(before + extents[axis], totals[axis]), totals[axis])
                    further = ir.select(is_before, before, end) - index - 1
                    further = further if self.is_constant else ir.select(is_own | step.equal(1), further, 0)
                    neighbours += further * totals[0] if row else further
                is_inside.append(is_own)
                index = (
                    own if self.is_constant else ir.select(is_own, own, ir.select(is_before, low, high) + step * own)
                )
            offset += index * strides[axis] if axis else index
        all_inside = ir.all_of(is_inside)
        return _Source(offset, neighbours, ~all_inside if self.is_constant and all_inside is not None else None)

    def _move(self, positions: Sequence[Value], sources: Sequence[_Source], masks: Sequence[Value], width: int) -> None:
        loaded = []
        for source, mask in zip(sources, masks):
            pointer = ir.advance(ir.parameter("source", POINTER), source.offset, self.source)
            is_read = mask if source.is_constant is None else mask & ~source.is_constant
            if width == 1:
                loaded.append(ir.load(pointer, 0, self.source, mask=is_read))
            else:
                loaded.append(load_misaligned(pointer, self.source, width, is_read).bits_as(self.source))
        for position, source, mask, elements in zip(positions, sources, masks, loaded):
            (values,) = self.computation.apply([elements], [])
            if source.is_constant is not None:
                values = self._or_constant(values, source.is_constant)
            with ir.when(mask):
                store_vector(ir.parameter("result", POINTER), position, self.result.bits, values)

    def _or_constant(self, values: Value, is_constant: Value) -> Value:
        """Narrow elements are replaced a word at a time, so the constant comes repeated to fill one."""
        word = U64 if self.result is U64 else U32
        constant = ir.parameter("constant", word)
        if values.width * self.result.bits < word.bits:
            return ir.select(is_constant, constant.to(self.result), values)
        return ir.select(is_constant, constant, values.bits_as(word)).bits_as(self.result)


def plan_zones(problem: Map, zones: Sequence[Zones | None], constant: int | None, traits: Traits) -> Launch | None:
    """The map's input is the source, whatever its shape. None if the arrays do not suit the kernel."""
    (x,), (result,) = problem.inputs, problem.outputs
    axes = _axes(x, result, zones)
    if axes is None or not _suits(x, result):
        return None
    threads, has_zones = min(THREADS, traits.block_threads), tuple([axis.zones is not None for axis in axes])
    spec = ZonesKernel(problem.computation, x.dtype.raw, result.dtype.raw, has_zones, constant is not None, threads, 1)
    if _listed_share(axes[: has_zones.index(True) + 1], spec) * UNROLL * spec.width >= 2:
        spec = spec._replace(listed_unroll=LISTED_UNROLL)
    arguments: dict[str, Sequence[Entry]] = {
        "source": (Address.of(x),),
        "result": (Address.of(result),),
        "size": (result.size,),
        "radices": ir.pack_radices([axis.total for axis in axes[:-1]]),
        "constant": ((constant or 0) * {8: 0x01010101, 16: 0x00010001}.get(result.dtype.bits, 1),),
        **dict(zip(("totals", "extents", "strides"), zip(*axes))),
        **{f"zones{at}": axis.zones for at, axis in enumerate(axes) if axis.zones},
    }
    detail = f"axes {'x'.join([str(axis.total) for axis in axes])} in zones, vectors of {spec.width}"
    blocks = ceil_divide(result.size, threads * UNROLL * spec.width)
    return Launch(spec, blocks, arguments, 0, result.size * (x.dtype.bytes + result.dtype.bytes), detail)


def _listed_share(row: Sequence[_Axis], spec: ZonesKernel) -> float:
    """About how many of the vectors are not whole: those at the ends of zones, and in borders of short pixels."""
    *inner, (total, extent, _, zones) = row
    pixel = prod([axis.total for axis in inner])
    is_scattered = zones is not None and zones.step != 1 and not spec.is_constant
    scattered = (total - extent) * min(pixel, spec.width) if is_scattered else 0
    return (scattered + 2 * spec.width) / (total * pixel)


def _suits(x: View, result: View) -> bool:
    dense = zip(result.shape, strides_of(result), row_major_strides(result.shape))
    return (
        all(extent == 1 or stride == wanted for extent, stride, wanted in dense)
        and (result.misalignment + result.offset * result.dtype.bytes) % ir.VECTOR_BYTES == 0
        and x.misalignment % x.dtype.bytes == 0
        and min(x.dtype.bits, result.dtype.bits) >= 8
        and result.dtype.bits <= 4 * x.dtype.bits  # a vector of the source is a word at least
        and x.size > 0
        and max(result.size, *map(abs, x.span())) < _REACH
    )


def _axes(x: View, result: View, zones: Sequence[Zones | None]) -> list[_Axis] | None:
    """The innermost first, with neighbours fused that have no zones. None unless a row of the source is contiguous."""
    axes: list[_Axis] = []
    for axis in reversed(list(map(_Axis, result.shape, x.shape, strides_of(x), zones))):
        if axes and not (axis.zones or axes[-1].zones) and axis.stride == axes[-1].stride * axes[-1].extent:
            axes[-1] = _Axis(axis.total * axes[-1].total, axis.total * axes[-1].total, axes[-1].stride, None)
        elif axis.total > 1:
            axes.append(axis)
    row = next((at for at, axis in enumerate(axes) if axis.zones), 2)
    is_contiguous = row < 2 and all(axes[at].stride == prod([a.extent for a in axes[:at]]) for at in range(row + 1))
    return axes if is_contiguous else None
