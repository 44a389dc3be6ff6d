"""Quantisation and fused functions: maps with several results, whose chunks must hold whole groups."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from lanewise.arrays.tensor import Tensor
from lanewise.core.errors import ArgumentError, LayoutError, ShapeError
from lanewise.integrations.dask.blocks import (
    Chunks,
    Lazy,
    OnDevice,
    Operand,
    as_scalar,
    broadcast,
    call_with,
    common_chunks,
    each_chunk,
    grouped,
    lazy,
    meta_of,
    part,
    untyped,
    without_arrays,
    without_elements,
)
from lanewise.integrations.namespace import lanewise
from lanewise.ops.formats import Format, Quantized
from lanewise.problem import Problem
from lanewise.problem.scaling import WHOLE

_PAIR = 2  # 4-bit elements travel as bytes, two to a byte along the last axis


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _data(result: Any) -> Any:
    return result.data if isinstance(result, Quantized) else result


def _needs_whole_amax(format: Format) -> bool:
    return format.group == "tensor" or format._recipe.has_tensor_scale


def _scale_groups(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    if format.scale_layout in ("packed_e8m0", "swizzled_128x4", "cublas"):
        raise LayoutError(f"{format.scale_layout} scales are one padded array, which has no chunks; use row_major")
    return format._spans(shape)


def _check_strides(format: Format) -> None:
    """A GEMM would go by the format's label, and Dask joins chunks into an array with strides of its own choice."""
    for option, layout in ("scale_layout", format.scale_layout), ("data_layout", format.data_layout):
        if layout in ("col_major", "tma"):
            raise LayoutError(f"{option}={layout!r} fixes strides, which a Dask array does not keep; use row_major")


