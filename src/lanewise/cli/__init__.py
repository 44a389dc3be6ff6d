"""The `lanewise` command."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

import lanewise as lw
from lanewise.cli.bench import bench
from lanewise.cli.explain import explain
from lanewise.cli.quantize import quantize
from lanewise.targets import disk, registry

app = typer.Typer(
    help="Memory-bound tensor kernels at the speed of a copy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"lanewise {lw.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Those that come before a command."""


@app.command()
def devices() -> None:
    """List the devices that work here, and say what the others lack."""
    table, found = Table("name", "device", box=None), registry.available()
    for device in found:
        table.add_row(device.name, device.description)
    for target in registry.TARGETS:
        try:
            registry.device(target)
        except lw.DeviceError as error:
            table.add_row(target, f"not available: {error}", style="dim")
    Console(markup=False).print(table)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete the compiled kernels.")] = False) -> None:
    """Show where compiled kernels are kept, and how many."""
    if clear:
        disk.clear()
    folder, kernels, size, limit = disk.usage()
    typer.echo(f"{folder}: {kernels} kernels, {decimal(size)} of at most {decimal(limit)}")


app.command()(explain)
app.command()(quantize)
app.command()(bench)


def main() -> None:
    try:
        app(prog_name="lanewise")
    except (lw.LanewiseError, OSError) as error:
        raise SystemExit(f"lanewise: {error}") from None
