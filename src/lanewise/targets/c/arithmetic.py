"""Elementwise operations, one scalar at a time, or a word of narrow elements at a time where that is the same."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.dtypes import BOOL, S32, U32, DType
from lanewise.ir import Value
from lanewise.targets.c.dialect import Dialect
from lanewise.targets.c.packing import Element, Packing, bytes_of, is_narrow

# {0} and {1} are operands as they are stored; {a} and {b} are the same with their type's sign.
_OPERATORS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{a} / {b}",
    "remainder": "{a} % {b}",
    "negate": "-{0}",
    "absolute": "{a} < 0 ? -{0} : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "{0} << {1}",
    "shift_right": "{a} >> {1}",
    "less": "{a} < {b}",
    "less_equal": "{a} <= {b}",
    "equal": "{0} == {1}",
    "minimum": "{a} < {b} ? {0} : {1}",
    "maximum": "{a} < {b} ? {1} : {0}",
}
_BITWISE = ("and", "or", "xor", "not")
_NEEDS_LOW_BITS_ONLY = ("add", "subtract", "multiply", "negate")
_STAYS_IN_RANGE = ("minimum", "maximum", "shift_right", "remainder")


class Arithmetic:
    def __init__(self, dialect: Dialect, packing: Packing) -> None:
        self._dialect, self._packing, self._code = dialect, packing, dialect.code

    def elementwise(self, value: Value, operands: Sequence[list[Element]]) -> list[Element]:
        operation, dtype = value.operation, value.operands[0].dtype
        if operation == "approximate":
            operation = value.attribute
        if not is_narrow(dtype):
            return [self._scalar(operation, dtype, value.dtype, scalars) for scalars in zip(*operands)]
        if operation in ("minimum", "maximum") and dtype.bits == 16 and value.width % 2 == 0:
            pairs = zip(*[self._packing.to_words(operand, dtype) for operand in operands])
            paired = [word for a, b in pairs if (word := self._dialect.paired_extreme(operation, dtype, a, b))]
            if 2 * len(paired) == value.width:
                return self._packing.from_words(paired, dtype, value.width)
        if operation not in _BITWISE:
            return [self._narrow(operation, dtype, value.dtype, elements) for elements in zip(*operands)]
        words = zip(*[self._packing.to_words(operand, dtype) for operand in operands])
        results = [self._code.value("u32", _OPERATORS[operation].format(*each)) for each in words]
        return self._packing.from_words(results, dtype, value.width)

    def select(self, value: Value, operands: Sequence[list[Element]]) -> list[Element]:
        (conditions, if_true, if_false), dtype, packing = operands, value.dtype, self._packing
        if not is_narrow(dtype):
            return [self._choose(dtype, *each) for each in zip(*operands)]
        result: list[Element] = []
        step = 4 // dtype.bytes
        for start in range(0, value.width, step):
            part = slice(start, start + step)
            (yes,), (no,) = packing.to_words(if_true[part], dtype), packing.to_words(if_false[part], dtype)
            # Whole words are chosen, and each element is then found in the one that its condition chose.
            for place, condition in enumerate(conditions[part]):
                result.append(packing.from_bytes(bytes_of(self._choose(dtype, condition, yes, no)), dtype)[place])
        return result

    def convert(self, value: Value, operands: Sequence[list[Element]]) -> list[Element]:
        return [self._convert(element, value.operands[0].dtype, value.dtype) for element in operands[0]]

    def widen(self, value: Value, operands: Sequence[list[Element]]) -> list[Element]:
        return [self._dialect.widen(value.attribute, *self._packing.aligned(element)) for element in operands[0]]

    def narrow(self, value: Value, operands: Sequence[list[Element]]) -> list[Element]:
        (floats,), step = operands, 4 // value.dtype.bytes
        words = [self._dialect.narrow(value.attribute, floats[at : at + step]) for at in range(0, len(floats), step)]
        return self._packing.from_words(words, value.dtype, value.width)

    def mask_bits(self, value: Value, operands: Sequence[list[Element]]) -> list[Element]:
        return [self._code.value("u32", " | ".join(f"(u32){bit} << {at}" for at, bit in enumerate(operands[0])))]

    def _choose(self, dtype: DType, condition: str, if_true: str, if_false: str) -> str:
        return self._code.value(self._dialect.c_type(dtype), f"{condition} ? {if_true} : {if_false}")

    def _scalar(self, operation: str, dtype: DType, result: DType, scalars: Sequence[str]) -> str:
        if dtype.is_float and operation in ("minimum", "maximum"):
            return self._dialect.extreme_float(operation, dtype, *scalars)
        if dtype.is_float and operation == "divide":
            return self._dialect.divide_floats(dtype, *scalars)
        if operation not in _OPERATORS or (dtype.is_float and operation == "absolute"):
            return self._dialect.call(operation, dtype, *scalars)
        if operation == "absolute" and dtype.kind == "unsigned":
            return scalars[0]
        operator = "!{0}" if dtype is BOOL and operation == "not" else _OPERATORS[operation]
        expression = operator.format(*scalars, a=_signed(scalars[0], dtype), b=_signed(scalars[-1], dtype))
        return self._code.value(self._dialect.c_type(result), expression)

    def _narrow(self, operation: str, dtype: DType, result: DType, elements: Sequence[Element]) -> Element:
        is_signed, packing = dtype.kind == "signed", self._packing
        if operation in _NEEDS_LOW_BITS_ONLY:
            words = [packing.word(element) for element in elements]
        else:
            words = [packing.extend(element, is_signed) for element in elements]
        word = self._scalar(operation, S32 if is_signed else U32, result, words)
        if operation in _STAYS_IN_RANGE:
            packing.note_extended(word, dtype.bytes, is_signed)
        return word if result is BOOL else bytes_of(word, dtype.bytes)

    def _convert(self, element: Element, source: DType, target: DType) -> Element:
        if source.is_integer and target.is_integer and target.bits <= source.bits:
            return self._packing.from_bytes(self._packing.to_bytes([element], source)[: target.bytes], target)[0]
        if is_narrow(source):
            element, source = self._packing.extend(element, source.kind == "signed"), S32
        if source.is_integer and target.is_integer and target.bits <= 32:
            scalar = element
        else:
            through = "s32" if is_narrow(target) else target.name
            scalar = self._code.value(self._dialect.c_type(target), f"({through}){_signed(element, source)}")
        return bytes_of(scalar, target.bytes) if is_narrow(target) else scalar


def _signed(scalar: str, dtype: DType) -> str:
    return f"({dtype.name}){scalar}" if dtype.kind == "signed" else scalar
