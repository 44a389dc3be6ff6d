"""dequantize, which reduces nothing and so is a plain map."""

from __future__ import annotations

from lanewise.core.dtypes import F32
from lanewise.core.traits import Traits
from lanewise.core.view import SCRATCH, View, strided
from lanewise.formula.tracing import trace
from lanewise.ir import Schedule
from lanewise.kernels.copy.planner import plan_copy, plan_map
from lanewise.kernels.rows.problem import Table
from lanewise.ops.chain import Term, map_problem
from lanewise.ops.job import Job, Operand, Planner, array_or_number
from lanewise.ops.quantizing import as_elements, quantized_parts
from lanewise.ops.scales import ScaleArray

_SCALED = trace(lambda data, scales: data * 1.0 * scales, 2)
_TWICE_SCALED = trace(lambda data, scales, tensor_scale: data * 1.0 * scales * tensor_scale, 3)


def dequantize(job: Job, dtype: object, saturate: bool, q: Operand, out: Operand) -> Planner:
    stored, stored_scales, tensor_scale, format = quantized_parts(q, "q")
    data = as_elements(stored, format._recipe.element, "q.data")
    scales = ScaleArray(format, data.shape)
    scales.check(stored_scales, "q.scales")
    result = job.result(out, data.shape, F32, dtype=dtype)

    def plan(traits: Traits, reserved: int = 0) -> Schedule:
        grid, schedule = _as_grid(scales.table(stored_scales), scales.grid, reserved, traits)
        terms: list[Term] = [data, grid.spread(data.shape, scales.spans)]
        if isinstance(tensor_scale, View):
            terms.append(strided(F32, data.shape, (0,) * len(data.shape), tensor_scale.slot, tensor_scale.misalignment))
        elif tensor_scale is not None:
            terms.append(array_or_number(tensor_scale, "q.tensor_scale"))
        mapped = plan_map(
            map_problem(job, _SCALED if len(terms) == 2 else _TWICE_SCALED, terms, (result,), (F32,), saturate), traits
        )
        if schedule.launches and mapped.scratch_bytes > reserved:  # a 4-bit result takes the scratch's first bytes
            return plan(traits, mapped.scratch_bytes)
        return schedule.then(mapped)

    return plan


def _as_grid(table: Table, grid: tuple[int, ...], reserved: int, traits: Traits) -> tuple[View, Schedule]:
    """The scales as an array with an axis for each of the data's, and their copy into scratch if that takes one."""
    view, coordinates = table
    schedule = Schedule()
    if len(coordinates) == len(grid) == 2:
        return view.permute((1, 0) if coordinates[1][0] else (0, 1)), schedule
    if view.strides is None:  # a tiled row number is no sum of strides, one for each of several axes
        dense = strided(view.dtype, view.shape, slot=SCRATCH, offset=reserved // view.dtype.bytes)
        copy = plan_copy(view, dense, traits)
        view, schedule = dense, copy._replace(scratch_bytes=reserved + view.dtype.byte_count(dense.size))
    assert view.strides is not None
    strides = [sum(step * stride for step, stride in zip(steps, view.strides)) for steps in zip(*coordinates)]
    return strided(view.dtype, grid, strides, view.slot, view.misalignment, view.offset), schedule
