"""A call of each kind of kernel, checked against NumPy. `python -m support.sample [NAME ...]` runs them on OpenCL."""

import sys
from unittest.mock import patch
from uuid import uuid4

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise.targets import registry
from lanewise.targets.interpreter import Interpreter
from support.layouts import logical, pack
from support.schedules import placed


def _numbers(shape, dtype):
    return placed(np.random.default_rng(0).integers(0, 250, shape).astype(dtype))


def _blocked(array, tag):
    return lw.Tensor(placed(pack(array, tag).data), array.shape, tag, array.dtype)


def aligned_elementwise(call):
    x, row = _numbers((3, 1000), "float32"), _numbers((1000,), "float16")
    return call(lw.binary, "add", x, row), x + row


def aligned_transposition(call):
    x = _numbers((2, 32, 48), "float32")
    return call(lw.permute, x, (0, 2, 1), dtype="f16"), x.transpose(0, 2, 1)


def odd_transposition(call):
    x = _numbers((67, 131), "uint8")
    return call(lw.permute, x, (1, 0)), x.T


def broadcast_division(call):
    x, y = _numbers((9, 260), "float32"), _numbers((9, 1), "float32") + 1
    return call(lw.binary, "div", x, y), x / y


def fp8_clamp(call):
    x = _numbers(1000, ml_dtypes.bfloat16)
    return call(lw.binary, "min", x, 100.0, dtype="f8_e4m3"), np.minimum(x, 100).astype(ml_dtypes.float8_e4m3fn)


def seam(call):
    a, b = _numbers((2, 19, 4, 6), "float16"), _numbers((2, 45, 4, 6), "float16")
    pieces = [_blocked(a, "aBcd16b"), _blocked(b, "aBcd16b")]
    return call(lw.concat, pieces, 1, layout="aBcd16b"), np.concatenate([a, b], 1)


def narrow_concat(call):
    pieces = [_numbers((300, width), "uint16") for width in (3, 19, 7)]
    return call(lw.concat, pieces, 1), np.concatenate(pieces, 1)


def quantisation(call):
    x = _numbers((5, 256), "float32")
    x[:, 7] = 254
    return call(lw.quantize, x, "int8_row"), np.rint(x / 2)


def slab_sort(call):
    x = _numbers((40, 60), "float32")
    return call(lw.sort, x), np.sort(x)


def long_sort(call):
    x = _numbers(5001, "uint64")
    return call(lw.sort, x), np.sort(x)


def block_argsort(call):
    x = _numbers((3, 700), "int32")
    return call(lw.argsort, x), np.argsort(x, kind="stable")


def long_topk(call):
    x = _numbers((2, 20000), "float32")
    return call(lw.topk, x, 5), np.argsort(-x, kind="stable")[:, :5]


SAMPLE = {
    case.__name__: case
    for case in (
        *(aligned_transposition, odd_transposition, broadcast_division, fp8_clamp, seam, narrow_concat, quantisation),
        *(aligned_elementwise, slab_sort, long_sort, block_argsort, long_topk),
    )
}


def kernels_of(name, traits, cases=SAMPLE):
    """What a device with these traits would be given to compile."""
    device, launches = Interpreter(f"interpreter:{uuid4()}", traits), []
    bind = device.bind if hasattr(cases[name], "reads_back") else lambda *_: lambda *_: None
    device.bind = lambda schedule, footprints: launches.extend(schedule.launches) or bind(schedule, footprints)
    with patch.object(registry, "device", lambda _: device), lw.use(device.name):
        cases[name](_call)
    assert launches
    return [spec.build(traits) for spec in {launch.spec for launch in launches}]


def _call(function, *arguments, **keywords):
    return function(*arguments, **keywords)


def check(name, cases=SAMPLE):
    result, expected = cases[name](_call)
    result = result[1] if isinstance(result, tuple) else result.data if hasattr(result, "scales") else result
    np.testing.assert_array_equal(logical(result), expected, err_msg=name)


if __name__ == "__main__":
    with lw.use("opencl"):
        print(registry.device("opencl").description)
        for name in sys.argv[1:] or SAMPLE:
            print(name, flush=True)
            check(name)
