"""What any release has pickled or exported opens, and means what it did."""

import copy
import json
import os
import pickle
import pickletools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw
from lanewise.core.stored import VERSION
from lanewise.formula.activations import ACTIVATIONS
from lanewise.formula.primitives import PRIMITIVES
from lanewise.formula.text import OPERATIONS, from_text, to_text
from lanewise.formula.tracing import STATISTICS, trace
from lanewise.integrations.torch.encoding import encode, plain_arguments

torch = pytest.importorskip("torch")
operators = pytest.importorskip("lanewise.integrations.torch.operators")
samples = pytest.importorskip("stored.samples")

HERE = Path(__file__).resolve().parent
CHECK = HERE.parents[2] / "shared" / "stored" / "check.py"
each_version = pytest.mark.parametrize("version", range(VERSION + 1))


def assert_same_arrays(found, expected):
    assert found.keys() == expected.keys()
    for name in ("tma", "nvfp4"):
        assert found[name].format == expected[name].format
        assert_array_equal(lw.dequantize(found[name]), lw.dequantize(expected[name]))
    assert repr(found["compensated"]) == repr(expected["compensated"])
    assert_array_equal(found["compensated"].data, expected["compensated"].data)


def test_the_files_of_the_first_release_open():
    if not CHECK.exists() and not os.environ.get("CI"):
        pytest.skip(f"{CHECK} is not there")
    runpy.run_path(str(CHECK), run_name="__main__")


@each_version
def test_pickles_open(version):
    arrays, options = pickle.loads((HERE / f"version{version}" / "numpy.pkl").read_bytes())
    assert_same_arrays(arrays, samples.arrays(samples.X))
    assert repr(options) == repr(samples.options())
    loaded = torch.load(HERE / f"version{version}" / "torch.pt", weights_only=version > 0)
    assert_same_arrays(loaded, samples.arrays(torch.from_numpy(samples.X)))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_saved_files_open(version):
    assert_same_arrays(lw.load(HERE / f"version{version}" / "arrays.safetensors"), samples.arrays(samples.X))


@each_version
def test_an_exported_program_gives_the_types_and_values_that_it_did(version):
    folder = HERE / f"version{version}"
    found = torch.export.load(folder / "program.pt2").module()(*samples.INPUTS)
    torch.testing.assert_close(found, torch.load(folder / "results.pt"))


def test_calls_of_version_0_keep_their_groups_and_comparisons():
    def call(*args, **kwargs):
        tensors = []
        arguments = encode(plain_arguments(lw.reorder, args, kwargs), tensors, [])
        return torch.ops.lanewise.reorder(json.dumps([None, arguments, None]), tensors, [])[0]

    scale = torch.tensor([1.0, 2.0])
    assert torch.equal(call(torch.ones(192), src_scale=scale), scale.repeat_interleave(96))
    tenth, equals = torch.tensor([0.1], dtype=torch.bfloat16), [lw.post.binary("eq", 0.1)]
    assert call(tenth, post=equals).item() == 0 and lw.reorder(tenth, post=equals).item() == 1


def test_a_pickle_names_only_what_is_public():
    things = samples.arrays(samples.X), samples.options(), lw.Format(element=np.int8, group=np.int64(8)), samples.mixed
    names = {name for opcode, name, _ in pickletools.genops(pickle.dumps(things, 2)) if opcode.name == "GLOBAL"}
    assert {name for name in names if "lanewise" in name} == {"lanewise unpickle"}


