"""`lanewise explain`: the plan for a problem given by flags."""

from __future__ import annotations

from enum import Enum
from typing import Annotated, Any

import typer
from typer import Option

import lanewise as lw


class Operation(str, Enum):
    reorder = "reorder"
    permute = "permute"
    concat = "concat"
    binary = "binary"
    eltwise = "eltwise"
    sort = "sort"
    argsort = "argsort"
    topk = "topk"
    quantize = "quantize"


# The flags that an operation needs, and those that it may take.
_RESULT = ("to", "to_dtype")
_FLAGS = {
    Operation.reorder: ((), _RESULT),
    Operation.permute: (("axes",), _RESULT),
    Operation.concat: ((), ("axis", *_RESULT)),
    Operation.binary: (("name",), _RESULT),
    Operation.eltwise: (("name",), _RESULT),
    Operation.sort: ((), ("axis",)),
    Operation.argsort: ((), ("axis",)),
    Operation.topk: (("k",), ("axis",)),
    Operation.quantize: (("name",), ("axis",)),
}
_KEYWORDS = {"to": "layout", "to_dtype": "dtype"}


def _integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.replace("x", ",").split(",")) if text else ()
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of whole numbers, such as 256,64,56,56") from None


def _arguments(operation: Operation, arrays: list[lw.Tensor], name: str | None) -> list[Any]:
    if operation is Operation.concat:
        return [arrays]
    count = 2 if operation is Operation.binary else 1
    if len(arrays) != count:
        raise typer.BadParameter(f"{operation.value} takes --shape {('once', 'twice')[count - 1]}")
    return [*arrays, name] if operation is Operation.quantize else [name, *arrays] if name else arrays


def explain(
    shape: Annotated[list[str], Option(help="An input's shape, such as 256,64,56,56. Give it once for each input.")],
    operation: Annotated[Operation, typer.Argument()] = Operation.reorder,
    dtype: Annotated[str, Option(help="The inputs' type.")] = "f32",
    layout: Annotated[str | None, Option("--from", help="The inputs' layout tag; row-major by default.")] = None,
    to: Annotated[str | None, Option(help="The result's layout tag.")] = None,
    to_dtype: Annotated[str | None, Option(help="The result's type.")] = None,
    axes: Annotated[str | None, Option(help="permute's order, such as 0,2,3,1.")] = None,
    axis: Annotated[int | None, Option(help="The axis to join, sort or quantise along.")] = None,
    name: Annotated[str | None, Option(help="The function of binary or eltwise, or quantize's format.")] = None,
    k: Annotated[int | None, Option("-k", "--k", help="How many topk keeps.")] = None,
    device: Annotated[str, Option(envvar="LANEWISE_DEVICE", help="'interpreter' shows an H100's plan.")] = "cpu",
    source: Annotated[bool, Option("--source", help="Print the generated code too.")] = False,
) -> None:
    """Show how a problem would be run: its normalised axes, tile, grid and traffic. Nothing runs."""
    flags = {"to": to, "to_dtype": to_dtype, "axes": axes and _integers(axes), "axis": axis, "name": name, "k": k}
    needed, optional = _FLAGS[operation]
    for flag, value in flags.items():
        if (value is None and flag in needed) or (value is not None and flag not in needed + optional):
            verb = "needs" if value is None else "does not take"
            raise typer.BadParameter(f"{operation.value} {verb} --{flag.replace('_', '-')}")
    arrays = [lw.empty(_integers(each), layout, dtype) for each in shape]
    keywords = {_KEYWORDS.get(flag, flag): value for flag, value in flags.items() if value is not None}
    arguments = _arguments(operation, arrays, name and str(keywords.pop("name")))
    with lw.use(device):
        plan = lw.plan(getattr(lw, operation.value), *arguments, **keywords)
    typer.echo(plan)
    if source:
        typer.echo(plan.source)
