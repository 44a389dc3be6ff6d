"""Random calls of the map operations, and what NumPy makes of them. Each function takes a Trial."""

import operator

import ml_dtypes
import numpy as np

import lanewise as lw
from support.fuzz.trial import TorchArrays
from support.layouts import NUMPY_TYPES, PACKED
from support.sorting import assert_same_bits

FLOATS = ("f32", "f32", "f32", "f16", "f16", "bf16", "bf16", "f64", "f8_e4m3", "f8_e5m2", "f4_e2m1")
INTEGERS = ("s8", "s8", "u8", "u8", "s32", "s32", "u32", "s16", "u16", "s64", "u64", "s4", "u4")
REALS = (*FLOATS, *FLOATS, *INTEGERS)
MOVABLE = (*REALS, "bool", "e8m0", "complex64", "complex128")
WIDE = ("s32", "u32", "s64", "u64")
# Holds every 64-bit integer, on the machines that the tests run on.
EXACT = np.longdouble

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
}
# A function, and its derivative. The accuracy of all functions has tests of its own; here they only ride along.
ELTWISE = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    "abs": (np.abs, np.sign),
    "square": (np.square, lambda x: 2 * x),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    "exp": (np.exp, np.exp),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), lambda x: 0.25 * np.cosh(x / 2) ** -2),
}


def convert(values, dtype):
    """Round once, to nearest even, and saturate all but the floats of 16 bits and more."""
    native = NUMPY_TYPES[dtype]
    if dtype in INTEGERS:
        limits = ml_dtypes.iinfo(native)
        whole = np.clip(np.rint(np.nan_to_num(values.astype(EXACT))), EXACT(limits.min), EXACT(limits.max))
        return np.asarray(whole.astype(np.uint64 if dtype == "u64" else np.int64).astype(native))
    values = np.asarray(values, np.float64)
    if dtype in ("f64", "f32", "f16"):
        return values.astype(native)
    if dtype != "bf16":
        largest = float(ml_dtypes.finfo(native).max)
        values = np.clip(values, -largest, largest)
    # ml_dtypes goes through f32, so an inexact f32 is made odd, which the second rounding cannot mistake for a tie.
    single = np.asarray(values, np.float32)
    must_move = (single != values) & np.isfinite(single) & (single.view(np.uint32) & 1 == 0)
    towards = np.where(values > single, np.inf, -np.inf).astype(np.float32)
    return np.where(must_move, np.nextafter(single, towards), single).astype(native)


def values_of(trial, shape, dtype, *, is_wild=False):
    """Moderate numbers or any bit patterns, now and then repeated along an axis by a stride of 0."""
    drawn = tuple(1 if extent and not trial.is_dense and trial.chance(0.05) else extent for extent in shape)
    if is_wild:
        native, limit = np.dtype(NUMPY_TYPES[dtype]), 2 if dtype == "bool" else 16 if dtype in PACKED else 256
        values = trial.random.integers(0, limit, (*drawn, native.itemsize), np.uint8).view(native)[..., 0]
    else:
        values = convert(np.asarray(trial.random.normal(0, 30 if dtype in INTEGERS else 3, drawn)), dtype)
    return values if drawn == shape else np.broadcast_to(values, shape)


def broadcasting(trial, shape):
    kept = tuple(1 if trial.chance(0.4) else extent for extent in shape)
    return kept[trial.random.integers(len(shape) + 1) if trial.chance(0.3) else 0 :]


def wide_integers(trial, first, dtypes=()):
    """The types that make float arithmetic f64, by the rules of the library of the call's first array."""
    if isinstance(first, lw.Tensor) or any(dtype.startswith(("f8", "f4")) for dtype in dtypes):
        return WIDE[2:]
    return () if isinstance(trial.arrays, TorchArrays) else WIDE


def arithmetic_type(trial, first, dtypes, target=None):
    """That of float steps whose default type is the promotion of `dtypes` and a float."""
    is_wide = target == "f64" or {"f64", *wide_integers(trial, first, dtypes)} & set(dtypes)
    return np.float64 if is_wide else np.float32


