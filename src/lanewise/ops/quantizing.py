"""quantize and dequantize."""

from __future__ import annotations

from lanewise.core.checks import flag
from lanewise.core.dtypes import F32
from lanewise.core.view import View
from lanewise.formula.tracing import trace
from lanewise.formula.typed import IDENTITY
from lanewise.ops.job import Job, Operand, array, array_or_number, states
from lanewise.ops.quantized import as_elements, for_each_matrix, quantized_parts
from lanewise.ops.results import Ending, Formats, finish
from lanewise.ops.scales import ScaleArray
from lanewise.problem import Input, Problem, Scales, Store

_SCALED = trace(lambda data, scales: data * 1.0 * scales, 2)
_SHIFTED = trace(lambda data, scales, zero_points: (data * 1.0 - zero_points) * scales, 3)
_TWICE_SCALED = trace(lambda data, scales, tensor_scale: data * 1.0 * scales * tensor_scale, 3)


@states
def quantize(job: Job, formats: Formats, x: Operand, tensor_scale: Operand, out: Operand) -> Problem:
    x = array(x, "x")
    return finish(job, x.shape, IDENTITY, [x], [x.dtype], Ending(None, None, True, formats, out, tensor_scale))


@states
def dequantize(job: Job, dtype: object, saturate: bool, q: Operand, out: Operand) -> Problem:
    stored, stored_scales, tensor_scale, zero_points, format = quantized_parts(q, "q")
    data = as_elements(stored, format._recipe.element, "q.data")
    shape, scales, formula = data.shape, ScaleArray(format, data.shape), _SCALED
    scales.check(stored_scales, "q.scales")
    inputs: list[Input] = [data, Scales(scales.table(stored_scales), scales.spans)]
    if zero_points:
        points, formula = ScaleArray(format, shape, of_zero_points=True), _SHIFTED
        points.check(zero_points, "q.zero_points")
        inputs.append(Scales(points.table(zero_points), points.spans))
    elif tensor_scale is not None:
        outer, formula = array_or_number(tensor_scale, "q.tensor_scale"), _TWICE_SCALED
        inputs.append(
            for_each_matrix(outer, shape, "q.tensor_scale").spread(shape) if isinstance(outer, View) else outer
        )
    result = job.result(out, shape, F32, dtype=dtype)
    return Problem(shape, formula, tuple(inputs), (Store(result, F32),), job.typing, flag(saturate, "saturate"))
