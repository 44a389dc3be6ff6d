"""The native tests of a shortcut. targets/native/matching.ll has the routines; here are their tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lanewise.arrays.library import Recogniser
from lanewise.core.view import MAX_RANK
from lanewise.runtime.operands import Argument
from lanewise.runtime.overlap import Pair
from lanewise.targets import native

_WRITABLE = 0x400  # NPY_ARRAY_WRITEABLE
_EXPECTED_WORDS = 5 + 2 * MAX_RANK
_FARTHEST = (1 << 63) - 1  # a view that NumPy's `as_strided` made may claim to reach further


def address_reader(
    examples: Sequence[Any], arguments: Sequence[Argument], known: Recogniser | None
) -> Callable[..., list[int] | None]:
    """A function from arrays to their addresses, or to None unless they have memory, aligned as the examples' is.

    Without a recogniser the examples are NumPy's, and the arrays must have all of their signatures.
    """
    words: list[int] = []
    named: list[object] = []  # by their addresses, so they must stay alive
    for example, argument in zip(examples, arguments):
        expected = [argument.description.misalignment]
        if known is None:
            named += type(example), example.dtype
            expected += id(named[-2]), id(named[-1]), _WRITABLE * argument.description.is_writable, example.ndim
            expected += _padded(example.shape, MAX_RANK) + list(example.strides)
        words += _padded(expected, _EXPECTED_WORDS)
    readers = (known.address_of, known.low_address_of) if known else (None, None)
    return native.builtin("addresses", native.table(words), *readers, named)


def span_test(pairs: Sequence[Pair]) -> Callable[[Sequence[int]], bool]:
    """A function that tells from a call's addresses whether the spans of any pair meet."""
    words = [max(-_FARTHEST, min(word, _FARTHEST)) for pair in pairs for word in pair]
    return native.builtin("spans_meet", native.table(words))


def _padded(words: Sequence[int], count: int) -> list[int]:
    return [*words, *[0] * (count - len(words))]