def assert_converted(found, exact, dtype, tolerance=0.0):
    """The result lies between the conversions of the least and the greatest value within the tolerance."""
    assert (found.dtype, found.shape) == (NUMPY_TYPES[dtype], exact.shape)
    margin = np.nan_to_num(tolerance * (np.abs(exact) + 1)) if np.any(tolerance) else 0
    wide = EXACT if dtype in INTEGERS else np.float64
    low, high = (convert(np.asarray(exact + side * margin), dtype).astype(wide) for side in (-1, 1))
    got = found.astype(wide)
    is_right = (low <= got) & (got <= high) | np.isnan(low) & np.isnan(got) | (dtype == "f4_e2m1") & np.isnan(exact)
    if not is_right.all():
        first = tuple(np.argwhere(~is_right)[0].tolist())
        raise AssertionError(f"{(~is_right).sum()} wrong; at {first}, {exact[first]!r} became {got[first]!r}")


def post_ops(trial, value, is_whole=False):
    """Some post-ops, and the value after them: as a float, and as an integer result gets it.

    Where `is_whole`, the value is an integer, which stays exact until it meets a float.
    """
    chain, whole = [], value.astype(EXACT)
    for _ in range(trial.pick((0, 0, 0, 1, 2, 3))):
        other = values_of(trial, broadcasting(trial, value.shape), trial.pick(("f32", "bf16", "f16")))
        kind, real = trial.pick(("eltwise", "binary", "prelu", "where")), other.astype(value.dtype)
        if kind == "eltwise":
            name = trial.pick(("relu", "abs", "square"))
            chain, whole = [*chain, lw.post.eltwise(name)], ELTWISE[name][0](whole)
            value = np.where(is_whole, whole.astype(value.dtype), ELTWISE[name][0](value))
            continue
        is_whole = False
        if kind == "binary":
            name = trial.pick(("add", "sub", "mul", "min", "max"))
            chain, value = [*chain, lw.post.binary(name, trial.input(other))], BINARY[name](value, real)
        elif kind == "prelu":
            chain, value = [*chain, lw.post.prelu(trial.input(other))], np.where(value > 0, value, real * value)
        else:
            chain = [*chain, lw.post.where(trial.input(np.asarray(real > 0)), 0.5)]
            value = np.where(real > 0, value, value.dtype.type(0.5))
    return chain, np.asarray(value), np.where(is_whole, whole, value)


def move(trial):
    dtype = trial.pick(MOVABLE)
    values = values_of(trial, trial.shape(), dtype, is_wild=True)
    axes = trial.axes(values.ndim)
    if trial.chance(0.5):
        result = trial.call(lw.reorder, trial.input(values), **trial.destination(values.shape, dtype))
        return assert_same_bits(result, values)
    expected = values.transpose(axes)
    result = trial.call(lw.permute, trial.input(values), axes, **trial.destination(expected.shape, dtype))
    assert_same_bits(result, expected)


def conversion(trial):
    source, target = trial.pick((*REALS, "bool", "e8m0")), trial.pick(REALS)
    values = values_of(trial, trial.shape(), source, is_wild=source not in REALS or trial.chance(0.5))
    result = trial.call(lw.reorder, trial.input(values), **trial.destination(values.shape, target))
    if source == target:  # a move, in which E5M2's infinities stay
        return assert_same_bits(result, values)
    is_exact = source in INTEGERS and target in INTEGERS
    real = np.float64 if "f64" in (source, target) else np.float32
    assert_converted(result, values.astype(EXACT if is_exact else real), target)


