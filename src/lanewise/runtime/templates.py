"""Calls that differ only in their sizes, as a server's do from batch to batch, are prepared from a template.

Calls whose signatures agree in all but extents and strides are a *family*. Once a family has brought several new
shapes, one of them is prepared and planned with symbols for the sizes that change (`core/symbols.py`). The template is
that trace, followed by lines that build the same objects again round the new numbers:

    def template(size0, size1, size2, size3):
        if not size1 == 4096: return None
        value1 = size0 * (4096)
        if value1 < (33792): return None
        ...
        value90 = new_tuple(Launch, (spec, value57, value88, ...))

It gives exactly what the checks and the planner would, or None where they would take another path. That path gets a
template of its own in time. Code that cannot be traced only goes without.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import ne
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeAlias

from lanewise.arrays.library import Description, Signature
from lanewise.arrays.reading import NUMBER, SEQUENCE, STATIC, TENSOR
from lanewise.core.errors import LanewiseError
from lanewise.core.symbols import Symbol, Trace, Untraceable
from lanewise.core.view import APART
from lanewise.ops.job import Operation
from lanewise.runtime.choice import host_device_name
from lanewise.runtime.operands import with_arrays
from lanewise.runtime.prepared import Prepared
from lanewise.targets.isolation import isolated

SHAPES_PER_TRACE = 8  # making a template takes about as long as planning so many shapes
MOST_TRACES = 64  # of a family
MOST_SIZES = 256  # a template's text grows with the call's arrays

Template: TypeAlias = Callable[..., Prepared | None]


class _Family:
    def __init__(self) -> None:
        self.templates: tuple[Template, ...] = ()  # the newest first
        self.missed: list[list[int]] = []  # the sizes that no template took, since the last trace
        self.traces = 0


@lru_cache(maxsize=1024)
def family_of(key: Hashable) -> _Family:
    return _Family()


@isolated
def prepare_afresh(operation: Operation, options: tuple[Hashable, ...], signature: Signature) -> Prepared:
    """What `Prepared` gives, and sooner if the call's family has a template for its sizes."""
    found: list[tuple[Description, Any]] = []
    try:
        outline = _outline(signature, found)
    except LanewiseError:  # which will come again, with the name of its operand
        return Prepared(operation, options, signature)
    sizes: list[int] = []
    for description, geometry in found:
        sizes += description.shape + description.strides + ((*geometry.shape, geometry.size) if geometry else ())
    family = family_of((operation, options, outline, host_device_name()))
    for template in family.templates:
        if prepared := template(*sizes):
            prepared.signature = signature
            return prepared
    prepared = Prepared(operation, options, signature)
    if family.traces < MOST_TRACES and len(sizes) <= MOST_SIZES and not prepared.integration:
        family.missed = missed = [*family.missed, sizes]
        if len(missed) >= SHAPES_PER_TRACE:
            family.missed, family.traces = [], family.traces + 1
            # Layers of several widths may share a family. The nearest shape tells which sizes change with the batch.
            is_symbolic = min([list(map(ne, sizes, other)) for other in missed[:-1]], key=sum)
            with suppress(Exception):  # the call itself was prepared above, and its own errors are its own to raise
                family.templates = _template(operation, options, signature, found, is_symbolic), *family.templates
    return prepared


def _outline(signature: Signature, found: list[tuple[Description, Any]]) -> Hashable:
    """A signature without its extents and strides. `found` gets each array's description and geometry."""
    if signature is None or signature[0] is NUMBER or signature[0] is STATIC:
        return signature  # type: ignore[no-any-return]
    if signature[0] is SEQUENCE:
        return tuple([part and _outline(part, found) for part in signature[1:]])
    signature, geometry = signature[1:] if signature[0] is TENSOR else (signature, None)
    description = signature[0].describe(signature)
    found.append((description, geometry))
    library, place, dtype, shape, _, *others = description
    return library, place, dtype, len(shape), geometry and geometry._replace(shape=len(geometry.shape), size=0), *others


