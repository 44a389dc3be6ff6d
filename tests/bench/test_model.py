"""The table of a whole model's steps."""

import pytest

import lanewise as lw
from lanewise.bench.model import add_decoding, add_model, add_training
from lanewise.bench.report import Report


def step(outside, peak, loss=2.0):
    return {"outside": outside, "total": 9e4, "peak": peak, "firsts": [5, 0.1], "compiles": [9, 1], "loss": loss}


def test_the_targets_follow_the_peers(tmp_path):
    report = Report({})
    add_training(report, {"eager": step(3e4, 20), "Liger": step(1e4, 10), "Lanewise": step(8.1e3, 11)})
    runs = {"eager": 900, "torch.compile": 100, "Lanewise": 101}
    add_decoding(report, {way: {"1": step(time, 0) | {"kernels": 9, "logits": [1, 2]}} for way, time in runs.items()})
    assert [cost.verdict for cost in report.costs] == ["MISS", "must", "must", "MISS", "MISS"]
    report.save(tmp_path / "run.json")
    assert "| Liger | 10 |" in report.markdown() == Report.load(tmp_path / "run.json").markdown()


def test_a_wrong_loss_is_not_reported_as_a_time():
    with pytest.raises(lw.LanewiseError, match="wrong"):
        add_training(Report({}), {"eager": step(1, 1), "Lanewise": step(1, 1, loss=2.1)})


@pytest.mark.slow
def test_each_way_runs():
    pytest.importorskip("transformers")
    report = Report({})
    add_model(report, "cpu", with_compiled=False, is_tiny=True)
    assert [line[0] for line in report.models[0].lines] == ["eager", "Lanewise"]