def test_a_newer_version_is_refused_by_name():
    restore, (_, *fields) = lw.Layout("ab").__reduce__()
    with pytest.raises(lw.LanewiseError, match=f"format version {VERSION + 1}.*upgrade"):
        restore(VERSION + 1, *fields)
    with pytest.raises(lw.LanewiseError, match=f"format version {VERSION + 1}.*upgrade"):
        torch.ops.lanewise.reorder(json.dumps({"version": VERSION + 1}), [torch.ones(2)], [])


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("shape", [(5, 384), (3, 3, 640)])
@pytest.mark.parametrize("layout", ["tma", "packed_e8m0", "col_major", "cublas"])
def test_scales_keep_their_strides_and_padding(layout, shape, protocol):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    made = lw.quantize(x, lw.Format("fp8_1x128", scale_layout=layout))
    for q in (made, lw.Quantized(made.data, made.scales, made.format)):
        for again in (pickle.loads(pickle.dumps(q, protocol)), copy.deepcopy(q)):
            assert again.scales.strides == q.scales.strides and again._parts[1].shape == q._parts[1].shape
            assert_array_equal(again.scales, q.scales, strict=True)
            assert_array_equal(lw.dequantize(lw.quantize(2 * x, q.format, out=again)), 2 * lw.dequantize(q))
        assert np.shares_memory(copy.copy(q).scales, q.scales)


def test_scales_of_any_strides_and_swapped_elements_keep_theirs():
    q = lw.quantize(np.arange(384, dtype="f").reshape(2, 6, 32), lw.Format("mxfp8", data_layout="col_major"))
    q.scales = q.scales.repeat(2, 1)[::-1, ::2]
    again = pickle.loads(pickle.dumps(q))
    assert (again.data.strides, again.scales.strides) == (q.data.strides, q.scales.strides)
    assert_array_equal(lw.dequantize(again), lw.dequantize(q))


def test_a_format_keeps_what_it_leaves_open():
    for format in (lw.Format("fp8_1x128", scale_layout="packed_e8m0", scale_type="f32"), lw.Format("nvfp4", axis=0)):
        again = pickle.loads(pickle.dumps(format))
        assert again == format and again._given.keys() == format._given.keys()


MAIN = """
import pickle, sys, cloudpickle, lanewise as lw
RATE = 3

@lw.fuse
def scaled(x):
    return x * RATE

assert pickle.loads(pickle.dumps(scaled)) is scaled
sys.stdout.buffer.write(cloudpickle.dumps(scaled))
"""


def test_a_scripts_fused_function_is_pickled_by_name_and_cloudpickled_by_value():
    pytest.importorskip("cloudpickle")
    sent = subprocess.run([sys.executable, "-c", MAIN], check=True, capture_output=True, timeout=120).stdout
    assert_array_equal(pickle.loads(sent)(samples.X), samples.X * 3)


def test_every_operation_can_be_stored():
    assert {*PRIMITIVES, *ACTIVATIONS, *STATISTICS} <= {name for name, _ in OPERATIONS}
    for name in lw.math.__all__:
        function = {"cast": lambda x: lw.math.cast(x, "f16"), "index": lambda: lw.math.index(0)}.get(name)
        function = function or getattr(lw.math, name)
        formula = trace(function, function.__code__.co_argcount - len(function.__defaults__ or ()))
        assert from_text(to_text(formula)) == formula


ARGUMENT = ["argument", [], 0]


@pytest.mark.parametrize(
    "stored",
    [
        "print('run')",
        [[ARGUMENT, ["__import__", [0], ""]], [1], 1, False],
        [[ARGUMENT, ["exp", [1], ""]], [1], 1, False],
        [[ARGUMENT, ["exp", [-1], ""]], [1], 1, False],
        [[ARGUMENT, ["exp", [0, 0], ""]], [1], 1, False],
        [[ARGUMENT, ["exp", [0], "f64"]], [1], 1, False],
        [[ARGUMENT, ["real", [], "1); trap("]], [1], 1, False],
        [[ARGUMENT, ["integer", [], "1"]], [1], 1, False],
        [[["argument", [], 1]], [0], 1, False],
        [[ARGUMENT], [1], 1, False],
        [[ARGUMENT], [], 1, True],
        [[ARGUMENT], [0], 10**12, False],
    ],
)
def test_a_damaged_formula_is_an_error(stored):
    text = stored if isinstance(stored, str) else json.dumps(stored)
    call = {"version": VERSION, "call": [text, ["tuple", ["tuple", {"tensor": 0}], ["dict"]], None]}
    with pytest.raises(lw.LanewiseError, match="stored formula"):
        torch.ops.lanewise.fused(json.dumps(call), [torch.ones(2)], [])
