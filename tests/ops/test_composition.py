"""Every map can quantise, and gives what quantising its result would."""

import numpy as np
import pytest
from support.sorting import assert_same_bits

import lanewise as lw

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 6, 256), np.float32)
GAIN = [lw.post.binary("mul", RANDOM.standard_normal((1, 1), np.float32)), lw.post.eltwise("relu")]
MAPS = {
    "reorder": lambda **keywords: lw.reorder(X, src_scale=np.float32([[2, 3]]), post=GAIN, **keywords),
    "blocked": lambda **keywords: lw.reorder(lw.reorder(X, "aB16b"), **keywords),
    "permute": lambda **keywords: lw.permute(np.ascontiguousarray(X.T), (1, 0), **keywords),
    "binary": lambda **keywords: lw.binary("add", X, Y[0], post=GAIN, **keywords),
    "where": lambda **keywords: lw.where(X > 0, X, Y, **keywords),
    "eltwise": lambda **keywords: lw.eltwise("square", X, **keywords),
    "rows joined": lambda **keywords: lw.concat([X, Y[:3].astype("f2")], scales=[None, 0.3], post=GAIN, **keywords),
    "groups joined": lambda **keywords: lw.concat([X[:, :128], Y[:, :0], Y], 1, **keywords),
    "joined inside a group": lambda **keywords: lw.concat(
        [X[:, :50], Y[:, :78]], 1, scales=[2, 3], post=GAIN, **keywords
    ),
    "stack": lambda **keywords: lw.stack([X, Y], 1, **keywords),
}


@pytest.mark.parametrize("where", ["interpreter", "interpreter:cpu"])
@pytest.mark.parametrize("format", ["fp8_1x128", "int8_row", "nvfp4", "int4_g128"])
@pytest.mark.parametrize("name", MAPS)
def test_a_map_quantises_its_result(name, format, where):
    with lw.use(where):
        found, expected = MAPS[name](quantize=format), lw.quantize(MAPS[name](), format)
        assert_same_bits(found.scales, expected.scales)
        assert_same_bits(lw.dequantize(found), lw.dequantize(expected))
        assert MAPS[name](quantize=format, out=expected) is expected
        assert_same_bits(lw.dequantize(found), lw.dequantize(expected))


def test_a_plan_names_its_temporaries_and_counts_their_bytes():
    with lw.use("interpreter"):
        direct = str(lw.plan(lw.concat, [X, Y], quantize="fp8_row"))
        staged = str(lw.plan(lw.concat, [X, Y], 1, quantize="fp8_row"))
    assert "temporary" not in direct and f"({2 * X.nbytes} read" in direct
    assert "the joined array" in staged and f"({4 * X.nbytes} read" in staged


@pytest.mark.parametrize(
    "keywords", [{"dtype": "f16"}, {"saturate": False}, {"compensation": {"zp": (0,)}}, {"post": [lw.post.sum()]}]
)
def test_keywords_of_plain_results_are_refused(keywords):
    with pytest.raises(lw.ArgumentError):
        lw.reorder(X, quantize="int8_row", **keywords)
