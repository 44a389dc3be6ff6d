"""An lw.Quantized as an operand or as a result: its parts, checked against its format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lanewise.core.dtypes import F32, U8, DType
from lanewise.core.errors import ArgumentError, ArrayError, DTypeError, ShapeError
from lanewise.core.layout import plain_layout
from lanewise.core.view import View, strided
from lanewise.ops.formats import Format, Quantized, merged
from lanewise.ops.job import Job, Operand, array, is_quantized, kind_of, takes_values
from lanewise.ops.lookups import retyped
from lanewise.ops.scales import ScaleArray
from lanewise.problem import QuantisedStore
from lanewise.problem.scaling import Table


def quantized_parts(operand: Operand, name: str, new: Format | None = None) -> tuple[View, View, Operand, Format]:
    """They must suit the operand's own format, or the new one that it is about to be written in."""
    if not is_quantized(operand):
        raise ArrayError(f"{name} must be an lw.Quantized, not {kind_of(operand)}")
    data, scales, tensor_scale, held = operand
    format = new or held
    if (tensor_scale is not None) != format._recipe.has_tensor_scale:
        raise ArgumentError(f"{name} {'needs a' if tensor_scale is None else 'can have no'} tensor_scale in {format}")
    if isinstance(tensor_scale, View) and (tensor_scale.size != 1 or tensor_scale.dtype is not F32):
        raise ArgumentError(f"{name}.tensor_scale must be one f32, not {tensor_scale.size} of {tensor_scale.dtype}")
    return array(data, f"{name}.data"), array(scales, f"{name}.scales"), tensor_scale, held


def as_elements(data: View, element: DType, name: str) -> View:
    """The data as the format's elements. Bytes may stand for them, two 4-bit ones to a byte along the last axis."""
    if (data.dtype.holds or data.dtype) is element:
        return data
    if data.dtype is U8 and element.bits == 8:
        return retyped(data, element)
    if data.dtype is not U8 or not data.strides:
        raise DTypeError(f"{name} has type {data.dtype}, but the format's elements are {element}")
    *leading, last = data.shape
    if last > 1 and data.size and data.strides[-1] != 1:
        raise ArgumentError(f"{name} holds pairs of {element}, so its last axis must be contiguous")
    strides = [*(2 * stride for stride in data.strides[:-1]), 1]
    elements = strided(element, (*leading, 2 * last), strides, data.slot, data.misalignment, 2 * data.offset)
    lookup = data.lookup and data.lookup.in_parts(2).following(lambda indices: indices.spread(elements.shape))
    return retyped(elements._replace(lookup=lookup), element)


def quantised_store(
    job: Job, format: Format, shape: tuple[int, ...], default: DType, out: Operand, name: str
) -> tuple[QuantisedStore, Callable[[Sequence[Any]], Quantized]]:
    """The output, and a function from its arrays to what the caller gets."""
    recipe = format._recipe
    if is_quantized(out) and isinstance(out[0], View) and out[0].lookup:
        indexed = as_elements(out[0], recipe.element, f"{name}.data")
        shape = indexed.shape if takes_values(indexed, shape) else shape
    scales, rank = ScaleArray(format, shape), len(shape)
    if out is None:
        is_swapped = format.data_layout == "col_major" and rank > 1
        layout = plain_layout((*range(rank - 2), rank - 1, rank - 2)) if is_swapped else None
        data = job.result(None, shape, recipe.element, layout=layout)
        views = [job.result(None, scales.storage[0], scales.dtype, layout=scales.storage[1])]
        views += [job.result(None, (), F32)] if recipe.has_tensor_scale else []
    else:
        stored, stored_scales, tensor_scale, held = quantized_parts(out, name, format)
        if held != format:
            if merged(format, held) != format:  # the call's one format for several results has taken on none of theirs
                raise ArgumentError(f"{name} is in {held}, but the call asks for {format}")
            job.new_formats[stored.slot] = format
        data = as_elements(stored, recipe.element, f"{name}.data")
        if data.shape != shape:
            raise ShapeError(f"{name}.data has elements of shape {data.shape}, but the result has shape {shape}")
        scales.check(stored_scales, f"{name}.scales")
        views = [stored_scales, *([array(tensor_scale, f"{name}.tensor_scale")] if recipe.has_tensor_scale else [])]
        for view in (stored, *views):
            job.result(view, view.shape, view.dtype, name=name)

    def assemble(arrays: Sequence[Any]) -> Quantized:
        return Quantized(arrays[0], arrays[1], format, *arrays[2:])

    def assemble_padded(arrays: Sequence[Any]) -> Quantized:
        return Quantized._with_padding(arrays[0], scales.visible(arrays[1]), arrays[1], format, *arrays[2:])

    is_padded = scales.hides_rows and (out is None or views[0].shape == scales.storage[0] != scales.grid)
    tables = scales.table(views[0]), *(Table.of(view, rank) for view in views[1:])
    store = QuantisedStore(data, default, recipe, scales.spans, tables, tuple(views))
    return store, assemble_padded if is_padded else assemble
