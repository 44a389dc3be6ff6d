"""The maps, chunk by chunk."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import dask.array as da

from lanewise.integrations.dask.blocks import (
    Lazy,
    OnDevice,
    Operand,
    as_scalar,
    broadcast,
    call_with,
    common_chunks,
    each_chunk,
    lazy,
    meta_of,
    untyped,
    without_arrays,
)
from lanewise.integrations.dask.outline import replace_in_arguments


def _mapped(function: Any, whole: Any, template: dict[str, Any], operands: list[Operand]) -> Lazy:
    meta = meta_of(whole, [operand.array for operand in operands])
    task = OnDevice(call_with, function, (), template)
    return each_chunk(function.__name__, task, operands, common_chunks(whole.shape, operands), meta)


def broadcasting(function: Any, whole: Any, arguments: dict[str, Any]) -> Lazy:
    template, arrays = without_arrays(arguments)
    return _mapped(function, whole, template, [broadcast(array, whole.shape) for array in arrays])


def reorder(function: Any, whole: Any, arguments: dict[str, Any]) -> Lazy:
    """With `x` transposed first, which moves nothing, all operands are in the result's axes."""
    if "axes" in arguments:
        arguments |= {"x": arguments["x"].transpose(arguments["axes"]), "axes": tuple(range(whole.ndim))}
    return broadcasting(function, whole, arguments)


def _stretch(array: Any, axis: int, start: int, stop: int) -> Any:
    """Of an axis that is counted from the end, unless the array is broadcast along it."""
    if array.ndim < -axis or array.shape[axis] == 1:
        return array
    return array[(..., slice(start, stop), *[slice(None)] * (-axis - 1))]


def concat(function: Any, whole: Any, arguments: dict[str, Any]) -> Lazy:
    """Dask joins arrays without moving a byte, so Lanewise has work only where a piece must change."""
    axis, is_stack = arguments.pop("axis", 0) % whole.ndim - whole.ndim, function.__name__ == "stack"
    xs = [x if isinstance(x, da.Array) else lazy(x, "auto") for x in arguments.pop("xs")]
    xs = [untyped.expand_dims(x, axis) for x in xs] if is_stack else xs
    meta_of(whole, xs)  # refuses what a chunk cannot hold
    scales, pieces = arguments.pop("scales", None) or [None] * len(xs), []
    for x, scale, ends in zip(xs, scales, pairwise([0, *accumulate(x.shape[axis] for x in xs)])):
        if scale is not None or x.dtype != whole.dtype or arguments.get("post") or arguments.get("layout"):
            own = replace_in_arguments(arguments, lambda array: _stretch(array, axis, *ends))  # noqa: B023
            own |= {"scales": [replace_in_arguments(scale, as_scalar)], "dtype": whole.dtype}
            piece = whole[(..., slice(*ends), *[slice(None)] * (-axis - 1))]
            x = broadcasting(_converted, piece, {"join": function, "x": x, "axis": axis, **own})
        pieces.append(x)
    return untyped.concatenate(pieces, axis)


def _converted(join: Any, x: Any, axis: int, **keywords: Any) -> Any:
    return join([x.squeeze(axis) if join.__name__ == "stack" else x], axis, **keywords)


def split(function: Any, whole: Any, arguments: dict[str, Any]) -> tuple[Lazy, ...]:
    x, sizes, axis = arguments.pop("x"), arguments.pop("sizes"), arguments.pop("axis", 0)
    before = [slice(None)] * (axis % x.ndim)
    return tuple(
        broadcasting(_dense, piece, {"split": function, "x": x[(*before, slice(*ends))], **arguments})
        for piece, ends in zip(whole, pairwise([0, *accumulate(sizes)]))
    )


def _dense(split: Any, x: Any, **keywords: Any) -> Any:
    return split(x, [len(x)], **keywords)[0]
