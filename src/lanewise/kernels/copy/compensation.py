"""oneDNN's compensation: the sums of a dense s8 tensor over some of its axes, times a factor.

The longest mode that is summed over cuts the tensor into slabs. Elements of a slab that lie a whole number of inner
blocks apart belong to one sum, so a thread walks a vector through its slab in such steps, and adds to the sums once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from operator import mul

from lanewise import ir
from lanewise.core.dtypes import POINTER, S8, S32, U32, U64, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.space import normalise
from lanewise.core.traits import Traits
from lanewise.core.view import View, row_major_strides, strided
from lanewise.kernels.copy.planner import plan_zeros

_STEP_BYTES = 128  # neighbouring threads read a whole cache line, if the slab is long enough
_TRIPS = {"gpu": 64, "cpu": 256}  # loads of a thread for each round of atomic additions
_THREADS = {"gpu": 128, "cpu": 1}


@dataclass(frozen=True)
class SumSpec:
    width: int
    run: int  # neighbours that always belong to one sum
    modes: int
    index_type: DType

    def build(self, traits: Traits) -> ir.Kernel:
        with ir.building("compensation", traits, _THREADS[traits.kind]) as builder:
            units, vectors, slices, step, slab = ir.parameters("sizes", self.index_type, 5)
            unit = ir.block_index().to(self.index_type) * builder.threads + ir.thread_index().to(self.index_type)
            with ir.when(unit < units):
                reach = step * _TRIPS[traits.kind]
                slab_start = unit // vectors // slices * slab
                start = slab_start + unit // vectors % slices * reach + unit % vectors * self.width
                stop = ir.minimum(start + reach, slab_start + slab)
                with ir.when(start < stop):
                    self._add_to_sums(start, self._walk(start, stop, step))
        return builder.finish()

    def _walk(self, start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
        totals = ir.Variable(ir.constant(0, S32, self.width))
        with ir.count(start, stop, step) as index:
            elements = ir.load(ir.parameter("data", POINTER), index, S8, self.width, alignment=self.width)
            totals.set(totals.get() + elements.to(S32))
        return totals.get()

    def _add_to_sums(self, start: ir.Value, totals: ir.Value) -> None:
        while totals.width > self.width // self.run:
            totals = totals[::2] + totals[1::2]
        sums, factor = ir.parameter("sums", POINTER), ir.parameter("factor", S32)
        strides = ir.parameters("strides", self.index_type, self.modes)
        for place, total in enumerate(totals.elements()):
            first, *others = map(mul, ir.digits(start + place * self.run, "extents", self.modes), strides)
            ir.atomic("add", sums, sum(others, first), total * factor)


def plan_compensation(data: View, axes: Sequence[int], sums: View, factor: int, traits: Traits) -> ir.Schedule:
    """`sums` is row-major over the padded extents of `axes`. The padding of `data` holds zeros."""
    cleared = plan_zeros(sums, traits)
    if 0 in data.padded:
        return cleared
    strides = dict(zip(axes, row_major_strides([data.padded[axis] for axis in axes])))
    spread = strided(S32, data.padded, [strides.get(axis, 0) for axis in range(len(data.padded))])
    modes = normalise([data._replace(shape=data.padded), spread]).modes
    size = prod(data.padded)
    extent, block = max([(mode.extent, mode.strides[0]) for mode in modes if not mode.strides[1]], default=(1, size))
    slab = extent * block
    width = gcd(traits.vector_bytes, 16, slab, data.misalignment + data.offset)
    step = block * width // gcd(block, width)
    step *= max(1, min(_STEP_BYTES, slab // _TRIPS[traits.kind]) // step)
    slices = ceil_divide(slab, step * _TRIPS[traits.kind])
    units = size // slab * slices * (step // width)
    index_type = U32 if size + step * _TRIPS[traits.kind] < 1 << 31 else U64
    arguments: dict[str, Sequence[ir.Entry]] = {
        "data": [ir.Address.of(data)],
        "sums": [ir.Address.of(sums)],
        "factor": [factor],
        "sizes": [units, step // width, slices, step, slab],
        "extents": ir.pack_radices([mode.extent for mode in modes[:-1]], index_type),
        "strides": [mode.strides[1] for mode in modes],
    }
    spec = SumSpec(width, 1 if modes[0].strides[1] else gcd(width, modes[0].extent), len(modes), index_type)
    groups = ceil_divide(units, _THREADS[traits.kind])
    return cleared.then(ir.Schedule((ir.Launch(spec, groups, arguments, work=size, detail="compensation sums"),)))
