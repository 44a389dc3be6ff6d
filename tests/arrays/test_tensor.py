import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.layouts import logical

import lanewise as lw


def test_a_tensor_names_the_first_bytes_of_its_buffer():
    buffer = np.zeros((5, 10), np.float32, order="F")
    tensor = lw.Tensor(buffer, (2, 3), "aB4b", "float16")
    assert (tensor.shape, tensor.layout, tensor.data.shape) == ((2, 3), "aB4b", (16,))
    assert tensor.data.dtype == np.uint8 and tensor.data.ctypes.data == buffer.ctypes.data
    assert all(tensor.dtype == name for name in ("f16", "float16", np.float16)) and tensor.dtype != "bf16"
    assert f"{tensor.dtype}" == "f16" and tensor.data.view(tensor.dtype).dtype == np.float16
    assert lw.empty(tensor.shape, tensor.layout, tensor.dtype).data.size == 16


def test_a_tensor_survives_pickling():
    x = np.arange(6, dtype=np.int8).reshape(2, 3)
    copy = pickle.loads(pickle.dumps(lw.reorder(x, "aB4b", compensation={"zp": [0]})))
    assert_array_equal(logical(copy), x)
    assert_array_equal(copy.compensation["zp"], [-3, -12])


def test_sums_start_on_a_multiple_of_four_bytes_with_s8s8_first():
    out = lw.empty((3, 1), "ab", "s8", compensation={"zp": (), "s8s8": (-2,)})
    out.data[:] = 99
    lw.reorder(np.array([[1.0], [2.0], [-3.0]]), out=out)
    assert out.data.tobytes() == bytes([1, 2, 253, 0]) + np.array([-128, -256, 384, 0], np.int32).tobytes()


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: lw.Tensor(np.zeros(31, np.uint8), (2, 3), "aB4b", "f32"), ValueError),
        (lambda: lw.Tensor(np.zeros(64, np.uint8)[::2], (8,), "a", "u8"), ValueError),
        (lambda: lw.Tensor(np.zeros(64, np.uint8)[::-1], (8,), "a", "u8"), ValueError),
        (lambda: lw.Tensor(np.zeros(64, np.uint8)[1:], (8,), "a", "f32"), ValueError),
        (lambda: lw.Tensor(np.zeros(8, object), (8,), "a", "u8"), TypeError),
        (lambda: lw.Tensor([1, 2], (2,), "a", "u8"), TypeError),
        (lambda: np.asarray(lw.empty((2,), "a", "u8")), TypeError),
        (lambda: lw.empty((-1,), "a", "u8"), ValueError),
        (lambda: lw.empty((1.5,), "a", "u8"), TypeError),
        (lambda: lw.empty((1,) * 13, None, "u8"), ValueError),
        (lambda: lw.empty((1 << 40, 1 << 40), "ab", "u8"), ValueError),
        (lambda: lw.empty((0, 1 << 70), "ab", "u8"), ValueError),
        (lambda: lw.empty((4,), "a", "u8", compensation={"zp": [0]}), TypeError),
        (lambda: lw.empty((4,), "a", "s8", compensation={"zp": [1]}), ValueError),
        (lambda: lw.empty((4,), "a", "s8", compensation={"sums": [0]}), ValueError),
        (lambda: lw.empty((4,), "a", "s8", like="cuda"), TypeError),
    ],
)
def test_a_tensor_that_cannot_be_is_refused(make, error):
    with pytest.raises(error) as caught:
        make()
    assert isinstance(caught.value, lw.LanewiseError)


def test_four_bit_arrays_of_a_byte_each_come_in_and_go_out_packed():
    x = np.array([1, -2, 7], ml_dtypes.int4)
    assert lw.reorder(x).data.tolist() == [0xE1, 0x07]
    assert_array_equal(lw.reorder(x, dtype="int8"), [1, -2, 7])


def test_large_host_results_start_on_a_cache_line():
    assert all(lw.reorder(np.zeros(size, np.uint8)).ctypes.data % 64 == 0 for size in (1 << 14, 300_001))


@pytest.mark.parametrize("protocol", [4, 5])
def test_pickling_keeps_the_bytes_of_a_permuted_buffer_in_their_order(protocol):
    x = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    tensor = lw.Tensor(lw.reorder(x, "nhwc"), x.shape, "nhwc", "f32")
    np.testing.assert_array_equal(lw.reorder(pickle.loads(pickle.dumps(tensor, protocol))), x)
