"""Replays the cases that oneDNN computed. They lie in ../shared/golden, beside the checkout."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support.layouts import LETTERS, positions, unpack
from support.schedules import Guarded, placed

import lanewise as lw

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "golden"
LIST = FOLDER / "cases.jsonl"
CASES = [json.loads(line) for line in LIST.read_text().splitlines()] if LIST.exists() else []


@cache
def archive(op):
    with np.load(FOLDER / f"{op}.npz") as buffers:
        return dict(buffers)


class Replay:
    def __init__(self, case):
        self.case, self.attributes, self.buffers = case, case["attrs"], archive(case["op"])
        self.inputs = {entry["name"]: self.tensor(entry) for entry in case["inputs"]}

    def tensor(self, entry):
        tag = entry.get("alias") or entry.get("tag") or LETTERS[: len(entry["dims"])]
        return lw.Tensor(placed(self.buffers[entry["buffer"]]), entry["dims"], tag, entry["dtype"])

    def quantisation(self, kind, name):
        entry = self.attributes.get(kind, {}).get(name)
        return entry and self.tensor(entry)

    def post_op(self, entry):
        if entry["kind"] == "sum":
            return lw.post.sum(entry["scale"])
        if entry["kind"] == "eltwise":
            return lw.post.eltwise(entry["alg"], entry["alpha"], entry["beta"])
        if entry["kind"] == "prelu":
            return lw.post.prelu(self.tensor(entry["weights"]))
        if entry["alg"] == "select":
            return lw.post.where(self.tensor(entry["cond"]), self.tensor(entry["src1"]))
        return lw.post.binary(entry["alg"], self.tensor(entry["src1"]))

    def run(self):
        """The bytes of the output."""
        output, memory = self.case["output"], None
        if self.attributes.get("inplace"):
            out = next(self.inputs[name] for name in ("src0", "diff_dst", "src") if name in self.inputs)
        else:
            memory = Guarded(self.buffers[output["buffer"]].shape, np.uint8)
            if "init" in output:
                memory.array[...] = self.buffers[output["init"]]
            masks = output.get("compensation", {})
            sums = {kind: [axis for axis in range(12) if mask >> axis & 1] for kind, mask in masks.items()}
            tag = output.get("alias", output["tag"])
            out = lw.Tensor(memory.array, output["dims"], tag, output["dtype"], compensation=sums)
        post = [self.post_op(entry) for entry in self.attributes.get("post_ops", ())]
        assert getattr(self, self.case["op"])(out=out, saturate=False, **({"post": post} if post else {})) is out
        if memory:
            memory.checked()
        return out.data

    def reorder(self, **keywords):
        for prefix, name in (("src_", "src"), ("", "dst")):
            keywords[f"{prefix}scale"] = self.quantisation("scales", name)
            keywords[f"{prefix}zero_point"] = self.quantisation("zero_points", name)
        return lw.reorder(self.inputs["src"], **keywords)

    def concat(self, **keywords):
        scales = [self.quantisation("scales", name) for name in self.inputs]
        return lw.concat(list(self.inputs.values()), self.attributes["axis"], scales=scales, **keywords)

    def binary(self, **keywords):
        pair = self.inputs["src0"], self.inputs["src1"]
        keywords["scales"] = [self.quantisation("scales", name) for name in ("src0", "src1")]
        if self.attributes["alg"] == "select":
            return lw.where(self.inputs["cond"], *pair, **keywords)
        return lw.binary(self.attributes["alg"], *pair, **keywords)

    def eltwise_fwd(self, **keywords):
        return lw.eltwise(self.attributes["alg"], self.inputs["src"], **self.parameters, **keywords)

    def eltwise_bwd(self, **keywords):
        data = {name: self.inputs.get(name) for name in ("src", "dst")}
        return lw.eltwise_backward(
            self.attributes["alg"], self.inputs["diff_dst"], **data, **self.parameters, **keywords
        )

    @property
    def parameters(self):
        return {name: self.attributes.get(name) for name in ("alpha", "beta")}


def test_the_cases_are_there():
    if not CASES and not os.environ.get("CI"):
        pytest.skip(f"oneDNN's golden cases are not in {FOLDER}")
    assert len(CASES) == 1235


@pytest.mark.parametrize("case", CASES, ids=[f"{case['id']}-{case['labels'][0]}" for case in CASES])
def test_the_result_is_onednns(device, case):
    replay, output = Replay(case), case["output"]
    data, expected = replay.run(), replay.buffers[output["buffer"]]
    assert data.size == expected.size

    described = output["dims"], output["tag"], output["dtype"]
    with np.errstate(invalid="ignore"):
        got, want = (unpack(memory, *described).astype(np.float64).ravel() for memory in (data, expected))
        tolerance = replay.buffers[output["tolerance"]].view(np.float32) if "tolerance" in output else 0
        is_right = (got == want) | (np.isnan(got) & np.isnan(want)) | (abs(got - want) <= tolerance)
    assert is_right.all(), f"{got[~is_right][:4]} for {want[~is_right][:4]} at {np.flatnonzero(~is_right)[:4]}"
    if "compensation" in output:
        end = positions(output["dims"], output["tag"]).size
        assert np.array_equal(data[end:], expected[end:])
