"""The bytes against torchao's."""

import pytest
from support.marks import large_on_opencl
from support.quantization import sample

import lanewise as lw

torch = pytest.importorskip("torch")


def tensor(shape, dtype):
    x = torch.from_numpy(sample(shape, "float32"))
    x[0], x[1], x[2] = 0, x[1] * 1e-37, x[2] * 1e30
    x[3, :192] = torch.tensor([448.0, 464, 480, 512, 6, 7]).repeat_interleave(32)
    return x.to(dtype)


def assert_same_bytes(ours, theirs):
    found = ours.data if isinstance(ours, lw.Tensor) else ours.view(torch.uint8)
    assert torch.equal(found.flatten(), theirs.view(torch.uint8).flatten())


def check_mx(name, element, rule, layout, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = tensor((130, 224), dtype)
    if name == "mxfp8":
        x[4, 7] = torch.inf
    their_element = getattr(torch, element + "_x2" * (name == "mxfp4"))
    scales, data = mx.to_mx(x, their_element, 32, mx.ScaleCalculationMode[rule.upper()], layout != "row_major")
    q = lw.quantize(x, lw.Format(name, element=element), rule=rule, scale_layout=layout)
    assert_same_bytes(q.scales, scales)
    assert_same_bytes(q.data, data)


@pytest.mark.parametrize("rule", ["floor", "rceil", "ceil", "even"])
@pytest.mark.parametrize("kind", [("mxfp8", "float8_e4m3fn"), ("mxfp8", "float8_e5m2"), ("mxfp4", "float4_e2m1fn")])
@pytest.mark.parametrize(("where", "dtype"), [("interpreter", torch.bfloat16), ("cpu", torch.float32)])
def test_mx_rules_are_torchaos(where, dtype, kind, rule):
    with lw.use(where):
        check_mx(*kind, rule, "row_major", dtype)


@large_on_opencl
def test_swizzled_mx_is_torchaos(device):
    check_mx("mxfp8", "float8_e4m3fn", "rceil", "swizzled_128x4", torch.bfloat16)


@large_on_opencl
def test_nvfp4_is_torchaos(device):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = tensor((130, 208), torch.bfloat16)
    x[2] = -0.0
    tensor_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    scales, data = nvfp4.nvfp4_quantize(x, 16, tensor_scale)
    q = lw.quantize(x, "nvfp4", scale_layout="swizzled_128x4")
    assert q.tensor_scale == tensor_scale
    assert_same_bytes(q.scales, nvfp4.to_blocked(scales))
    assert_same_bytes(q.data, data)
