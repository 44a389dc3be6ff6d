"""A torch that lacks the private names which Lanewise uses costs speed, and nothing else."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import lanewise as lw

pytest.importorskip("torch")

PROGRAM = """
import operator, sys, torch, torch._dynamo
from unittest import mock

def missing(path):
    return lambda within: getattr(within, "no such name")

with mock.patch.object(operator, "attrgetter", missing):
    import importlib.util
    spec = importlib.util.spec_from_file_location("lanewise.arrays.torch_private", sys.argv[1])
    private = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(private)
assert private.TensorGuards is None and private.below_autograd is None
private.forward_level = lambda: 0

import lanewise as lw
from torch.fx.experimental.proxy_tensor import make_fx

x, y = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
function = lambda x: lw.eltwise("tanh", x)
for way in [function] * 10 + [torch.compile(function, backend="aot_eager"), torch.vmap(function)]:
    torch.testing.assert_close(torch.autograd.grad(way(x).sum(), x)[0], 1 - x.tanh() ** 2)
    torch.testing.assert_close(way(y), y.tanh())
torch.testing.assert_close(make_fx(function)(y)(-y), -y.tanh())
saved = x * y
lw.eltwise("tanh", y, out=y)
try:
    saved.sum().backward()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_all_works_without_them():
    module = Path(lw.__file__).parent / "arrays" / "torch_private.py"
    ran = subprocess.run([sys.executable, "-c", PROGRAM, module], capture_output=True, text=True, check=False)
    assert ran.returncode == 0 and "modified by an inplace operation" in ran.stdout, ran.stderr


def test_they_stand_in_one_module():
    private = re.compile(r"(?<![\w\"])(torch|forward_ad)(\.\w+)*\._(?!_)\w")
    users = {path.name for path in Path(lw.__file__).parent.rglob("*.py") if private.search(path.read_text())}
    assert users <= {"torch_private.py"} and private.search("torch._C.name")
