"""Inputs that kernels cannot read where they lie are converted, wherever an array may stand. `out` never is."""

import array
import json
import sys
import tracemalloc
from decimal import Decimal
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw

X = np.array([3.0, -1.0, 4.0, 1.5, -5.0, 9.0])


def packed_field(values):
    records = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


def made_by(module, name):
    return lambda values: getattr(pytest.importorskip(module), name)(values)


FORMS = {
    "list": np.ndarray.tolist,
    "tuple": lambda values: tuple(values.tolist()),
    "swapped": swapped,
    "packed": packed_field,
    "buffer": lambda values: array.array(values.dtype.char, values),
    "pandas": made_by("pandas", "Series"),
    "xarray": made_by("xarray", "DataArray"),
    "arrow": made_by("pyarrow", "array"),
}


@lw.fuse
def product(a, b):
    return a * b


PLACES = {
    "operand": lambda form: lw.eltwise("abs", form(X)),
    "second operand": lambda form: lw.binary("sub", X[::-1], form(X)),
    "condition": lambda form: lw.where(form(X - 4), X, 0.0),
    "piece": lambda form: lw.concat([form(X), X, form(X[:2])]),
    "scale": lambda form: lw.reorder(X, scale=form(X[:2])),
    "entry of scales": lambda form: lw.binary("add", X, X, scales=[None, form(X)]),
    "post-op": lambda form: lw.reorder(X, post=[lw.post.binary("mul", form(X)), lw.post.prelu(form(X))]),
    "lone post-op": lambda form: lw.reorder(X, post=lw.post.where(form(X - 4), form(-X))),
    "offsets": lambda form: lw.sort(X, offsets=form(np.array([0, 2, 6]))),
    "lengths": lambda form: lw.topk(X.reshape(2, 3), 2, lengths=form(np.array([1, 3])))[1],
    "values": lambda form: lw.sort_pairs(form(X), form(-X))[1],
    "fused": lambda form: product(form(X), b=form(-X)),
    "quantised scales": lambda form: lw.dequantize(lw.Quantized(np.int8(X), form_of_f32(form), "int8_row")),
    "plan": lambda form: lw.plan(lw.binary, "sub", form(X), form(X))(form(2 * X)),
    "plan of pieces": lambda form: lw.plan(lw.concat, [form(X), X])([form(-X), form(X)]),
}


def form_of_f32(form):
    """A list has no way to say f32."""
    scales = np.float32([0.5])
    return scales if isinstance(form(scales), (list, tuple)) else form(scales)


