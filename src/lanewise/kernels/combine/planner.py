"""A combining write is one schedule: indices become keys, the keys are sorted, and their segments are combined.

The sort is stable, so the order in which a segment's values meet depends on the indices alone. A CPU has a faster way
with narrow rows, in `tables.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import gcd, prod

from lanewise import ir
from lanewise.blocks.cursors import Access, aligned_width, pattern_of
from lanewise.blocks.rows import RowArray, RowReader, Rows
from lanewise.core.dtypes import S64, U8, U16, U32, U64, DType
from lanewise.core.space import Mode, fuse, normalise
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, COORDINATE, Digit, Lookup, View, strided
from lanewise.formula import functions
from lanewise.formula.tracing import Formula, Traced, trace
from lanewise.formula.typed import IDENTITY, TypedFormula, compute, typed_formula
from lanewise.ir import Address, Schedule
from lanewise.kernels.accumulation import number_arguments
from lanewise.kernels.combine.operands import Signature
from lanewise.kernels.combine.segments import order_type, plan_segments
from lanewise.kernels.combine.tables import plan_tables, suits_tables
from lanewise.kernels.copy.planner import plan_map
from lanewise.kernels.temporaries import Temporaries
from lanewise.problem import Problem, Scalar, Selected
from lanewise.problem.maps import Map, copying, stores_of

WIDEST_VECTOR = 8
VECTORS = 1


def plan_combining(problem: Problem, traits: Traits, route: Callable[[Problem, Traits], Schedule]) -> Schedule:
    """Of a problem that moves one input, an array or a number, to an indexed output."""
    (values,), (store,) = problem.inputs, stores_of(problem)
    lookup, target = store.view.lookup, store.view._replace(lookup=None)
    assert lookup and lookup.indexing.reduce and target.strides is not None and isinstance(values, (View, Scalar))
    if not target.size or not lookup.extent:
        return Schedule()
    temporaries = Temporaries(lambda source, copy, traits: route(copying(source, copy), traits), traits)
    if isinstance(values, View) and (values.lookup or values.strides is None or values.dtype.bits < 8):
        values = temporaries.copy_of(values, "a plain copy of the values")
    arguments = (target.dtype, problem.typing.of(values))
    formula = _combined(lookup.indexing.reduce)
    typed = typed_formula(formula, arguments, (target.dtype,), problem.saturate, problem.typing.promotion)

    entry_axes = [axis for axis, stride in enumerate(target.strides) if stride == 0]
    column_axes = [axis for axis in range(len(target.shape)) if axis not in entry_axes]
    keys, making_keys = _plan_keys(lookup, _first_along(lookup.indices, column_axes), temporaries, traits)
    views = [target, *([values] if isinstance(values, View) else [])]
    columns, arrays = _columns([_first_along(view, entry_axes) for view in views], keys.size)
    entries = fuse([Mode(target.shape[axis], (views[-1].digits[axis][0][1],)) for axis in reversed(entry_axes)])
    digits = lookup.digits, [(mode.extent, mode.strides[0]) for mode in entries if mode.extent > 1] or [(1, 0)]

    signature = _signature(typed, columns, arrays, digits, keys.dtype, traits)
    shared = signature.reader.arguments(columns, dict(zip(("target", "values"), arrays)))
    shared.update(keys=(Address.of(keys),), no_key=(lookup.extent,), contiguous_columns=columns.extents[:1])
    shared.update(number_arguments([values.position] if isinstance(values, Scalar) else []))
    for name, own in zip(("key", "entry"), digits):
        sizes, shared[f"{name}_steps"] = zip(*own)
        shared[name] = ir.pack_radices(sizes[:-1], signature.reader.dtype)
    if suits_tables(columns, lookup.extent, traits):
        combining = plan_tables(signature, columns, lookup.extent, shared, temporaries, traits)
        return temporaries.around(making_keys.then(combining))

    sorted_keys = temporaries.array(keys.dtype, keys.shape, "the sorted indices")
    order = temporaries.array(order_type(signature), keys.shape, "the order of the indices")
    sort = Problem(keys.shape, IDENTITY, (keys,), (Selected(0, False, sorted_keys, order),), problem.typing)
    shared.update(keys=(Address.of(sorted_keys),), order=(Address.of(order),))
    combining = plan_segments(signature, columns, shared, temporaries, traits)
    return temporaries.around(Schedule.chain([making_keys, route(sort, traits), combining]))


@lru_cache
def _combined(operation: str) -> Formula:
    """Of what the target held and the values, whose axis stands for a segment."""
    combine = {"sum": Traced.__add__, "max": functions.maximum, "min": functions.minimum}[operation]
    return trace(lambda held, values: combine(held, Traced(operation, (values,), "", (-1,))), 2)


@lru_cache
def _key_formula(is_masked: bool) -> Formula:
    """The position that an index names, or the extent if it names none."""

    def key(index: Traced, extent: Traced) -> Traced:
        position = index if is_masked else functions.where(index < 0, index + extent, index)
        return functions.where((position >= 0) & (position < extent), position, extent)

    return trace(key, 2)


def _plan_keys(lookup: Lookup, indices: View, temporaries: Temporaries, traits: Traits) -> tuple[View, Schedule]:
    """In row-major order, and in the narrowest type, which the sort takes fewest passes over."""
    dtype = next(each for each in (U8, U16, U32, U64) if lookup.extent <= each.limits[1])
    keys = temporaries.array(dtype, [indices.size], "the places that the indices name")
    extent = strided(S64, indices.shape, [0] * len(indices.shape), COORDINATE, offset=lookup.extent)
    computation = compute(_key_formula(lookup.indexing.masked), (indices.dtype, S64), (dtype,))
    shaped = strided(dtype, indices.shape, slot=keys.slot, offset=keys.offset)
    return keys, plan_map(Map(computation, (indices, extent), (shaped,)), traits)


def _first_along(view: View, axes: Sequence[int]) -> View:
    for axis in axes:
        view = view.slice(axis, 0, 1)
    return view


def _columns(views: Sequence[View], entries: int) -> tuple[Rows, list[RowArray]]:
    """As rows whose positions are offsets, which the kernel finds from a key or an entry."""
    space, arrays = normalise(views), []
    for column, (view, base) in enumerate(zip(views, space.bases)):
        address, strides = Address.of(view, base), tuple([mode.strides[column] for mode in space.modes])
        arrays.append(RowArray(view.dtype.raw, address, 1, strides, (view.misalignment + address.offset) % ALIGNMENT))
    return Rows(entries, tuple([mode.extent for mode in space.modes])), arrays


def _signature(
    typed: TypedFormula,
    columns: Rows,
    arrays: Sequence[RowArray],
    digits: tuple[Sequence[Digit], Sequence[Digit]],
    key_type: DType,
    traits: Traits,
) -> Signature:
    stepping = [array._replace(step=step) for array, own in zip(arrays, digits) for _, step in own]
    width = aligned_width(columns, stepping, WIDEST_VECTOR) if traits.kind == "gpu" else 1
    pairs = gcd(columns.extents[0] // width, VECTORS) if traits.kind == "gpu" else 1
    target, *values = (
        Access(name, array.dtype, pattern_of(array, True), width * array.dtype.bytes)
        for name, array in zip(("target", "values"), arrays)
    )
    is_small = columns.size < 1 << 30 and prod([size for size, _ in digits[0]]) < 1 << 30
    reader = RowReader(len(columns.extents), U32 if is_small else U64)
    return Signature(
        typed, target, next(iter(values), None), reader, key_type, len(digits[0]), len(digits[1]), width * pairs
    )
