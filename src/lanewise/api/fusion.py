"""Functions that users write, each run as one kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from lanewise.api.dispatch import operation
from lanewise.api.quantization import formats_for
from lanewise.arrays.library import Foreign
from lanewise.arrays.reading import READERS
from lanewise.core.errors import ArgumentError, ArrayError
from lanewise.formula.tracing import Formula, Traced, trace
from lanewise.ops import arithmetic, quantizing
from lanewise.runtime.call import Call
from lanewise.targets.isolation import isolated

_KEYWORDS = ("layout", "dtype", "saturate", "out", "quantize")


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make one kernel of a function of Python's operators and `lw.math`. It is traced once, at its first call.

        @lw.fuse
        def swiglu(gate, up):
            return lw.math.silu(gate) * up

    The result takes arrays, which broadcast, and numbers, which may change from call to call with no compile. It also
    takes the keywords `layout`, `dtype`, `saturate`, `out` and `quantize`. If the function returns several values,
    each keyword but `saturate` may be a tuple with an entry for each.
    """
    if not callable(function):
        raise ArrayError(f"fuse takes a function, not {type(function).__name__}")
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise ArrayError(f"{function!r:.60} has no signature; fuse a function of operators and lw.math") from None
    if taken := [name for name in _KEYWORDS if name in signature.parameters]:
        raise ArgumentError(f"a fused function cannot call a parameter {taken[0]!r}: its results take that keyword")
    formulas: dict[tuple[int, tuple[str, ...]], Formula] = {}

    @isolated
    def formula_for(count: int, names: tuple[str, ...]) -> Formula:
        """The formula for `count` arguments by position and then these by name. Defaults become constants."""
        try:
            signature.bind(*range(count), **dict.fromkeys(names))
        except TypeError as error:
            raise ArrayError(f"the fused function takes {signature}: {error}") from None
        formula = trace(lambda *given: function(*given[:count], **dict(zip(names, given[count:]))), count + len(names))
        return formulas.setdefault((count, names), formula)

    def unbind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Formula, tuple[Any, ...], dict[str, Any]]:
        """A call's formula, all of its arguments in order, and the keywords that concern the results."""
        names = tuple(sorted([name for name in kwargs if name not in _KEYWORDS], key=_order(signature)))
        formula = formulas.get((len(args), names)) or formula_for(len(args), names)
        keywords = {name: value for name, value in kwargs.items() if name in _KEYWORDS}
        return formula, (*args, *[kwargs[name] for name in names]), keywords

    def describe(
        *args: Any,
        layout: Any = None,
        dtype: Any = None,
        saturate: bool = True,
        out: Any = None,
        quantize: Any = None,
        **named: Any,
    ) -> Call:
        formula = None if named else formulas.get((len(args), ()))
        if formula is None:
            formula, args, _ = unbind(args, named)
        if quantize is not None or formula.has_statistics:
            options = formula, _hashable(layout), _hashable(dtype), saturate, formats_for(quantize, out)
            return quantizing.fused, options, (args, out)
        return arithmetic.fused, (formula, _hashable(layout), _hashable(dtype), saturate), (args, out)

    # With the function's own names, pickle finds the fused function where it was defined.
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(describe, attribute, getattr(function, attribute, "fused"))
    fused = operation(describe)
    fused._unbind = unbind  # type: ignore[attr-defined]
    return fused


def _read_traced(value: Traced, addresses: list[Any], numbers: list[Any]) -> NoReturn:
    raise Foreign("fusion", "a traced value")


READERS[Traced] = _read_traced


def _order(signature: inspect.Signature) -> Callable[[str], tuple[int, str]]:
    """Sorts keywords as the function lists its parameters, so that its first array comes first in any call."""
    names = list(signature.parameters)
    return lambda name: (names.index(name) if name in names else len(names), name)


def _hashable(option: object) -> object:
    return tuple(option) if type(option) is list else option
