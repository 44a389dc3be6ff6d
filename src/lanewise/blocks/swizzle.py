"""The XOR swizzle that spreads the rows of a tile over the banks of shared memory.

The banks hold 128 bytes, or eight 16-byte vectors. Rows of 128 bytes all start in the same bank, so a warp that reads a
column would have an eight-way bank conflict. The swizzle XORs three higher bits of an address into the three that
number its vector, so vectors trade places within their 128 bytes:

    row 0    0 1 2 3 4 5 6 7
    row 1    1 0 3 2 5 4 7 6      a column's vectors now lie in eight different places
    row 2    2 3 0 1 6 7 4 5

Which three bits those are is a launch argument, so that one kernel serves every pitch.
"""

from __future__ import annotations

from lanewise import ir
from lanewise.ir import Value

BANK_BYTES = 128  # all the banks, once
NO_SWIZZLE = 31  # the shift that moves nothing


def swizzle_shift(distance: int) -> int:
    """For lanes whose addresses are about so many bytes apart."""
    return max(distance, BANK_BYTES).bit_length() - 5


def swizzled(byte: Value, shift: Value) -> Value:
    """Where a byte offset, a u32, lies after the swizzle."""
    return byte ^ (byte >> shift & 0x70)


def rotated(words: Value, by: Value) -> Value:
    """Four words, from the one at `by` modulo 4 on.

    No swizzle helps lanes that go through neighbouring vectors a byte at a time, since they are all in the same word.
    So every eighth lane starts a word later, and its words are rotated to match.
    """
    for step in (1, 2):
        words = ir.select((by & step).differs(0), ir.join([words[step:], words[:step]]), words)
    return words
