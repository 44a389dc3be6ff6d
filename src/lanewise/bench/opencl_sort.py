"""Times a sort of u64 keys on OpenCL beside NumPy's: `python -m lanewise.bench.opencl_sort`.

It takes the first device, or the one that PYOPENCL_CTX names.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl
import typer
from pyopencl.array import to_device

import lanewise as lw
from lanewise.bench import timing
from lanewise.bench.report import Cost, Report, rounded

# The share of NumPy's speed that HotSort's own kernels reach on Intel's CPU runtime, by the keys' power of two.
_HOTSORT_SHARES = {11: 0.35, 16: 0.21, 20: 0.27}
_BATCH_SECONDS = 0.05


def _cost(queue: Any, power: int, share: float) -> Cost:
    keys = np.random.default_rng(0).integers(0, 1 << 64, 1 << power, np.uint64)
    on_device = to_device(queue, keys)
    out = lw.sort(on_device)
    if not np.array_equal(out.get(), np.sort(keys)):
        raise SystemExit(f"lanewise: the sort of 2^{power} keys gave a wrong result")
    ours = timing.wall_time(partial(lw.sort, on_device, out=out), _BATCH_SECONDS, lambda _: queue.finish())
    theirs = timing.wall_time(partial(np.sort, keys), _BATCH_SECONDS)
    title = f"2^{power} keys: {rounded(ours)} us, and NumPy's {rounded(theirs)}"
    return Cost(title, "x", ours / theirs, 1 / share, 1, "A sort's time over NumPy's")


def main(json: Path | None = None) -> None:
    context = pyopencl.create_some_context(interactive=False)
    queue, device = pyopencl.CommandQueue(context), context.devices[0]
    costs = [_cost(queue, power, share) for power, share in _HOTSORT_SHARES.items()]
    report = Report({"device": "opencl", "hardware": f"{device.platform.name}, {device.name}"}, costs=costs)
    typer.echo(report.markdown())
    if json:
        report.save(json)


if __name__ == "__main__":
    typer.run(main)
