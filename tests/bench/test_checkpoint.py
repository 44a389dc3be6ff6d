"""The benchmark of a checkpoint's conversion, on tiny sizes."""

import pytest

pytest.importorskip("compressed_tensors")

from lanewise.bench import checkpoint, timing
from lanewise.bench.runner import Bench

pytestmark = pytest.mark.slow


def test_each_format_is_checked_against_the_package(monkeypatch):
    monkeypatch.setattr(timing, "keep_freed_pages", lambda: None)
    costs = checkpoint.conversion_costs(Bench("cpu", batch_seconds=0), is_tiny=True)
    assert [cost.title.partition(" (")[0] for cost in costs] == list(checkpoint.SCHEMES)


def test_ten_times_the_shards_take_no_more_memory():
    """A shard has 7 MB, and its conversion 2 MB. The first run compiles."""
    _, few, many = (checkpoint.peak_memory(count, "cpu", (512, 128, 2048)) for count in (1, 2, 20))
    assert many < few + 12
