"""A template must give exactly what the checks and the planner would."""

from contextlib import suppress

import numpy as np
import pytest
from ml_dtypes import bfloat16

import lanewise as lw
from lanewise.core.symbols import Untraceable
from lanewise.core.view import APART
from lanewise.runtime import call, templates
from lanewise.runtime.prepared import Prepared

MEMORY = np.zeros(1 << 22, bfloat16)
WEIGHT = np.zeros(1024, bfloat16)


@lw.fuse
def rms_norm(x, weight):
    return x * lw.math.rsqrt(lw.math.mean(x * x, -1) + 1e-6) * weight


@lw.fuse
def softmax(x):
    e = lw.math.exp(x - lw.math.max(x, -1))
    return e / lw.math.sum(e, -1)


def array(*shape):
    return MEMORY[: np.prod(shape)].reshape(shape)


def packed(rows):
    return lw.Tensor(array(rows * 256), (rows, 1024), None, "s4")


CALLS = {
    "gelu": lambda n: lw.eltwise._describe("gelu", array(n, 1024)),
    "bias": lambda n: lw.binary._describe("add", array(n, 1024), WEIGHT, out=array(n, 2048)[:, 1024:]),
    "transposition": lambda n: lw.permute._describe(array(n, 1024), (1, 0)),
    "4-bit input": lambda n: lw.reorder._describe(packed(n), dtype="f32"),
    "concat": lambda n: lw.concat._describe([array(n, 128), array(n, 64)], 1),
    "rms_norm": lambda n: rms_norm._describe(array(2, n, 1024), WEIGHT),
    "rms_norm to mxfp8": lambda n: rms_norm._describe(array(n, 1024), WEIGHT, quantize="mxfp8"),
    "longer rows": lambda n: softmax._describe(array(8, 3000 + n)),
    "fp8_1x128": lambda n: lw.quantize._describe(array(n, 1024), "fp8_1x128"),
    "fp8_tensor": lambda n: lw.quantize._describe(array(n, 1024), "fp8_tensor"),
    "nvfp4": lambda n: lw.quantize._describe(array(n, 1024), "nvfp4"),
    "take": lambda n: lw.take._describe(array(500, 1024), np.zeros(n, np.int64), 0),
    "topk": lambda n: lw.topk._describe(array(n, 1024), 8),
}


@pytest.fixture
def planned(monkeypatch):
    """An entry for each signature that no template took."""
    signatures = []

    def prepare(operation, options, signature):
        with suppress(Untraceable):
            signatures.append(hash(signature))
        return Prepared(operation, options, signature)

    monkeypatch.setattr(templates, "Prepared", prepare)
    monkeypatch.setattr(templates, "SHAPES_PER_TRACE", 2)
    call._cache.clear()
    yield signatures
    call._cache.clear()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_a_template_takes_most_batch_sizes_and_gives_what_the_planner_gives(planned, device, name):
    def essence(prepared):
        views = [argument.view for argument in prepared.arguments]
        launches, *scratch = prepared.schedule(device, APART)
        described = [launch._replace(detail=str(launch.detail)) for launch in launches]
        return prepared.problem, views, prepared.job.results, described, scratch

    sizes = [*range(300, 340), 1, 0, 2, 128, 1024, 7, 2048]
    with lw.use(device):
        for size in sizes:
            operation, options, operands = CALLS[name](size)
            key = operation, options, call.read_operands(operation, operands, [], [])
            assert essence(call.prepare(*key)) == essence(Prepared(*key)), size
    if device != "cpu" or name not in ("transposition", "concat"):  # whose tables have an entry for each row of a tile
        assert len(planned) < 0.75 * len(sizes)


def test_calls_from_a_template_give_right_results_of_their_own_shapes(planned):
    format, values = lw.Format("fp8_1x128", scale_layout="tma"), np.arange(1, 129, dtype="f") / 128 * 448
    for rows in range(20, 60):
        scales = 2.0 ** np.arange(rows, dtype="f")[:, None]
        q = lw.quantize(scales * values, format)
        assert np.array_equal(q.scales, scales)
        assert np.array_equal(q.data, np.tile(values.astype(q.data.dtype), (rows, 1)))
    assert len(planned) < 20


def test_sizes_that_a_check_refuses_pass_no_template(planned):
    for rows in range(2000, 2010):
        x = np.ones((rows, 512), "f")
        lw.binary("add", x, x, out=np.empty_like(x))
    assert len(planned) < 10
    with pytest.raises(lw.ShapeError, match="do not broadcast"):
        lw.binary("add", x, x[1:], out=np.empty_like(x))
    with pytest.raises(lw.ShapeError, match="out has shape"):
        lw.binary("add", x, x, out=np.empty_like(x[1:]))
    with pytest.raises(lw.OverlapError):
        lw.binary("add", x[:-20], x[:-20], out=x[8:-12])
