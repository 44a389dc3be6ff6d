"""Element types. Each exists once, so they compare and hash by identity."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from lanewise.core.errors import DTypeError
from lanewise.core.stored import reduced, restores

Kind = Literal["float", "signed", "unsigned", "bool", "complex", "pointer", "void"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `bits` is the room that one element takes in memory."""

    name: str
    long_name: str
    bits: int
    kind: Kind
    holds: DType | None = None  # ml_dtypes keeps each 4-bit value in the low half of a byte of its own
    is_time: bool = False  # NumPy's datetime64 or timedelta64, which can be moved and sorted but not computed with
    bytes: int = field(init=False)  # the size of the smallest access that holds an element
    is_float: bool = field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(bytes=(self.bits + 7) // 8, is_float=self.kind == "float")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return reduced("type", self.name)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or bool."""
        bits = 1 if self.kind == "bool" else (self.holds or self).bits
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if self.kind == "signed" else (0, (1 << bits) - 1)

    @property
    def raw(self) -> DType:
        """The unsigned type in which a kernel carries an element's bits. A 4-bit element rides in a `u8`."""
        return UNSIGNED[max(self.bits, 8)]

    def byte_count(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8


F64 = DType("f64", "float64", 64, "float")
F32 = DType("f32", "float32", 32, "float")
F16 = DType("f16", "float16", 16, "float")
BF16 = DType("bf16", "bfloat16", 16, "float")
F8_E4M3 = DType("f8_e4m3", "float8_e4m3fn", 8, "float")
F8_E5M2 = DType("f8_e5m2", "float8_e5m2", 8, "float")
F4_E2M1 = DType("f4_e2m1", "float4_e2m1fn", 4, "float")
E8M0 = DType("e8m0", "float8_e8m0fnu", 8, "float")
S64 = DType("s64", "int64", 64, "signed")
S32 = DType("s32", "int32", 32, "signed")
S16 = DType("s16", "int16", 16, "signed")
S8 = DType("s8", "int8", 8, "signed")
S4 = DType("s4", "int4", 4, "signed")
U64 = DType("u64", "uint64", 64, "unsigned")
U32 = DType("u32", "uint32", 32, "unsigned")
U16 = DType("u16", "uint16", 16, "unsigned")
U8 = DType("u8", "uint8", 8, "unsigned")
U4 = DType("u4", "uint4", 4, "unsigned")
BOOL = DType("bool", "bool", 8, "bool")
C64 = DType("complex64", "complex64", 64, "complex")
C128 = DType("complex128", "complex128", 128, "complex")

# A time of any unit, as the sorts see it: an s64 whose least value, NaT, is last in order.
TIME = DType("time", "time", 64, "void", is_time=True)

# What the IR computes with besides numbers.
POINTER = DType("pointer", "pointer", 64, "pointer")
SHARED_POINTER = DType("shared_pointer", "shared_pointer", 32, "pointer")
VOID = DType("void", "void", 0, "void")

ELEMENT_TYPES = (
    *(F64, F32, F16, BF16, F8_E4M3, F8_E5M2, F4_E2M1, E8M0),
    *(S64, S32, S16, S8, S4, U64, U32, U16, U8, U4, BOOL, C64, C128),
)
UNPACKED = {
    packed: DType(f"{packed.name}_unpacked", packed.long_name, 8, packed.kind, packed) for packed in (F4_E2M1, S4, U4)
}
UNSIGNED = {8: U8, 16: U16, 32: U32, 64: U64}
SIGNED = {8: S8, 16: S16, 32: S32, 64: S64}

_BY_NAME = {name: dtype for dtype in ELEMENT_TYPES for name in (dtype.name, dtype.long_name)}
_ALL = {dtype.name: dtype for dtype in (*ELEMENT_TYPES, *UNPACKED.values(), TIME, POINTER, SHARED_POINTER, VOID)}


@restores("type")
def _existing(name: str) -> DType:  # pickles of version 0 name this
    return _ALL[name]


def named(name: str) -> DType:
    """The type with this short or long name."""
    if name not in _BY_NAME:
        known = " ".join(dtype.name for dtype in ELEMENT_TYPES)
        raise DTypeError(
            f"unknown type {name[:40]!r}; give a long name such as 'float32', or one of: {known} "
            "(short names count bits, not bytes)"
        )
    return _BY_NAME[name]