@pytest.mark.parametrize("form", FORMS)
def test_an_input_is_read_wherever_an_array_may_stand(form):
    for place, call in PLACES.items():
        assert_array_equal(call(FORMS[form]), call(np.asarray), err_msg=place, strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_an_out_is_never_a_copy(form):
    out = FORMS[form](np.full(6, 7.0))
    for call in (lw.reorder, lambda x, out: lw.plan(lw.reorder, x, out=out), lambda x, out: lw.sort(x, out=out)):
        with pytest.raises(lw.ArrayError, match="out"):
            call(swapped(X), out=out)
    with pytest.raises(lw.ArrayError, match=r"out.*cannot be used in place"):
        lw.split(X, [6], out=[out])
    assert np.asarray(out).tolist() == [7] * 6


def test_images_frames_and_arrows_other_types():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    image = pytest.importorskip("PIL.Image").fromarray(pixels)
    assert_array_equal(lw.permute(image, (2, 0, 1)), pixels.transpose(2, 0, 1), strict=True)
    assert lw.sort(made_by("pandas", "DataFrame")({"a": [2, 1], "b": [3, 4]}), 0).tolist() == [[1, 3], [2, 4]]
    assert lw.sort(made_by("pyarrow", "array")([True, False])).tolist() == [False, True]
    assert_array_equal(lw.sort(made_by("pyarrow", "array")([2.0, None, 1.0])), [1, 2, np.nan])


def test_a_field_that_numpy_calls_aligned_but_lies_no_whole_elements_apart():
    records = np.zeros(5, "f4,c8")
    records["f1"] = 1j * np.arange(5)
    assert records["f1"].flags.aligned
    assert_array_equal(lw.reorder(records["f1"]), records["f1"], strict=True)


@pytest.mark.parametrize("form", [np.ndarray.tolist, swapped, packed_field])
def test_a_call_or_plan_that_keeps_coming_reads_its_input_afresh(form):
    given = form(X)
    plan = lw.plan(lw.binary, "add", given, 1)
    for value in range(20):
        given[0] = float(value)
        assert plan()[0] == lw.binary("add", given, 1)[0] == value + 1
        assert plan(X)[0] == lw.binary("add", X, 1)[0] == 4


def test_warmup_compiles_for_the_converted_input():
    assert lw.warmup(lw.eltwise, "mish", swapped(X), vary={0: [7]}) > 0
    with lw.forbid_compiles():
        assert lw.eltwise("mish", swapped(np.zeros(7))).tolist() == [0] * 7


def test_the_readable_arrays_of_a_call_are_not_copied():
    large = np.ones((1 << 18, 2))
    out = np.empty_like(large)
    lw.binary("add", large, [1.0, 2.0], out=out)
    tracemalloc.start()
    lw.binary("add", large, [1.0, 2.0], out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes // 8 and out[-1].tolist() == [2, 3]


def python_calls(function):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


def test_a_long_list_is_not_read_number_by_number():
    rows = [[1.0] * 300] * 300
    for call in (lambda: lw.reorder(rows), lambda: lw.concat([rows]), lambda: product(rows, rows[0])):
        call()
        assert python_calls(call) < 5000


def test_too_many_pieces_are_refused_before_any_is_read():
    pieces = [X] * 5_000_000

    def refused(*args, **kwargs):
        with pytest.raises(lw.LimitError, match="5000000 entries"):
            lw.concat(*args, **kwargs)

    assert python_calls(lambda: (refused(pieces), refused([[1.0]], scales=pieces))) < 5000


@pytest.mark.parametrize(
    "value", [[[1, 2], [3]], [1, None], {"a": 1}, object(), "12", [10**30]], ids=lambda value: type(value).__name__
)
def test_what_is_no_array_of_numbers_is_refused_by_name(value):
    with pytest.raises(lw.ArrayError, match=r"^b: "):
        lw.binary("add", X, value)


def test_subclasses_with_arithmetic_of_their_own_are_refused():
    units, masked = pytest.importorskip("astropy.units"), import_module("astropy.utils.masked")

    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return X * units.km

    for value in (X * units.km, masked.Masked(X, X > 4), Wrapper()):
        with pytest.raises(lw.ArrayError, match="__array_ufunc__"):
            lw.topk(value, 1)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_plain_subclasses_are_read_and_written_in_place(tmp_path):
    mapped = np.memmap(tmp_path / "x", X.dtype, "w+", shape=(1, 6))
    for out in (mapped, np.matrix(0 * X), np.zeros((1, 6)).view(type("Plain", (np.ndarray,), {}))):
        assert lw.binary("add", out, X, out=out) is out and out.tolist() == [X.tolist()]


@pytest.mark.parametrize("flag", [1.0, 0.0, np.float32(1), Decimal(0)], ids=repr)
def test_a_flag_means_the_same_whichever_call_came_first(flag):
    x = np.full(11 + len(repr(flag)) + int(flag), 1e9, np.float32)  # a signature that no other call has
    first = lw.reorder(x, dtype="f8_e5m2", saturate=flag)
    assert first.tobytes() == lw.reorder(x, dtype="f8_e5m2", saturate=bool(flag)).tobytes()


@pytest.fixture
def misaligned_weight(tmp_path):
    """From a safetensors file whose header is not padded, as older ones are not."""
    load_file = pytest.importorskip("safetensors.torch").load_file
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).encode().ljust(81)
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + np.float32(X).tobytes())
    weight = load_file(tmp_path / "w")["w"]
    assert weight.data_ptr() % 4
    return weight


def test_misaligned_torch_weights_are_read(misaligned_weight):
    weight, expected = misaligned_weight, X.reshape(2, 3).T.tolist()
    plan = lw.plan(lw.permute, weight.clone(), (1, 0))
    for _ in range(10):
        assert lw.permute(weight.clone(), (1, 0)).tolist() == plan().tolist() == expected
    assert lw.permute(weight, (1, 0)).tolist() == plan(weight).tolist() == expected
    assert type(lw.empty((1,), "a", "u8", like=weight).buffer) is type(weight)
    with pytest.raises(lw.ArrayError, match=r"out: .* not aligned"):
        lw.eltwise("abs", weight, out=weight)


def test_gradients_reach_a_misaligned_weight_and_pass_a_list(misaligned_weight):
    weight = misaligned_weight.requires_grad_()
    lw.binary("mul", weight, weight, post=[lw.post.binary("mul", [1.0, 2.0, 3.0])]).sum().backward()
    assert weight.grad.tolist() == (2 * X.reshape(2, 3) * [1, 2, 3]).tolist()


def test_a_compiled_function_reads_a_misaligned_weight_and_a_list(misaligned_weight):
    compile = import_module("torch").compile
    expected = (X.reshape(2, 3) * [1, 2, 3]).tolist()
    squared = compile(lambda x: lw.eltwise("square", x), backend="aot_eager", fullgraph=True)
    assert squared(misaligned_weight).tolist() == (X * X).reshape(2, 3).tolist()
    scaled = compile(lambda x: lw.binary("mul", x, [1.0, 2.0, 3.0]), backend="aot_eager", fullgraph=True)
    assert scaled(misaligned_weight).tolist() == expected


@pytest.mark.parametrize("form", ["list", "swapped", "pandas"])
def test_inputs_are_read_beside_dask_and_traced_jax_arrays(form):
    other, jax = FORMS[form](X), pytest.importorskip("jax")
    lazy = pytest.importorskip("dask.array").from_array(swapped(X), 4)
    calls = [
        lambda x: lw.binary("mul", other, x),
        lambda x: product(x, b=other),
        lambda x: lw.reorder(x, post=[lw.post.binary("mul", other)]),
        lambda x: lw.concat([x, other], post=[lw.post.eltwise("square")])[6:],
    ]
    for call in calls:
        assert call(lazy).compute().tolist() == jax.jit(call)(np.float32(X)).tolist() == (X * X).tolist()
