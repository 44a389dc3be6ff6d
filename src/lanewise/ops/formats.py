"""Quantised formats as data, and the arrays that one stands for."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeAlias

from lanewise.arrays.reading import Bundle, Static
from lanewise.arrays.strides import lost_strides
from lanewise.arrays.types import element_type
from lanewise.core.checks import flag, integer, integers, normal_axis
from lanewise.core.dtypes import E8M0, F4_E2M1, F8_E4M3, F8_E5M2, F32, S4, S8, U4, U8, DType
from lanewise.core.errors import ArgumentError, ArrayError, DTypeError, ShapeError
from lanewise.core.stored import reduced, restores
from lanewise.kernels.rows.recipes import RULES
from lanewise.problem.scaling import MAX_SPAN, WHOLE, Recipe

Group: TypeAlias = int | tuple[int, int] | str

NAMED: dict[str, dict[str, Any]] = {
    "fp8_tensor": {"element": F8_E4M3, "group": "tensor"},
    "fp8_row": {"element": F8_E4M3, "group": "row"},
    "fp8_1x128": {"element": F8_E4M3, "group": 128},
    "fp8_128x128": {"element": F8_E4M3, "group": (128, 128)},
    "int8_row": {"element": S8, "group": "row"},
    "int4_g128": {"element": S4, "group": 128},
    "mxfp8": {"element": F8_E4M3, "group": 32, "scale_type": E8M0},
    "mxfp4": {"element": F4_E2M1, "group": 32, "scale_type": E8M0},
    "nvfp4": {"element": F4_E2M1, "group": 16, "scale_type": F8_E4M3},
}
ELEMENTS = (F8_E4M3, F8_E5M2, F4_E2M1, S8, S4, U8, U4)
SCALE_LAYOUTS = ("row_major", "col_major", "tma", "packed_e8m0", "swizzled_128x4", "cublas")
# Below the least, a reciprocal could overflow, or a quotient's remainder underflow.
LEAST_AMAX, DEFAULT_AMAX, TWO_LEVEL_AMAX = 1e-16, 1e-10, 1e-30


class Format:
    """How to quantise: one of the named formats, perhaps with other options, or one's own `element` and `group`.

        lw.Format("fp8_1x128", scale_layout="col_major", element="f8_e5m2")
        lw.Format(element="u4", group=128, zero_point=True, scale_type="bf16")

    `group` is a power of two up to 256, a pair of those for a block, "row" or "tensor". It lies along `axis`, and a
    block's first side along the axis before (the one after, if `axis` is the first). `scale_type` is f32, f16, bf16,
    e8m0, or f8_e4m3 under an f32 scale for the tensor. With `zero_point=True`, integer elements span each group's own
    range. `min_amax` is the least magnitude that a scale is made for. `data_layout="col_major"` stores the elements
    with the last two axes swapped. With `per_matrix=True`, the scales of a stack are laid out and padded for each
    matrix alone, as grouped GEMMs read them.
    """

    __slots__ = (
        "_axis",
        "_data_layout",
        "_given",
        "_group",
        "_hash",
        "_key",
        "_per_matrix",
        "_recipe",
        "_scale_layout",
    )

    def __init__(
        self,
        name: str | Format | None = None,
        *,
        axis: int | None = None,
        scale_layout: str | None = None,
        rule: str | None = None,
        element: Any = None,
        group: Group | None = None,
        scale_type: Any = None,
        min_amax: float | None = None,
        data_layout: str | None = None,
        zero_point: bool | None = None,
        per_matrix: bool | None = None,
    ) -> None:
        options = {
            **{"axis": axis, "scale_layout": scale_layout, "rule": rule, "element": element, "group": group},
            **{"scale_type": scale_type, "min_amax": min_amax, "data_layout": data_layout},
            **{"zero_point": zero_point, "per_matrix": per_matrix},
        }
        base = (
            name._given if isinstance(name, Format) else {} if name is None else NAMED[_one_of(name, NAMED, "format")]
        )
        given = {**base, **{key: value for key, value in options.items() if value is not None}}
        if "element" not in given or "group" not in given:
            raise ArgumentError(f"a format needs an element type and a group, or one of the names: {' '.join(NAMED)}")
        self._axis = integer(given.get("axis", -1), "axis")
        self._group = _checked_group(given["group"])
        self._scale_layout = _one_of(given.get("scale_layout", "row_major"), SCALE_LAYOUTS, "scale_layout")
        self._data_layout = _one_of(given.get("data_layout", "row_major"), SCALE_LAYOUTS[:2], "data_layout")
        self._per_matrix = flag(given.get("per_matrix", False), "per_matrix")
        self._recipe = _recipe(given, self.scale_layout)
        if self.group == "tensor" and (self._recipe.has_tensor_scale or self.scale_layout in SCALE_LAYOUTS[3:]):
            raise ArgumentError("a format with one scale for the tensor has neither e4m3 scales nor padded ones")
        self._key = self._recipe, self.group, self.axis, self.scale_layout, self.data_layout, self.per_matrix
        self._hash = 0  # found at first use, since torch 2.11 cannot trace `hash`
        self._given: dict[str, Any] = given

    def __hash__(self) -> int:
        self._hash = self._hash or hash(self._key)
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self._key == other._key

    def __reduce__(self) -> tuple[object, ...]:
        """Only the options that were stated, since the others may yet come from a call's `out`."""
        stated = {key: getattr(self._recipe if key == "min_amax" else self, key) for key in self._given}
        if "scale_type" in stated:  # the scales' layout may have chosen another
            stated["scale_type"] = _type_among(self._given["scale_type"], RULES, "scale_type").name
        return reduced("Format", stated)

    def __repr__(self) -> str:
        return (
            f"Format(element={self.element!r}, group={self.group!r}, scale_type={self.scale_type!r}, "
            f"rule={self.rule!r}, min_amax={self._recipe.min_amax}, axis={self.axis}, "
            f"scale_layout={self.scale_layout!r}, data_layout={self.data_layout!r}"
            f"{', zero_point=True' * self.zero_point}{', per_matrix=True' * self.per_matrix})"
        )

    # All are read-only, since calls share a format and their plans are cached under it.

    @property
    def axis(self) -> int:
        return self._axis

    @property
    def group(self) -> Group:
        return self._group

    @property
    def scale_layout(self) -> str:
        return self._scale_layout

    @property
    def data_layout(self) -> str:
        return self._data_layout

    @property
    def element(self) -> str:
        return self._recipe.element.name

    @property
    def scale_type(self) -> str:
        return self._recipe.scale_type.name

    @property
    def rule(self) -> str:
        return self._recipe.rule

    @property
    def zero_point(self) -> bool:
        return self._recipe.has_zero_point

    @property
    def per_matrix(self) -> bool:
        return self._per_matrix

    def _spans(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many neighbours a group takes along each axis."""
        if self.group == "tensor":
            return (WHOLE,) * len(shape)
        spans, axis = [1] * len(shape), normal_axis(self.axis, len(shape))
        if isinstance(self.group, tuple):
            if len(shape) < 2:
                raise ShapeError(f"blocks of {self.group[0]} x {self.group[1]} need two axes, but the shape is {shape}")
            spans[axis - 1 if axis else 1], spans[axis] = self.group
        else:
            spans[axis] = self.group if isinstance(self.group, int) else WHOLE
        return tuple(spans)


@restores("Format")
def _restored(given: dict[str, Any]) -> Format:  # pickles of version 0 name this
    return Format(**given)


def _one_of(value: object, allowed: Any, name: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"unknown {name} {value!r:.40}; give one of: {' '.join(allowed)}")
    return value


def _type_among(value: object, allowed: Any, name: str) -> DType:
    dtype = value if isinstance(value, DType) else element_type(value)
    if (dtype.holds or dtype) not in allowed:
        raise DTypeError(f"a format's {name} cannot be {dtype}; give one of: {' '.join(map(str, allowed))}")
    return dtype.holds or dtype


def _checked_group(group: Group) -> Group:
    if isinstance(group, str):
        return _one_of(group, ("row", "tensor"), "group")
    sides = integers(group, "group")
    sides = sides[1:] if len(sides) == 2 and sides[0] == 1 else sides
    if len(sides) not in (1, 2) or not all(2 <= side <= MAX_SPAN and side & side - 1 == 0 for side in sides):
        raise ArgumentError(
            f"group is {group!r:.40}; give a power of two from 2 to {MAX_SPAN}, a pair of those, 'row' or 'tensor'"
        )
    return (sides[0], sides[1]) if len(sides) == 2 else sides[0]


def _recipe(given: dict[str, Any], scale_layout: str) -> Recipe:
    element = _type_among(given["element"], ELEMENTS, "element")
    scale_type = _type_among(given.get("scale_type", F32), RULES, "scale_type")
    rules = RULES[scale_type]
    if scale_layout == "packed_e8m0" and scale_type is F32:
        scale_type, rules = E8M0, ("power_of_two",)
    if scale_type is E8M0 and element.is_integer:
        rules = ("power_of_two",)
    if (
        (scale_layout == "packed_e8m0" and scale_type is not E8M0)
        or (scale_layout == "swizzled_128x4" and scale_type is F32)
        or (scale_layout in SCALE_LAYOUTS[2:] and scale_type.bits == 16)
    ):
        raise ArgumentError(f"scale_layout {scale_layout!r} cannot hold {scale_type} scales")
    if has_zero_point := flag(given.get("zero_point", False), "zero_point"):
        if not element.is_integer or scale_type.bits < 16 or scale_layout in SCALE_LAYOUTS[2:]:
            raise ArgumentError("zero points need integer elements, and f32, f16 or bf16 scales that are not padded")
        rules = ("divide",)
    elif element in (U8, U4):
        raise ArgumentError(f"{element} elements hold no negative value without a zero point; add zero_point=True")
    rule = _one_of(given.get("rule", rules[0]), rules, f"rule for {element} with {scale_type} scales:")
    min_amax = given.get("min_amax", TWO_LEVEL_AMAX if rule == "two_level" else DEFAULT_AMAX)
    if "min_amax" in given:
        if scale_type is E8M0 and rule != "power_of_two":
            raise ArgumentError(f"the rule {rule!r} takes no min_amax")
        is_number = isinstance(min_amax, numbers.Real)
        if not is_number or not LEAST_AMAX <= min_amax <= 1 / LEAST_AMAX:
            raise ArgumentError(f"min_amax is {min_amax!r:.40}; give a number from {LEAST_AMAX} to {1 / LEAST_AMAX}")
    return Recipe(element, scale_type, rule, float(min_amax), has_zero_point)


@lru_cache(maxsize=1024)
def _with_options(format: str | Format, axis: int | None, layout: str | None, rule: str | None, *_: object) -> Format:
    return Format(format, axis=axis, scale_layout=layout, rule=rule)


def _stated(format: str | Format) -> Iterable[str]:
    """For the key of a cache: equal formats combine differently if one states what the other leaves open."""
    return format._given if isinstance(format, Format) else ()


def as_format(
    format: str | Format, axis: int | None = None, scale_layout: str | None = None, rule: str | None = None
) -> Format:
    """A format with those options that a call states."""
    if not isinstance(format, (str, Format)):
        raise ArrayError(f"a format is a name or an lw.Format, not {type(format).__name__}")
    if not (scale_layout is None or type(scale_layout) is str) or not (rule is None or type(rule) is str):
        return Format(format, axis=axis, scale_layout=scale_layout, rule=rule)
    return _with_options(format, axis, scale_layout, rule, *_stated(format))


def merged(asked: Format, held: Format) -> Format:
    """The format of a call whose `out` is in the format `held`. Each may name options that the other leaves open."""
    return _merged(asked, held, *_stated(asked), None, *_stated(held))


@lru_cache(maxsize=1024)
def _merged(asked: Format, held: Format, *_: object) -> Format:
    both = Format(held, **asked._given)
    if both != Format(asked, **held._given):
        raise ArgumentError(f"out is in {held}, but the call asks for {asked}")
    return both


class Quantized(Bundle):
    """Elements and their scales: `x` is about `(data - zero_points) * scales * tensor_scale`.

    Only NVFP4 has a tensor scale, and only a format with `zero_point=True` has zero points.
    """

    __slots__ = ("_padded", "data", "format", "scales", "tensor_scale", "zero_points")

    def __init__(
        self, data: Any, scales: Any, format: str | Format, tensor_scale: Any = None, zero_points: Any = None
    ) -> None:
        self.data, self.scales, self.tensor_scale, self.zero_points = data, scales, tensor_scale, zero_points
        self.format = format if isinstance(format, Format) else as_format(format)
        self._padded = None, None  # scales that are a view of a padded array, and that array

    @classmethod
    def _with_padding(cls, data: Any, scales: Any, padded: Any, format: Format, *others: Any) -> Quantized:
        """Remembers the array that `scales` is part of, so that as `out` its padding is written too."""
        quantized = cls(data, scales, format, *others)
        quantized._padded = scales, padded
        return quantized

    @property
    def _parts(self) -> tuple[Any, ...]:
        scales = self._padded[1] if self._padded[0] is self.scales else self.scales
        return self.data, scales, self.tensor_scale, self.zero_points, Static(self.format)

    def _with_arrays(self, replace: Callable[[Any], Any]) -> Quantized:
        data, scales, *others = map(replace, self._parts[:-1])
        return Quantized(data, scales, self.format, *others)

    def __reduce__(self) -> tuple[object, ...]:
        """A GEMM reads the scales by their layout, so their strides are kept, and so is their padding."""
        data, stored, tensor_scale, zero_points, _ = self._parts
        strides = lost_strides(data) if self.format.data_layout == "col_major" else None, lost_strides(stored)
        fields = data, stored, self.format, tensor_scale, *strides, stored is not self.scales
        return reduced("Quantized", *fields, *(() if zero_points is None else (zero_points, lost_strides(zero_points))))

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Only a pickle of version 0 has a state, and it has no zero points."""
        for name, value in {"zero_points": None, **state[1]}.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        data, scales = (tuple(getattr(array, "shape", ())) for array in (self.data, self.scales))
        return f"Quantized(data of shape {data}, scales of shape {scales}, {self.format})"
