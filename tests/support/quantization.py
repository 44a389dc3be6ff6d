"""The quantisation recipes and scale layouts, stated in plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw

f32 = np.float32
ELEMENTS = {
    "f8_e4m3": (ml_dtypes.float8_e4m3fn, 448, 3),
    "f8_e5m2": (ml_dtypes.float8_e5m2, 57344, 2),
    "f4_e2m1": (ml_dtypes.float4_e2m1fn, 6, 1),
    "s8": (np.int8, 127, None),
    "s4": (ml_dtypes.int4, 7, None),
    "u8": (np.uint8, 255, None),
    "u4": (ml_dtypes.uint4, 15, None),
}
SCALE_TYPES = {
    "f32": f32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
}
NAMES = ["fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "int8_row", "int4_g128", "mxfp8", "mxfp4", "nvfp4"]
on_gpu_plans = pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def sample(shape, dtype="bfloat16", seed=0):
    """Normal values whose size varies from row to row and from column to column."""
    random = np.random.default_rng(seed)
    x = random.standard_normal(shape, f32)
    for axis, extent in enumerate(shape):
        x = x * np.exp(random.standard_normal((extent, *[1] * (len(shape) - axis - 1)), f32))
    return np.asarray(x).astype(dtype)


def group_sides(format, shape):
    sides = [1] * len(shape)
    if format.group == "tensor":
        return [max(extent, 1) for extent in shape]
    axis = format.axis % len(shape)
    if isinstance(format.group, tuple):
        sides[axis - 1 if axis else 1], sides[axis] = format.group
    else:
        sides[axis] = shape[axis] if format.group == "row" else format.group
    return sides


def spread(scales, sides, shape):
    return scales[np.ix_(*[np.arange(extent) // side for extent, side in zip(shape, sides)])]


def largest_of_groups(x, sides):
    for axis, side in enumerate(sides):
        x = np.maximum.reduceat(x, np.arange(0, x.shape[axis], side), axis)
    return x


def as_stored(scales, format):
    """Rounded to the scales' type, within its positive range."""
    dtype = SCALE_TYPES[format.scale_type]
    limits = ml_dtypes.finfo(dtype)
    held = np.clip(scales, f32(limits.smallest_subnormal), f32(limits.max)).astype(dtype).astype(f32)
    return np.where(np.isinf(scales), scales, held)


@np.errstate(all="ignore")
def reference_with_zero_points(x, format, min_amax=1e-10):
    """The elements, the scales and the zero points, as f32."""
    x, limits = np.asarray(x).astype(f32), ml_dtypes.iinfo(ELEMENTS[format.element][0])
    sides = group_sides(format, x.shape)
    high, low = largest_of_groups(np.maximum(x, 0), sides), -largest_of_groups(np.maximum(-x, 0), sides)
    half_range = np.maximum(high / 2 - low / 2, f32(min_amax) / 2)  # the whole may overflow
    scales = as_stored(half_range / f32((limits.max - limits.min) / 2), format)
    points = np.clip(np.nan_to_num(np.rint(-low / scales)) + limits.min, limits.min, limits.max)
    elements = np.rint(x / spread(scales, sides, x.shape)) + spread(points, sides, x.shape)
    return np.clip(np.nan_to_num(elements), limits.min, limits.max), scales, points


