"""Writes the samples of a format version. Run it once for each new version: files that exist never change.

python tests/stored/samples.py tests/stored/version1
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import lanewise as lw

X = np.linspace(-3, 3, 3 * 32, dtype=np.float32).reshape(3, 32)
TMA = lw.Format("fp8_1x128", group=16, scale_layout="tma")


def arrays(x):
    return {
        "tma": lw.quantize(x, TMA),
        "nvfp4": lw.quantize(x, "nvfp4"),
        "compensated": lw.reorder(x, "AB4a4b", dtype="s8", compensation={"zp": (0,)}),
    }


def options():
    return [TMA, lw.Layout("nChw16c"), lw.empty((2,), None, "u4").dtype, lw.post.eltwise("relu", 0.5)]


@lw.fuse
def mixed(x, count, factor):
    return x * count * factor, x / lw.math.row_sum(x > 0), x == 0.1, count << 28, count << (count & 31)


class Model(torch.nn.Module):
    """Its types and values depend on the rules of the version that exports it."""

    def forward(self, x, count):
        small = count.to(torch.int32)
        return (
            *mixed(x, small, 0.5),
            lw.binary("mul", x, count, post=[lw.post.eltwise("relu")]),
            lw.binary("div", count, 2),
            lw.binary("eq", x, 0.1),
            lw.where(x > 0, x, count),
            lw.eltwise("log", count),
            lw.reorder(small, src_scale=0.25),
            lw.concat([x[0], small]),
            lw.dequantize(lw.quantize(x, "fp8_row")),
        )


INPUTS = torch.tensor([[0.1, -2, 3, 4], [5, 6, -7, 0.5]], dtype=torch.bfloat16), torch.tensor([1, 2, 8, 30])

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    (folder / "numpy.pkl").write_bytes(pickle.dumps((arrays(X), options())))
    torch.save(arrays(torch.from_numpy(X)), folder / "torch.pt")
    lw.save(folder / "arrays.safetensors", arrays(X))
    program = torch.export.export(Model(), INPUTS)
    for node in program.graph.nodes:  # they hold paths of the machine that wrote them
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")
    torch.save(Model()(*INPUTS), folder / "results.pt")
