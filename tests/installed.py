"""Run by `make wheel-test` against the wheel and its required dependencies alone, outside the checkout."""

import re
import sys
from pathlib import Path

import numpy as np

import lanewise as lw

assert Path(lw.__file__).is_relative_to(sys.prefix), lw.__file__
x = np.random.default_rng(0).standard_normal((700, 900), np.float32)
for device in ("cpu", "interpreter"):
    with lw.use(device):
        assert np.array_equal(lw.permute(x, (1, 0), dtype="f16"), x.T.astype(np.float16))
        assert np.array_equal(lw.binary("add", x, x[0]), x + x[0])
        assert np.array_equal(lw.sort(x[:8]), np.sort(x[:8]))
example, *_ = re.findall(r"^```python\n(.*?)^```$", Path("README.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
exec(compile(example, "README.md", "exec"), {})
print(f"the installed wheel works on Python {sys.version.split()[0]}:", lw.stats())