@np.errstate(all="ignore")
def reference(x, format, min_amax=1e-10, given=None):
    """The elements and the scales as f32, and the tensor's scale, which may be given."""
    x = np.asarray(x).astype(f32)
    sides, tensor_scale = group_sides(format, x.shape), None
    amax = largest_of_groups(np.abs(x), sides)
    dtype, largest, mantissa_bits = ELEMENTS[format.element]
    scales = np.maximum(amax, f32(min_amax)) / f32(largest)
    if format.scale_type in ("f16", "bf16"):
        scales = as_stored(scales, format)
    if format.rule == "multiplier":
        multiplier = f32(largest) / np.maximum(amax, f32(min_amax))
        scales, scaled = 1 / multiplier, x * spread(multiplier, sides, x.shape)
    elif format.rule == "reciprocal":
        scaled = x * spread(1 / scales, sides, x.shape)
    elif format.rule == "two_level":
        tensor_scale = np.maximum(amax.max(), f32(1e-30)) / f32(largest * 448)
        if given is not None:
            given = np.asarray(given, f32)
            tensor_scale = given.reshape(*x.shape[:-2], 1, 1) if given.size > 1 else given.reshape(())
        scales = np.clip(amax / f32(largest) / tensor_scale, 2.0**-6, 448).astype(ml_dtypes.float8_e4m3fn).astype(f32)
        scaled = x * spread(1 / tensor_scale / scales, sides, x.shape)
    else:
        if format.rule != "divide":
            logarithm, top = np.log2(amax.astype(np.float64)), np.floor(np.log2(largest))
            exponent = {
                "power_of_two": lambda: np.ceil(np.log2(scales.astype(np.float64))),
                "floor": lambda: np.floor(logarithm) - top,
                "ceil": lambda: np.ceil(logarithm) - top,
                "rceil": lambda: np.ceil(np.log2(amax.astype(np.float64) / largest)),
                "even": lambda: np.floor(logarithm - np.log2(1 - 2.0 ** -(mantissa_bits + 2))) - top,
            }[format.rule]()
            scales = np.exp2(np.maximum(exponent, -127)).astype(f32)
        scaled = x / spread(scales, sides, x.shape)
    if mantissa_bits is None or format.element == "f4_e2m1":
        scaled = np.nan_to_num(np.rint(scaled) if mantissa_bits is None else scaled)
    return np.clip(scaled, -largest - (mantissa_bits is None), largest).astype(dtype).astype(f32), scales, tensor_scale


def elements_of(data):
    if not isinstance(data, lw.Tensor):
        return data.astype(f32)
    codes = np.stack([data.data & 15, data.data >> 4], -1).ravel()[: int(np.prod(data.shape))]
    order = [ord(letter) - ord("a") for letter in data.layout.tag]
    stored = codes.view(ELEMENTS[str(data.dtype)][0]).reshape([data.shape[axis] for axis in order])
    return stored.transpose(np.argsort(order)).astype(f32)


def laid_out(scales, format):
    """What `Quantized.scales` should hold, with bytes in place of 8-bit floats."""
    if format.per_matrix and np.ndim(scales) > 2:
        alone = lw.Format(format, axis=format.axis % scales.ndim - scales.ndim)
        return np.stack([laid_out(matrix, alone) for matrix in scales])
    stored = np.asarray(scales).astype(SCALE_TYPES[format.scale_type])
    stored = stored.view(np.uint8) if stored.itemsize == 1 else stored
    if format.scale_layout == "cublas":
        axis = format.axis % stored.ndim
        return np.pad(stored, [(0, -extent % 4 * (at == axis)) for at, extent in enumerate(stored.shape)])
    if format.scale_layout not in ("packed_e8m0", "swizzled_128x4"):
        return stored
    stored = np.moveaxis(stored, format.axis, -1)
    stored = np.pad(stored, [(0, 0)] * (stored.ndim - 1) + [(0, -stored.shape[-1] % 4)])
    if format.scale_layout == "packed_e8m0":
        return np.ascontiguousarray(stored).view(np.int32)
    matrix = stored.reshape(-1, stored.shape[-1])
    matrix = np.pad(matrix, [(0, -len(matrix) % 128), (0, 0)])
    return matrix.reshape(len(matrix) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).ravel()


def assert_quantized(q, x, **options):
    """`q` holds exactly what its format makes of `x`. Gives what it should dequantise to."""
    points, tensor_scale, sides = f32(0), None, group_sides(q.format, x.shape)
    if q.format.zero_point:
        elements, scales, points = reference_with_zero_points(x, q.format, **options)
        expected = points.astype(np.uint8 if q.format.element[0] == "u" else np.int8)
        np.testing.assert_array_equal(q.zero_points, expected, strict=True)
        points = spread(points, sides, x.shape)
    else:
        elements, scales, tensor_scale = reference(x, q.format, **options)
    found, expected = q.scales.view(np.uint8) if q.scales.itemsize == 1 else q.scales, laid_out(scales, q.format)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(*(x.astype(f32) if x.itemsize == 2 else x for x in (found, expected)), strict=True)
    np.testing.assert_array_equal(elements_of(q.data), elements, strict=True)
    assert (q.tensor_scale is None) if tensor_scale is None else (q.tensor_scale.ravel() == tensor_scale.ravel()).all()
    with np.errstate(invalid="ignore"):
        return (elements - points) * spread(scales, sides, x.shape) * (f32(1) if tensor_scale is None else tensor_scale)
