"""Every public name and parameter. One that is released can never be withdrawn, so none is added by accident."""

import inspect

import numpy as np
import pytest
from typer.main import get_command

import lanewise as lw
from lanewise.cli import app

_RESULT = "layout dtype saturate out"
_QUANTISED = "layout dtype saturate quantize out"
_REORDER = "dtype scale zero_point src_scale src_zero_point equal_groups post compensation saturate quantize out"
_JOIN = "xs axis * layout dtype scales post saturate quantize out"
_ARGSORT = "x axis * descending offsets index_dtype out"
# Those after the star are given by name only.
PARAMETERS = {
    "reorder": f"x layout * {_REORDER}",
    "permute": f"x axes * layout {_REORDER}",
    "concat": _JOIN,
    "stack": _JOIN,
    "split": f"x sizes axis * {_RESULT}",
    **dict.fromkeys(("rearrange", "repeat"), "tensor pattern * dtype out sizes"),
    "flip": "x axis * dtype out",
    "roll": "x shift axis * dtype out",
    "pad": "x widths mode constant_values * dtype out",
    "binary": f"op a b * scales post {_QUANTISED}",
    "where": f"cond a b * scales post {_QUANTISED}",
    "eltwise": f"name x * alpha beta post {_QUANTISED}",
    "eltwise_backward": f"name grad * src dst alpha beta {_RESULT}",
    "fuse": "function",
    **dict.fromkeys(("sum", "mean", "max", "min", "argmax", "argmin"), "x axis * keepdims dtype out"),
    "cumsum": "x axis * dtype out",
    "at": "x indices axis * masked fill",
    "take": "x indices axis * masked fill dtype saturate quantize out",
    "take_along_axis": "x indices axis * dtype saturate out",
    "put": "target indices values axis * masked reduce saturate",
    "sort": "x axis * descending offsets out",
    "argsort": _ARGSORT,
    "sort_with_indices": _ARGSORT,
    "sort_pairs": "keys values axis * descending offsets out",
    "topk": "x k axis * largest sorted lengths index_dtype out",
    "sort_and_group": "keys * shift num_groups indices",
    **dict.fromkeys(("median", "nanmedian"), "x axis * keepdims dtype out"),
    **dict.fromkeys(("quantile", "nanquantile"), "x q axis * method keepdims dtype out"),
    "place_in_groups": "keys num_groups * align",
    "searchsorted": "sorted_values values side * index_dtype out",
    "lexsort": "keys axis * index_dtype out",
    "compress": "condition x axis * out",
    "unique": "x * return_index return_inverse return_counts",
    "quantize": "x format * axis scale_layout rule tensor_scale saturate out",
    "dequantize": "q dtype * saturate out",
    "Quantized": "data scales format tensor_scale zero_points",
    "Format": "name * axis scale_layout rule element group scale_type min_amax data_layout zero_point per_matrix",
    "Layout": "tag",
    "Tensor": "buffer shape layout dtype * compensation",
    "empty": "shape layout dtype * like compensation",
    "plan": "function args kwargs",
    "warmup": "function args * vary kwargs",
    "forbid_compiles": "",
    "unpickle": "version kind fields",
    "save": "path arrays",
    "load": "path * like",
    "use": "name",
    "devices": "",
    "stats": "",
    "set_num_threads": "count",
}
ERRORS = "Lanewise Argument Shape Layout Overlap IndexRange Limit DType Array Device Compile OutOfMemory"
POST = {"sum": "scale", "eltwise": "name alpha beta", "prelu": "weights", "binary": "op other", "where": "cond other"}
MATH = """abs ceil clamp copysign cos elu erf erfc exp exp2 expm1 floor fma gelu hardsigmoid hardswish hardtanh isfinite
isinf isnan leaky_relu lerp log log1p log2 log10 logsigmoid maximum minimum mish pow reciprocal relu relu6 round row_max
row_mean row_sum rsqrt sigmoid sign silu sin softplus sqrt square tanh trunc where
argmax argmin cast cumsum detach index logsumexp max mean min sum uniform
acos asin atan atan2 cosh erfinv hypot logaddexp sinh tan"""
NN = "AdamW append_kv clip_grad_norm_ cross_entropy gated layer_norm log_softmax patch rms_norm rope softmax"
NN += " combine dispatch route sample"
FLAGS = {
    "devices": "",
    "cache": "--clear",
    "explain": "--shape --dtype --from --to --to-dtype --axes --axis --name -k --k --device --source",
    "quantize": "--format --group --zero-point --skip --device",
    "bench": "--only --random --sweep --count --small --calls --dask --model --checkpoint --device "
    "--quick --compiled --tiny --json --markdown --plots --load",
}
X = np.ones((2, 4), np.float32)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    first = next((each for each in listed if each.kind is each.KEYWORD_ONLY), None)
    return " ".join("* " * (each is first) + each.name for each in listed)


def test_the_package_has_these_names():
    errors = {f"{name}Error" for name in ERRORS.split()}
    assert public(lw) == set(lw.__all__) == {*PARAMETERS, *errors, "Plan", "math", "nn", "post"}
    assert public(lw.nn) == set(NN.split())
    assert all(issubclass(getattr(lw, name), lw.LanewiseError) for name in errors)
    assert public(lw.math) == set(MATH.split()) and set(lw.post.__all__) == {*POST, "PostOp"}


def test_the_functions_have_these_parameters():
    assert {name: parameters(getattr(lw, name)) for name in PARAMETERS} == PARAMETERS
    assert {name: parameters(getattr(lw.post, name)) for name in POST} == POST


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: lw.Layout("ab"), "tag"),
        (lambda: lw.Tensor(X, (8,), "a", "f32"), "buffer shape ndim layout dtype data compensation"),
        (
            lambda: lw.Format("mxfp8"),
            "element group scale_type rule axis scale_layout data_layout zero_point per_matrix",
        ),
        (lambda: lw.Quantized(X, X, "mxfp8"), "data scales format tensor_scale zero_points"),
        (lambda: lw.post.sum(), ""),
        (lambda: lw.at(X, [0]), "dtype shape"),
        (lambda: lw.plan(lw.reorder, X), "source"),
        (lambda: lw.reorder, ""),
        (lambda: lw.fuse(lambda x: x), "foreach"),
        (lambda: lw.fuse(lambda x: x).foreach, ""),
        (lambda: lw.topk(X, 1), "values indices count index"),
        (lw.stats, "compiles disk_hits launches count index"),  # a named tuple
    ],
)
def test_an_object_has_these_attributes(make, names):
    assert public(make()) == set(names.split())


def test_the_command_line_has_these_flags():
    found = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for name, command in get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}