def _data_groups(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    is_packed = format._recipe.element.bits == 4
    if is_packed and (not shape or shape[-1] % _PAIR or format.data_layout != "row_major"):
        raise ShapeError(f"4-bit chunks are bytes that pair neighbours along an even last axis, which {shape} lacks")
    return (1,) * (len(shape) - 1) + (_PAIR,) if is_packed else (1,) * len(shape)


def _as_bytes(data: Any) -> Any:
    return data.data.reshape(*data.shape[:-1], data.shape[-1] // _PAIR) if isinstance(data, Tensor) else data


def _data_meta(q: Quantized, like: Lazy) -> Any:
    return meta_of(np.empty((0,) * len(q.data.shape), np.uint8) if isinstance(q.data, Tensor) else q.data, [like])


def _flattened(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *chunks: Any) -> tuple[Any, ...]:
    results = _listed(call_with(function, args, kwargs, *chunks))
    parts = [(_as_bytes(q.data), q.scales, q.zero_points) if isinstance(q, Quantized) else (q,) for q in results]
    return tuple(array for arrays in parts for array in arrays)


def _taken_apart(tuples: Lazy, results: Sequence[Any], chunks: Chunks) -> Iterator[Any]:
    position = 0
    for result in results:
        if isinstance(result, Quantized):
            format, shape = result.format, result.data.shape
            data = part(
                tuples,
                position,
                grouped(chunks, _data_groups(format, shape)),
                _data_meta(result, tuples),
            )
            scale_chunks = grouped(chunks, _scale_groups(format, shape))
            scales, zero_points = (
                None if like is None else part(tuples, position + place, scale_chunks, meta_of(like, [tuples]))
                for place, like in ((1, result.scales), (2, result.zero_points))
            )
            yield Quantized(data, scales, format, zero_points=zero_points)
        else:
            yield part(tuples, position, chunks, meta_of(result, [tuples]))
        position += 3 if isinstance(result, Quantized) else 1


def _spans(results: Sequence[Any], shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """What no chunk may cut. The whole tensor's amax is found apart."""
    formats = [result.format for result in results if isinstance(result, Quantized)]
    return [_data_groups(format, shape) for format in formats] + [
        _scale_groups(format, shape) for format in formats if format.group != "tensor"
    ]


def _within_chunks(function: Any, whole: Any, args: Any, kwargs: Any, axes: Container[int] = ()) -> Any:
    results, ((args, kwargs), arrays) = _listed(whole), without_arrays((args, kwargs))
    shape = _data(results[0]).shape
    operands = [broadcast(array, shape) for array in arrays]
    chunks = common_chunks(
        shape,
        operands,
        [*_spans(results, shape), tuple(WHOLE if axis in axes else 1 for axis in range(-len(shape), 0))],
    )
    task = OnDevice(_flattened, function, args, kwargs)
    tuples = each_chunk(function.__name__, task, operands, chunks, meta_of(np.empty(()), arrays))
    lazies = tuple(_taken_apart(tuples, results, chunks))
    return lazies if isinstance(whole, tuple) else lazies[0]


def mapped(function: Any, problem: Problem, whole: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    axes = {axis for step in problem.formula.steps for axis in step.axes}  # that no chunk may cut
    formats = [result.format for result in _listed(whole) if isinstance(result, Quantized)]
    for format in formats:
        _check_strides(format)
    if kwargs.get("tensor_scale") is not None and all(format.group != "tensor" for format in formats):
        return _with_given_scale(function, whole, args, kwargs, axes)
    if not any(map(_needs_whole_amax, formats)):
        return _within_chunks(function, whole, args, kwargs, axes)
    if kwargs.get("tensor_scale") is not None or any(each.zero_point and each.group == "tensor" for each in formats):
        raise ArgumentError("one scale for a whole Dask array takes no zero point, and no call with a tensor_scale")
    if function.__name__ != "quantize":
        raise ArgumentError("a scale for a whole Dask array takes a pass of its own: call lw.quantize on the result")
    return _quantize(function, whole, kwargs["x"])


def _for_each_matrix(scale: Any, rank: int) -> Any:
    """A tensor scale that broadcasts against the elements."""
    if not hasattr(scale, "shape") or isinstance(scale, np.generic):
        return scale
    return as_scalar(scale) if scale.size == 1 else scale if scale.ndim == rank else scale[..., None, None]


def _with_given_scale(function: Any, whole: Any, args: Any, kwargs: Any, axes: Container[int]) -> Any:
    given, rank = kwargs["tensor_scale"], len(_data(_listed(whole)[0]).shape)
    results = _within_chunks(function, whole, args, {**kwargs, "tensor_scale": _for_each_matrix(given, rank)}, axes)
    for q in _listed(results):
        if isinstance(q, Quantized) and q.format._recipe.has_tensor_scale:
            q.tensor_scale = untyped.asarray(given, like=q.scales._meta).astype(np.float32)
    return results


def _quantize(function: Any, whole: Any, x: Lazy) -> Any:
    if isinstance(whole, tuple):
        return tuple(_quantize(function, each, x) for each in whole)
    if not _needs_whole_amax(whole.format):
        return _within_chunks(function, whole, (x, whole.format), {})
    if not x.ndim:
        raise ShapeError("a Dask array of rank 0 has no chunks to share a scale; compute it first")
    format = whole.format
    if not x.size:
        q = function(without_elements(x), format)
        parts = [None if each is None else lazy(each, -1) for each in (_as_bytes(q.data), q.scales, q.tensor_scale)]
        return Quantized(parts[0], parts[1], format, parts[2])
    amax = _amax(x, dtype="f32")
    scale = amax.map_blocks(OnDevice(_scale_of, function, format), meta=amax._meta)
    if format.group != "tensor":
        return _with_given_scale(function, whole, (x, format), {"tensor_scale": scale.reshape(())}, ())
    operands = [broadcast(x, x.shape), broadcast(amax, x.shape)]
    chunks = common_chunks(x.shape, operands, _spans([whole], x.shape))
    groups = _data_groups(format, x.shape)
    tuples = each_chunk("quantize", OnDevice(_beside_amax, format), operands, chunks, amax._meta)
    data = part(tuples, 0, grouped(chunks, groups), _data_meta(whole, x))
    return Quantized(data, scale.reshape(whole.scales.shape), format)


_amax = lanewise.fuse(lambda x: lanewise.math.max(abs(x * 1.0), None))


def _scale_of(quantize: Any, format: Format, amax: Any) -> Any:
    q = quantize(amax.reshape(1), Format(format, axis=0))
    return (q.scales if format.group == "tensor" else q.tensor_scale).reshape(amax.shape)


def _beside_amax(format: Format, chunk: Any, amax: Any) -> tuple[Any]:
    """With a few leading elements that hold the whole array's amax, a chunk gets that array's scale, under any rule."""
    lead = np.broadcast_to(amax, (_PAIR, *chunk.shape[1:]))
    data = _as_bytes(lanewise.quantize(lanewise.concat([lead, chunk], dtype="f32"), format).data)
    return (data[_PAIR * len(data) // (_PAIR + len(chunk)) :],)


def dequantize(function: Any, whole: Any, arguments: dict[str, Any]) -> Lazy:
    q, axes = arguments["q"], tuple(range(whole.ndim))
    template, arrays = without_arrays(arguments)
    is_paired = q.data.shape != whole.shape
    data = Operand(q.data, axes, _data_groups(q.format, whole.shape) if is_paired else (1,) * whole.ndim)
    if q.scales.size == 1:
        scales = broadcast(q.scales, whole.shape)._replace(groups=(0,) * q.scales.ndim)
    else:
        scales = Operand(q.scales, axes, _scale_groups(q.format, whole.shape))
    operands = [data, scales]
    if q.zero_points is not None:
        operands.append(scales._replace(array=q.zero_points))
    else:
        operands += [broadcast(_for_each_matrix(array, whole.ndim), whole.shape) for array in arrays[2:]]
    task = OnDevice(call_with, function, (), template)
    return each_chunk("dequantize", task, operands, common_chunks(whole.shape, operands), meta_of(whole, arrays))