def _template(
    operation: Operation,
    options: tuple[Hashable, ...],
    signature: Signature,
    found: Sequence[tuple[Description, Any]],
    is_symbolic: Sequence[bool],
) -> Template:
    trace, names = Trace(), [f"size{place}" for place in range(len(is_symbolic))]
    places = iter(zip(names, is_symbolic))

    def traced(size: int) -> Any:
        name, varies = next(places)
        if not varies:
            trace.guard(f"{name} == {size}", True)
        return Symbol(trace, name, size) if varies else size

    arrays = [
        (
            each._replace(shape=tuple(map(traced, each.shape)), strides=tuple(map(traced, each.strides))),
            geometry and geometry._replace(shape=tuple(map(traced, geometry.shape)), size=traced(geometry.size)),
        )
        for each, geometry in found
    ]
    prepared = Prepared(operation, options, with_arrays(signature, iter(arrays)))
    prepared.schedule(prepared.device_name, APART)
    prepared.signature = None
    result = _Builder(trace, prepared).text(prepared, is_own=True)
    body = "\n ".join([*trace.lines, f"return {result}"])
    exec(compile(f"def template({', '.join(names)}):\n {body}", "<lanewise template>", "exec"), trace.constants)
    template: Template = trace.constants["template"]  # type: ignore[assignment]
    return template


class _Builder:
    """Adds the lines that build a value again. Its parts that hold no symbol are shared, and not built."""

    def __init__(self, trace: Trace, whole: object) -> None:
        self._trace, self._varying = trace, _holders_of_symbols(whole)
        self._names: dict[int, str] = {}  # by identity

    def text(self, value: Any, is_own: bool = False) -> str:
        """`is_own` says to build it in any case, as the lists and dicts of an object must be, since they may change."""
        if type(value) is Symbol or not (is_own or id(value) in self._varying):
            return self._trace.text(value)
        if id(value) not in self._names:
            self._names[id(value)] = ""
            self._names[id(value)] = self._trace.assign(self._expression(value))
        if not self._names[id(value)]:
            raise Untraceable(f"a {type(value).__name__} holds itself")
        return self._names[id(value)]

    def _expression(self, value: Any) -> str:
        kind: Any = type(value)
        name = self._trace.text
        if kind is dict:
            return "{" + "".join([f"{self.text(key)}: {self.text(entry)}, " for key, entry in value.items()]) + "}"
        if kind is list:
            return f"[{self._listed(value)}]"
        if kind is tuple:
            return f"({self._listed(value)})"
        if isinstance(value, tuple):
            return f"{name(tuple.__new__)}({name(kind)}, ({self._listed(value)}))"
        if kind is FunctionType and id(value.__defaults__) not in self._varying and not value.__kwdefaults__:
            cells = "".join([f"{name(CellType)}({self.text(cell.cell_contents)}), " for cell in value.__closure__])
            parts = ", ".join(map(name, (value.__code__, value.__globals__, None, value.__defaults__)))
            return f"{name(FunctionType)}({parts}, ({cells}))"
        if kind.__new__ is object.__new__ and not hasattr(kind, "__slots__"):
            fields = [f"{key!r}: {self.text(each, type(each) in (list, dict))}, " for key, each in vars(value).items()]
            return f"{name(_instance)}({name(kind)}, {{{''.join(fields)}}})"
        raise Untraceable(f"a {kind.__name__} holds a size")

    def _listed(self, values: Sequence[Any]) -> str:
        return "".join([f"{self.text(value)}, " for value in values])


def _holders_of_symbols(whole: object) -> set[int]:
    """The identities of the parts from which a symbol can be reached."""
    holders: dict[int, list[int]] = {id(whole): []}  # of each part
    unseen, marked = [whole], []
    for value in unseen:
        if type(value) is Symbol:
            marked.append(id(value))
            continue
        for part in _parts(value):
            if id(part) not in holders:
                unseen.append(part)
            holders.setdefault(id(part), []).append(id(value))
    for identity in marked:
        marked += holders.pop(identity, ())
    return set(marked)


def _parts(value: object) -> Sequence[object]:
    if isinstance(value, (type, ModuleType)):
        return ()
    if isinstance(value, FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    return gc.get_referents(value)


def _instance(kind: type[Any], fields: dict[str, Any]) -> object:
    instance = object.__new__(kind)
    object.__setattr__(instance, "__dict__", fields)
    return instance
