"""Repacks every convolution of a safetensors checkpoint to int8 OIhw4i16o4i, with a scale per output channel.

That is the layout of oneDNN's int8 convolutions. `--gpu` needs CuPy.
"""

from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Annotated

import ml_dtypes  # noqa: F401  # gives NumPy the bfloat16 that safetensors asks it for
import numpy as np
import typer
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table
from safetensors import SafetensorError, safe_open

import lanewise as lw


def is_convolution(name, header):
    """Attention masks and position embeddings have four axes too, but they are no layer's weight."""
    is_float = header.get_dtype() in ("F64", "F32", "F16", "BF16")
    return name.rpartition(".")[2] == "weight" and len(header.get_shape()) == 4 and is_float


def convolutions(checkpoint):
    try:
        is_local = Path(checkpoint).exists() or checkpoint.endswith(".safetensors")
        with safe_open(checkpoint if is_local else hf_hub_download(checkpoint, "model.safetensors"), "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names if is_convolution(name, file.get_slice(name))}
    except (OSError, ValueError, SafetensorError) as error:
        raise SystemExit(f"cannot read {checkpoint}: {error}") from None


def channel_scales(weights):
    """Each output channel's largest magnitude becomes 127. A channel of zeros gets a scale of 1."""
    largest = np.abs(weights.astype(np.float32)).max(axis=(1, 2, 3), keepdims=True, initial=0)
    return np.where(largest < 1e-30, 1, largest / 127).astype(np.float32)


def main(
    checkpoint: Annotated[str, typer.Argument(help="A file, or a model on Hugging Face.")] = "timm/resnet18.a1_in1k",
    gpu: Annotated[bool, typer.Option("--gpu", help="Keep the weights on the GPU, in CuPy.")] = False,
):
    """Repack a checkpoint's convolutions, and report the round trip's error, the time and the compiles."""
    xp = import_module("cupy" if gpu else "numpy")
    weights = convolutions(checkpoint)
    if not weights:
        raise SystemExit(f"{checkpoint} has no convolutions: floats with four axes, whose name ends in weight")
    scales = {name: channel_scales(array) for name, array in weights.items()}
    placed = {name: (xp.asarray(weights[name]), xp.asarray(scales[name])) for name in weights}

    def repack():
        start = perf_counter()
        packed = {name: lw.reorder(w, "OIhw4i16o4i", dtype="int8", scale=scale) for name, (w, scale) in placed.items()}
        if gpu:
            xp.cuda.get_current_stream().synchronize()
        return packed, (perf_counter() - start) * 1e3

    packed, first_time = repack()
    stats, time = lw.stats(), min(repack()[1] for _ in range(5))

    table, worst = Table("convolution", "shape", "relative error", "worst, in steps", box=None), 0.0
    for name, original in weights.items():
        restored = lw.reorder(packed[name], dtype="float32", src_scale=placed[name][1])
        error = (restored.get() if gpu else restored) - original.astype(np.float32)
        relative = np.linalg.norm(error) / (np.linalg.norm(original.astype(np.float32)) or 1)
        steps = np.abs(error / scales[name]).max(initial=0)
        worst = np.maximum(worst, steps)
        table.add_row(name, "x".join(map(str, original.shape)), f"{relative:.2%}", f"{steps:.3f}")
    Console(markup=False).print(table)

    shapes = len({array.shape for array in weights.values()})
    before, after = sum(w.nbytes for w in weights.values()), sum(t.data.nbytes for t in packed.values())
    print(f"{len(weights)} convolutions of {shapes} shapes: {before / 1e6:.1f} MB became {after / 1e6:.1f} MB")
    print(f"first pass {first_time:.0f} ms, with {stats.compiles} compiles and {stats.disk_hits} kernels from disk")
    print(f"later passes {time:.2f} ms")
    if not worst <= 0.501:
        raise SystemExit(f"a weight moved by {worst} steps, and rounding allows half of one: are all of them finite?")


if __name__ == "__main__":
    typer.run(main)
