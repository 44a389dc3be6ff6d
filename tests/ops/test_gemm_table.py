"""Each call in the GEMM tables of docs/quantisation.md runs as the page writes it, and is right."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from support.quantization import assert_quantized, sample

import lanewise as lw

torch = pytest.importorskip("torch")

PAGE = (Path(__file__).parents[2] / "docs" / "quantisation.md").read_text()
HOPPER, OTHERS = (PAGE.split(f"### {title}\n")[1].split("\n##")[0] for title in ("torch on Hopper", "Other consumers"))


def calls_in(section):
    """The code in each row of a table, by the row's first cell."""
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|") and "`lw." in line]
    return {row[1].strip(): re.findall(r"`(.*?)`", "|".join(row[2:])) for row in rows}


def check_product(row, m, k, place):
    # Magnitudes differ from group to group, so that a misread scale shows, but not by more than int8 can hold.
    generator = torch.Generator().manual_seed(k)
    x, w = (torch.randn(rows, k, generator=generator) for rows in (m, 400))
    for values in (x, w):
        sizes = 2 ** (3 * torch.rand(-(-len(values) // 64), -(-k // 128), generator=generator))
        values *= sizes.repeat_interleave(64, 0).repeat_interleave(128, 1)[: len(values), :k]
    x, w = x.to(place, torch.bfloat16), w.to(place, torch.bfloat16)
    names, (a, b, product) = {"lw": lw, "x": x, "w": w}, calls_in(HOPPER)[row]
    exec(re.search(r"```py\n(.*?)```", HOPPER, re.DOTALL)[1], names)
    exec(f"a, b = {a}, {b}\nproduct = {product}", names)
    a, b = (lw.dequantize(names[name]).double() for name in "ab")
    for expected, bound in ((x.double() @ w.double().T, 0.08), (a[:m] @ b.T, 0.006)):
        assert names["product"].shape == expected.shape
        assert (names["product"].double() - expected).norm() < bound * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("k", [768, 1024, 11008])
@pytest.mark.parametrize("m", [256, 133])
@pytest.mark.parametrize("row", calls_in(HOPPER))
def test_a_product_on_hopper(row, m, k):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these scaling modes are Hopper's")
    check_product(row, m, k, "cuda")


def as_cublas_reads(data, scales, recipe):
    """The values of a (rows, K) operand. cuBLAS gets only the address of the scales, and works out where each lies."""
    rows, k = data.shape
    row, group, groups = torch.arange(rows)[:, None], torch.arange(k) // 128, -(-k // 128)
    places = {
        "TensorWise": 0 * row,
        "RowWise": row,
        "BlockWise1x128": group * rows + row,
        "BlockWise128x128": row // 128 * (groups + -groups % 4) + group,
    }[recipe.name]
    assert rows % 4 == 0 or not recipe.name.startswith("Block")
    return data.double() * scales.as_strided((int(places.max()) + 1,), (1,))[places]


@pytest.mark.parametrize("row", calls_in(HOPPER))
def test_a_product_by_a_model_of_cublas(row, monkeypatch):
    def scaled_mm(a, b, a_scales, a_recipe, b_scales, b_recipe):
        return as_cublas_reads(a, a_scales, a_recipe) @ as_cublas_reads(b.T, b_scales, b_recipe).T

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", scaled_mm)
    check_product(row, 133, 768, "cpu")


@pytest.mark.parametrize("row", calls_in(OTHERS))
def test_the_bytes_for_another_consumer(row):
    x = sample((130, 768))
    assert_quantized(eval(calls_in(OTHERS)[row][0], {"lw": lw, "x": x, "w": x}), x)


def test_4_bit_data_as_torch_takes_it():
    x = torch.tensor([[6.0, -1.0] * 16] * 3)
    data = eval(re.search(r"`(q\.data.*?)`", OTHERS)[1], {"torch": torch, "x": x, "q": lw.quantize(x, "mxfp4")})
    assert data.dtype == torch.float4_e2m1fn_x2 and data.view(torch.uint8).tolist() == [[0xA7] * 16] * 3


CUBLAS = lw.Format("fp8_128x128", scale_layout="cublas")


@pytest.mark.parametrize("name", ["cpu", "interpreter"])
@pytest.mark.parametrize(
    ("shape", "axis", "strides"), [((130, 700), -1, (8, 1)), ((700, 130), 0, (1, 8)), ((2, 130, 130), -1, (8, 4, 1))]
)
def test_cublas_scales_are_contiguous_and_padded_along_the_groups(name, shape, axis, strides):
    x = sample(shape)
    with lw.use(name):
        q = lw.quantize(x, CUBLAS, axis=axis)
        q.scales[:] = 7
        expected = assert_quantized(lw.quantize(x, CUBLAS, axis=axis, out=q), x)
        np.testing.assert_array_equal(lw.dequantize(q), expected)
    assert pickle.loads(pickle.dumps(q)).scales.strides == q.scales.strides == tuple(4 * each for each in strides)


def test_scales_without_their_padding_are_not_taken_for_cublas():
    q = lw.quantize(sample((130, 700)), "fp8_128x128")
    with pytest.raises(lw.ShapeError, match=r"cublas scales have shape \(2, 8\)"):
        lw.dequantize(lw.Quantized(q.data, q.scales, CUBLAS))


def test_cublas_scales_under_jit_and_compile():
    def round_trip(x):
        q = lw.quantize(x, CUBLAS)
        return q.scales, lw.dequantize(q)

    x = sample((130, 700), "float32")
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    for results in (pytest.importorskip("jax").jit(round_trip)(x), compiled(torch.from_numpy(x))):
        for found, expected in zip(results, round_trip(x), strict=True):
            np.testing.assert_array_equal(np.asarray(found), expected, strict=True)
