"""Bad arguments are refused in the caller's terms, before any write."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw

ROW = np.arange(300, 0, -1, dtype=np.float32)
ROWS, INTEGERS = ROW.reshape(3, 100), ROW.astype(np.int32)
REFUSALS = {
    "axis 2 is out of range": lambda: lw.sort(ROWS, 2),
    "axis must be an integer": lambda: lw.sort(ROWS, 1.0),
    "descending must be True or False": lambda: lw.sort(ROWS, descending="no"),
    "x must be an array": lambda: lw.sort(3),
    "complex64; keys must be": lambda: lw.sort(ROW.astype(np.complex64)),
    "int4; keys must be": lambda: lw.sort(np.zeros(4, ml_dtypes.int4)),
    "out has type f64": lambda: lw.sort(ROW, out=np.empty(300)),
    "out has shape": lambda: lw.sort(ROW, out=np.empty(299, np.float32)),
    "out overlaps x": lambda: lw.sort(ROW, out=ROW[::-1]),
    "out must be a sequence of 2": lambda: lw.sort_with_indices(ROW, out=ROW),
    r"out\[0\] overlaps out\[1\]": lambda: lw.sort_pairs(ROW, ROW, out=(ROW.copy(),) * 2),
    "uint8 is too narrow": lambda: lw.argsort(ROW[:257], index_dtype="uint8"),
    "int8 is too narrow": lambda: lw.topk(ROW, 2, out=(None, np.empty(2, np.int8))),
    "int32 is too narrow": lambda: lw.topk(np.broadcast_to(ROW[:1], 2**31 + 1), 1, index_dtype="int32"),
    "indices must be integers": lambda: lw.argsort(ROW, index_dtype="float32"),
    "out has type s32": lambda: lw.argsort(ROW, index_dtype="int64", out=np.empty(300, np.int32)),
    "values has shape": lambda: lw.sort_pairs(ROWS, ROW),
    "not plain values": lambda: lw.sort_pairs(ROW, ROW.astype(object)),
    "offsets cut an array of one axis": lambda: lw.sort(ROWS, offsets=np.array([0, 2])),
    "offsets must be int32 or int64": lambda: lw.sort(ROW, offsets=np.array([0.0, 2.0])),
    r"offsets must hold n \+ 1": lambda: lw.sort(ROW, offsets=np.empty(0, np.int64)),
    r"offsets\[1\] is 5 and the next 4": lambda: lw.sort(ROW, offsets=np.array([0, 5, 4]), out=ROW),
    "offsets run from -1 to 4": lambda: lw.sort(ROW, offsets=np.array([-1, 4]), out=ROW),
    "offsets run from 0 to 301": lambda: lw.sort(ROW, offsets=np.array([0, 301]), out=ROW),
    "k is 101": lambda: lw.topk(ROWS, 101),
    "k is -1": lambda: lw.topk(ROWS, -1),
    "k must be an integer": lambda: lw.topk(ROWS, 2.0),
    "lengths has shape": lambda: lw.topk(ROWS, 2, lengths=np.array([1, 2])),
    "lengths run from 1 to 101": lambda: lw.topk(ROWS, 2, lengths=np.array([1, 2, 101])),
    "lengths run from -1 to 2": lambda: lw.topk(ROWS, 2, lengths=np.array([1, 2, -1])),
    "may be -1": lambda: lw.topk(ROWS, 2, lengths=np.array([1, 2, 3]), index_dtype="uint32"),
    "keys must be integers": lambda: lw.sort_and_group(ROW),
    "keys must have one axis": lambda: lw.sort_and_group(INTEGERS.reshape(3, 100)),
    "shift is 32": lambda: lw.sort_and_group(INTEGERS, shift=32),
    "num_groups is -1": lambda: lw.sort_and_group(INTEGERS, num_groups=-1),
    r"to 2\^48": lambda: lw.sort_and_group(INTEGERS, num_groups=2**70),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(lw.LanewiseError, match=message) as raised:
        REFUSALS[message]()
    assert isinstance(raised.value, (ValueError, TypeError))
    assert ROW.tolist() == list(range(300, 0, -1))


def test_a_plan_checks_its_offsets_at_every_call():
    offsets = np.array([0, 100, 300])
    plan = lw.plan(lw.sort, ROW, offsets=offsets)
    assert plan(ROW)[0] == 201
    offsets[2] = 301
    with pytest.raises(lw.ArgumentError, match="offsets run"):
        plan(ROW)