def scaled_reorder(trial):
    source, target, shape = trial.pick(REALS), trial.pick(REALS), trial.shape()
    values, keywords = values_of(trial, shape, source), {}
    x, has_scale = trial.input(values), trial.chance(0.4)
    if has_scale:  # the default type is the source's, and only between two wide integers do their digits count
        wide = WIDE[2:] if isinstance(x, lw.Tensor) else WIDE
        real = np.float64 if "f64" in (source, target) or (source in wide and target in wide) else np.float32
    else:
        real = arithmetic_type(trial, x, [source], target)
    value = values.astype(real)

    def apply(name, function):
        if not {"src_scale": True, "scale": has_scale}.get(name, trial.chance(0.4)):
            return value
        if trial.chance(0.3):
            keywords[name] = trial.pick((0.25, 1.5, 3.0))
            return function(value, keywords[name])
        groups = [trial.pick([max(extent, 1), *(g for g in (1, 2, 3, 32) if extent % g == 0)]) for extent in shape]
        factor = trial.random.uniform(0.1, 4, [extent // group for extent, group in zip(shape, groups)])
        factor = factor.astype(trial.pick((np.float32, np.float32, np.float16)))
        keywords[name] = trial.input(factor)
        for axis, group in enumerate(groups):
            factor = factor.repeat(group, axis)
        return function(value, factor.astype(value.dtype))

    value = apply("src_zero_point", np.subtract)
    if source in INTEGERS and type(point := keywords.get("src_zero_point")) is float and point.is_integer():
        value = (values.astype(EXACT) - point).astype(real)
    keywords["post"], value, _ = post_ops(trial, apply("src_scale", np.multiply))
    value = apply("scale", np.divide)
    value = apply("zero_point", np.add)
    result = trial.call(lw.reorder, x, **keywords, **trial.destination(shape, target))
    assert_converted(result, np.asarray(value), target)


def _pieces(trial):
    count = trial.pick((1, 2, 2, 2, 3, 3, 4, 7, 40))
    shape = trial.shape(1, max(trial.most // count, 1))
    axis, unit = int(trial.random.integers(len(shape))), trial.pick((1, 1, 4, 16))
    extents = [int(trial.random.integers(shape[axis] // unit + 2)) * unit for _ in range(count)]
    trial.is_dense |= count > 7
    return [(*shape[:axis], extent, *shape[axis + 1 :]) for extent in extents], axis - len(shape) * trial.chance(0.3)


def concat(trial):
    shapes, axis = _pieces(trial)
    function, reference = lw.concat, np.concatenate
    if len(shapes[0]) < 12 and trial.chance(0.3):
        function, reference, shapes = lw.stack, np.stack, shapes[:1] * len(shapes)
    is_few = len(shapes) <= 7
    if not is_few or trial.chance(0.6):
        dtype = trial.pick(MOVABLE if is_few else ("u8", "f16", "f32", "f64"))
        pieces = [values_of(trial, shape, dtype, is_wild=True) for shape in shapes]
        expected, inputs = reference(pieces, axis), [trial.input(piece, blocked=is_few) for piece in pieces]
        return assert_same_bits(
            trial.call(function, inputs, axis, **trial.destination(expected.shape, dtype)), expected
        )
    target = trial.pick(REALS)
    pieces = [values_of(trial, shape, trial.pick(("f32", "f16", "bf16", "f8_e4m3", "s8"))) for shape in shapes]
    scales = [trial.pick((None, 0.375, 2.0)) for _ in pieces]
    real = np.float64 if target == "f64" else np.float32
    value = reference([x.astype(real) * (scale or 1) for x, scale in zip(pieces, scales)], axis)
    is_whole = reference([np.full(x.shape, x.dtype == np.int8 and not scale) for x, scale in zip(pieces, scales)], axis)
    post, value, exact = post_ops(trial, value, is_whole)
    value = exact if target in INTEGERS else value
    keywords = {"scales": scales, "post": post, **trial.destination(value.shape, target)}
    assert_converted(trial.call(function, [*map(trial.input, pieces)], axis, **keywords), value, target)


def split(trial):
    (shapes, axis), dtype = _pieces(trial), trial.pick(MOVABLE)
    pieces = [values_of(trial, shape, dtype, is_wild=True) for shape in shapes[:7]]
    out = tuple(trial.output(piece.shape, dtype) for piece in pieces) if trial.chance(0.6) else None
    sizes = [piece.shape[axis] for piece in pieces]
    results = trial.call(lw.split, trial.input(np.concatenate(pieces, axis)), sizes, axis, out=out)
    for result, piece in zip(results, pieces, strict=True):
        assert_same_bits(result, piece)


def _operands(trial, dtypes, is_wild):
    shape = trial.shape()
    shapes = [broadcasting(trial, shape) if trial.chance(0.4) else shape for _ in dtypes]
    if shape and isinstance(trial.arrays, TorchArrays):  # whose rank 0 has rules of its own, which OpInfo's samples try
        shapes = [each or (1,) for each in shapes]
    return [values_of(trial, each, dtype, is_wild=is_wild) for each, dtype in zip(shapes, dtypes)]


def binary(trial):
    name, is_whole = trial.pick(list(BINARY)), trial.chance(0.3)
    first, second, target = (trial.pick(INTEGERS if is_whole else kinds) for kinds in (FLOATS, REALS, REALS))
    a, b = _operands(trial, (first, second), is_wild=trial.chance(0.4))
    is_in_place = a.shape == np.broadcast_shapes(a.shape, b.shape) and first not in PACKED and trial.chance(0.2)
    target = first if is_in_place else target
    given, is_comparison = trial.input(a, may_change=is_in_place), not isinstance(BINARY[name], np.ufunc)
    real = arithmetic_type(trial, given, (first, second), None if is_comparison else target)
    real = EXACT if is_whole and name != "div" else real
    scales = (None, None) if is_whole else (trial.pick((None, None, 0.75)), trial.pick((None, None, -3.0)))
    value = np.asarray(BINARY[name](a.astype(real) * (scales[0] or 1), b.astype(real) * (scales[1] or 1)), real)
    if is_comparison:  # its sides have no say in what follows
        value = value.astype(np.float64 if target == "f64" else np.float32)
    post, value, _ = ([], value, None) if is_whole else post_ops(trial, value)
    keywords = {"out": given} if is_in_place else trial.destination(value.shape, target)
    result = trial.call(lw.binary, name, given, trial.input(b), scales=scales, post=post, **keywords)
    assert_converted(result, value, target)


def where(trial):
    dtypes, target = (trial.pick(("s8", "f32", "u8")), trial.pick(FLOATS), trial.pick(FLOATS)), trial.pick(REALS)
    condition, a, b = _operands(trial, dtypes, is_wild=False)
    condition = np.asarray(condition > 0).astype(trial.pick((bool, condition.dtype)))
    real = np.float64 if "f64" in (*dtypes[1:], target) else np.float32
    value = np.where(condition, a.astype(real), b.astype(real))
    result = trial.call(lw.where, *map(trial.input, (condition, a, b)), **trial.destination(value.shape, target))
    assert_converted(result, value, target)


def eltwise(trial):
    name, source, target = trial.pick(list(ELTWISE)), trial.pick(FLOATS), trial.pick(REALS)
    x, (forward, derivative) = values_of(trial, trial.shape(), source), ELTWISE[name]
    if trial.chance(0.6):
        result = trial.call(lw.eltwise, name, trial.input(x), **trial.destination(x.shape, target))
        return assert_converted(result, np.asarray(forward(x.astype(float))), target, 1e-5)
    gradient = values_of(trial, x.shape, trial.pick(FLOATS))
    keywords = {"src": trial.input(x), **trial.destination(x.shape, target)}
    result = trial.call(lw.eltwise_backward, name, trial.input(gradient), **keywords)
    assert_converted(result, np.asarray(gradient.astype(float) * derivative(x.astype(float))), target, 1e-5)


_STEPS = {
    "add": lambda _, a, b, is_less: a + b,
    "sub": lambda _, a, b, is_less: a - b,
    "mul": lambda _, a, b, is_less: a * b,
    "min": lambda math, a, b, is_less: math.minimum(a, b),
    "max": lambda math, a, b, is_less: math.maximum(a, -b),
    "where": lambda math, a, b, is_less: math.where(is_less, abs(a), b),
}


def fuse(trial):
    """A random expression with up to three results, of floats or of narrow integers."""
    is_whole, count = trial.chance(0.3), trial.pick((1, 2, 2, 3, 5))
    dtypes = [trial.pick(("s8", "u8", "s16", "s4") if is_whole else FLOATS) for _ in range(count)]
    targets = tuple(trial.pick(INTEGERS if is_whole else FLOATS[:7]) for _ in range(trial.pick((1, 1, 2, 3))))
    operands = _operands(trial, dtypes, is_wild=False)
    # Every step takes the one before, and the first ones an operand each, so that all results have the whole shape.
    others = [*range(count), *(int(trial.random.integers(count)) for _ in targets)]
    steps = [(trial.pick(list(_STEPS)), other) for other in others]

    def formula(*values):
        chain = [values[-1]]
        for name, other in steps:
            chain.append(_STEPS[name](lw.math, chain[-1], values[other], chain[-1] < values[other]))
        return tuple(chain[-len(targets) :])

    # The chain in each type of arithmetic. A comparison takes that of the operands that have reached its sides.
    chains = {real: [operands[-1].astype(real)] for real in ([EXACT] if is_whole else [np.float32, np.float64])}
    reached = {dtypes[-1]}
    for name, other in steps:
        reached.add(dtypes[other])
        own = EXACT if is_whole else np.float64 if "f64" in reached else np.float32
        is_less = chains[own][-1] < operands[other].astype(own)
        for real, chain in chains.items():
            chain.append(_STEPS[name](np, chain[-1], operands[other].astype(real), is_less))

    trial.log.append(f"steps: {steps}")
    expected = chains[own][-len(targets) :]
    out = tuple(trial.output(np.shape(value), target) for value, target in zip(expected, targets))
    results = trial.call(lw.fuse(formula), *map(trial.input, operands), out=out)
    for result, value, target in zip(results, expected, targets, strict=True):
        assert_converted(result, np.asarray(value), target)


OPERATIONS = [move, conversion, scaled_reorder, concat, split, binary, where, eltwise, fuse]
