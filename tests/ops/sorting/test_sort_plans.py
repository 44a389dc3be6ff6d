"""A sort's printed plan names its temporaries, and counts the bytes that its launches move."""

import re

import numpy as np
import pytest
from support.sorting import make_keys

import lanewise as lw
from lanewise.targets.interpreter import counting


def test_a_transposition_is_named_and_counted():
    printed = str(lw.plan(lw.sort, np.zeros((100, 30), np.float32), axis=0))
    assert "temporary of 12000 bytes: an input, copied into dense rows" in printed
    assert "temporary of 12000 bytes: a result in dense rows" in printed
    assert "bytes moved: 72000 (36000 read, 36000 written)" in printed


def test_radix_passes_are_counted():
    """One read counts the digits, and each of four passes reads and writes the keys."""
    keys = np.zeros(1 << 20, np.int32)
    with lw.use("interpreter"):
        assert f"({5 * keys.nbytes} read, {4 * keys.nbytes} written)" in str(lw.plan(lw.sort, keys))


@pytest.mark.parametrize(("length", "is_in_place"), [(9000, False), (20000, True)], ids=["buckets", "merges"])
def test_the_bytes_written_are_those_of_the_plan(length, is_in_place):
    keys = make_keys(length, "int32")
    options = {"out": keys} if is_in_place else {}
    with lw.use("interpreter"), counting() as traffic:
        planned = int(re.search(r"(\d+) written", str(lw.plan(lw.sort, keys, **options)))[1])
        lw.sort(keys, **options)
    assert 2 * keys.nbytes <= planned <= traffic.bytes_written <= 1.15 * planned  # the rest is samples
