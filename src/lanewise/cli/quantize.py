"""`lanewise quantize`: shows the progress of a model's conversion, and each layer's error."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress
from typer import Argument, Option

import lanewise as lw
from lanewise.checkpoints.schemes import FORMATS, Scheme


def quantize(
    model: Annotated[str, Argument(help="A model's folder, or its name on the Hugging Face Hub.")],
    output: Annotated[Path, Argument(help="A new or empty folder.")],
    format: Annotated[str, Option(help=f"One of: {' '.join(FORMATS)}.")],
    group: Annotated[int | None, Option(help="For int4: the weights that share a scale, if not 128.")] = None,
    zero_point: Annotated[bool, Option("--zero-point", help="For int4: a zero point for each group.")] = False,
    skip: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="More layers to leave, such as down_proj or 'layers.0'.")
    ] = None,
    device: Annotated[str | None, Option(envvar="LANEWISE_DEVICE", help="By default cuda, or else cpu.")] = None,
) -> None:
    """Write a Hugging Face model as a compressed-tensors checkpoint, with its linear layers quantised."""
    from lanewise.checkpoints.conversion import Conversion, check_output
    from lanewise.checkpoints.source import open_model

    scheme, device = Scheme(format, group, zero_point), device or _best_device()
    check_output(output)
    with lw.use(device):  # says what to install if the device is missing
        conversion = Conversion(open_model(model), scheme, skip or (), device)
    with _interrupted_by_sigterm(), Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(f"Quantising on {device}", total=conversion.steps)
        layers = conversion.write(output, partial(progress.advance, task))

    width = max(len(layer.name) for layer in layers)
    typer.echo(f"{'layer':{width}}  {'shape':>15}  relative error")
    for name, (rows, columns), error in layers:
        typer.echo(f"{name:{width}}  {f'{rows} x {columns}':>15}  {error:14.2%}")
    source, worst = conversion.source, max(layers, key=lambda layer: layer.error)
    before, after = (
        sum((folder / name).stat().st_size for name in source.shards) for folder in (source.folder, output)
    )
    typer.echo(f"The largest error is {worst.error:.2%}, in {worst.name}.")
    typer.echo(f"Wrote {len(layers)} layers as {format} to {output}: {decimal(before)} became {decimal(after)}.")


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """So that a job that a scheduler or `docker stop` ends removes its unfinished shards, as after Ctrl-C."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _best_device() -> str:
    try:
        with lw.use("cuda"):
            return "cuda"
    except lw.DeviceError:
        return "cpu"
