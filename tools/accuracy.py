"""Print the table of docs/accuracy.md for some devices: `PYTHONPATH=tests python tools/accuracy.py cpu cuda`."""

import sys

from support.accuracy import FUNCTIONS, errors, inputs

import lanewise as lw

TYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}


def worst(function, dtype):
    """For a function that decays, also the worst of the results above 1e-3."""
    found, exact = errors(function, inputs(dtype, 1 << 16))
    has_tail = function.decays and dtype in ("float32", "float64")
    return f"{found[abs(exact) > 1e-3].max():.2g} ({found.max():.0f})" if has_tail else f"{found.max():.2g}"


if __name__ == "__main__":
    for device in sys.argv[1:]:
        print(f"\n| {device} | {' | '.join(TYPES)} |\n{'|---' * (1 + len(TYPES))}|")
        with lw.use(device):
            for name, function in FUNCTIONS.items():
                cells = [worst(function, dtype) for dtype in TYPES.values()]
                print(f"| `{name}`{' *' * bool(function.floor)} | {' | '.join(cells)} |")
