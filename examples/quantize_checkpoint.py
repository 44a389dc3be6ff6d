"""Quantises the matrices of a safetensors checkpoint, writes them to a new file, and prints each format's error.

A matrix NAME becomes NAME (its elements, as bytes), NAME.scales and, for NVFP4, NAME.tensor_scale; `read_matrix` reads
one back. Other tensors are copied. Needs `pip install '.[examples]'`, and CuPy for `--gpu`.
"""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.progress import track
from rich.table import Table
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

import lanewise as lw

FORMATS = ["fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "int8_row", "int4_g128", "mxfp8", "mxfp4", "nvfp4"]


def stored(name, q):
    """As NumPy arrays of types that every reader of safetensors knows. 4-bit rows have half as many bytes."""

    def plain(array):
        array = array.data.reshape(array.shape[0], -1) if isinstance(array, lw.Tensor) else array
        array = array.view(np.uint8) if array.itemsize == 1 else array
        return array if isinstance(array, np.ndarray) else array.get()

    parts = {name: q.data, f"{name}.scales": q.scales, f"{name}.tensor_scale": q.tensor_scale}
    return {key: plain(array) for key, array in parts.items() if array is not None}


def read_matrix(file, name):
    format = lw.Format(file.metadata()["lanewise_format"], axis=int(file.metadata()["lanewise_axis"]))
    tensor_scale = file.get_tensor(f"{name}.tensor_scale") if format.rule == "two_level" else None
    return lw.dequantize(lw.Quantized(file.get_tensor(name), file.get_tensor(f"{name}.scales"), format, tensor_scale))


@lw.fuse
def squared_distance(a, b):
    return lw.math.square(a - b)


def is_matrix(tensor):
    """4-bit rows must fill whole bytes, so a matrix with an odd number of columns is copied."""
    return tensor.ndim == 2 and tensor.size and "float" in tensor.dtype.name and tensor.shape[1] % 2 == 0


def convert(file, format, axis, xp):
    """The tensors to write, and for each format its bytes and its squared error, with the matrices' size and energy."""
    tensors, totals, count, energy = {}, {each: np.zeros(2) for each in FORMATS}, 0, 0.0
    for name in track(file.keys(), "Quantising", console=Console(stderr=True)):
        tensor = file.get_tensor(name)
        if not is_matrix(tensor):
            tensors[name] = tensor
            continue
        x = xp.asarray(tensor)
        count, energy = count + x.size, energy + float(squared_distance(x, 0.0, dtype="f32").sum())
        for each in FORMATS:
            q = lw.quantize(x, each, axis=axis)
            parts, error = stored(name, q), squared_distance(x, lw.dequantize(q), dtype="f32").sum()
            totals[each] += sum(part.nbytes for part in parts.values()), float(error)
            if each == format:
                tensors |= parts
    return tensors, totals, count, energy


def main(
    checkpoint: Annotated[str, typer.Argument(help="A file, or a model on Hugging Face.")] = "openai-community/gpt2",
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("quantized.safetensors"),
    format: Annotated[str, typer.Option(help=f"The format to write: {' '.join(FORMATS)}.")] = "fp8_1x128",
    axis: Annotated[int, typer.Option(min=-2, max=1, help="The axis that groups lie along.")] = -1,
    gpu: Annotated[bool, typer.Option("--gpu", help="Quantise on the GPU, in CuPy.")] = False,
):
    """Quantise a checkpoint's matrices, and report the error of every format."""
    if format not in FORMATS:
        raise SystemExit(f"unknown format {format!r}; give one of: {' '.join(FORMATS)}")
    if output.exists() or not output.parent.is_dir():
        raise SystemExit(f"--output must name a new file in a folder that exists, which {output} does not")
    try:
        is_local = Path(checkpoint).exists() or checkpoint.endswith(".safetensors")
        with safe_open(checkpoint if is_local else hf_hub_download(checkpoint, "model.safetensors"), "numpy") as file:
            tensors, totals, count, energy = convert(file, format, axis, import_module("cupy" if gpu else "numpy"))
        if not energy > 0:
            raise SystemExit(f"{checkpoint} has no float matrices, or they hold only zeros, or NaN")
        save_file(tensors, output, {"lanewise_format": format, "lanewise_axis": str(axis)})
    except (OSError, ValueError, SafetensorError) as error:
        raise SystemExit(f"cannot convert {checkpoint}: {error}") from None

    table = Table("format", "bits a weight", "relative error", box=None)
    for each, (size, error) in totals.items():
        table.add_row(each, f"{8 * size / count:.2f}", f"{np.sqrt(error / energy):.2%}")
    Console().print(table)
    print(f"{count / 1e6:.1f} million weights in {format}: wrote {output}, {output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    typer.run(main)
