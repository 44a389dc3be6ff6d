"""Makes the runs that docs/performance.md shows: `python tools/measure.py FOLDER SEED RUN ...`.

`gpu` and `cpu` stand for all the runs of that machine. Each leaves its JSON and its log in the folder, and
`tools/figures.py FOLDER` then puts them into the docs. Take a seed that nothing was tuned on.
"""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic

from lanewise.bench import drawn, workloads
from lanewise.bench.runner import Bench

BENCH = "-m lanewise bench --device"
ON_EACH_MACHINE = {
    "named": "--compiled",
    "sweep": "--sweep --random {seed}",
    "random": "--quick --random {seed}",
    "small": "--quick --small",
    "lengths": "--quick --only L",
    "calls": "--calls",
}
RUNS = {
    **{f"gpu-{name}": f"{BENCH} cuda {flags}" for name, flags in ON_EACH_MACHINE.items()},
    "gpu-skewed": f"{BENCH} cuda --quick --only D",
    "gpu-losses": f"{BENCH} cuda --quick --only X",
    "gpu-host": f"{BENCH} cpu --quick --only H1,H2,H3,H4,H5,H6,H7,H8,H9,H10,H11,H12,H13,H14,H15",
    **{f"cpu-{name}": f"{BENCH} cpu {flags}" for name, flags in ON_EACH_MACHINE.items()},
    "cpu-dask": f"{BENCH} cpu --dask",
    "cpu-opencl": "-m lanewise.bench.opencl_sort",
}
GPU_JOBS = {
    "gpu-named": lambda seed: workloads.listed("gpu"),
    "gpu-sweep": lambda seed: drawn.sweep("gpu", seed),
    "gpu-random": lambda seed: workloads.listed("gpu", seed=seed),
    "gpu-small": lambda seed: drawn.small(),
    "gpu-lengths": lambda seed: workloads.listed("gpu", ["L"]),
    "gpu-skewed": lambda seed: workloads.listed("gpu", ["D"]),
    "gpu-losses": lambda seed: workloads.listed("gpu", ["X"]),
}


def compile_share(seed, names, shares, share):
    Bench("cuda").compile([job for name in names for job in GPU_JOBS[name](seed)][share::shares])


def main(folder, seed, *wanted):
    if unknown := set(wanted) - {"gpu", "cpu", *RUNS}:
        sys.exit(f"there is no run {min(unknown)!r}; there are gpu, cpu, {', '.join(RUNS)}")
    names = [name for name in RUNS if name in wanted or name.partition("-")[0] in wanted]
    Path(folder).mkdir(parents=True, exist_ok=True)
    if on_gpu := [name for name in names if name in GPU_JOBS]:  # one core would compile for minutes while the GPU waits
        shares = min(os.cpu_count(), 12)
        with ProcessPoolExecutor(shares) as pool:
            list(pool.map(partial(compile_share, int(seed), on_gpu, shares), range(shares)))
    failed = []
    for name in names:
        start, path = monotonic(), Path(folder, name)
        command = [sys.executable, *RUNS[name].format(seed=seed).split(), "--json", f"{path}.json"]
        with open(f"{path}.log", "w") as log:
            failed += [name] * bool(subprocess.run(command, stdout=log, stderr=log).returncode)
        print(f"{name}: {monotonic() - start:.0f} s", flush=True)
    sys.exit(f"see the logs of {', '.join(failed)}, which failed" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
