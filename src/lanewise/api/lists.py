"""`f.foreach`: a fused function over lists of arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lanewise.api.dispatch import call_integration
from lanewise.arrays.library import Foreign
from lanewise.arrays.reading import Entries, is_compiling
from lanewise.core.checks import check_count
from lanewise.core.errors import ArgumentError, ArrayError
from lanewise.formula.tracing import Formula
from lanewise.ops import lists
from lanewise.ops.job import Call
from lanewise.runtime.call import run

if TYPE_CHECKING:
    from lanewise.api.fusion import Fused

_KEYWORDS = ("dtype", "saturate", "out")
_BY_POSITION = ("dask", "fusion")  # integrations that have no launches to share


class Foreach:
    """Apply a fused function at each position of some lists, in a few launches.

        step.foreach(weights, gradients, 0.5, out=weights)

    A list or tuple gives each position an array or a number of its own, and any other argument is shared. There is a
    list for each result. `out` is such a list, or for several results a tuple of lists and Nones. For a result that is
    reduced over all axes, it may also be one array with an element for each position.
    """

    __name__ = "foreach"

    def __init__(self, fused: Fused) -> None:
        self._fused = self.__wrapped__ = fused

    def __repr__(self) -> str:
        return f"<foreach of the fused function {self._fused.__qualname__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            from lanewise.integrations.torch import compiled

            return compiled.call_foreach(self, args, kwargs)
        call = self._describe(*args, **kwargs)
        _, (_, count, *_), (_, out) = call
        if not count:
            return _of_no_position(*self._unbind(args, kwargs))
        try:
            results = run(call)
            return kwargs["out"] if results is out else results
        except Foreign as foreign:
            integration = foreign.integration
        formula, operands, keywords = self._unbind(args, kwargs)
        frozen = self._fused._frozen(formula).foreach
        if integration in _BY_POSITION:
            return frozen._by_position(operands, keywords)
        return call_integration(integration, frozen, operands, keywords)

    def _describe(self, /, *args: Any, **kwargs: Any) -> Call:
        formula, operands, keywords = self._unbind(args, kwargs)
        if others := [name for name in keywords if name not in _KEYWORDS]:
            raise ArgumentError(f"foreach takes no {others[0]}=; call the function for each position")
        dtype, out = keywords.get("dtype"), keywords.get("out")
        operands = tuple(map(_marked, operands))
        lengths = {len(each) for each in operands if type(each) is Entries}
        if len(lengths) > 1:
            listed = [f"argument {at} has {len(each)}" for at, each in enumerate(operands) if type(each) is Entries]
            raise ArgumentError(f"the lists must have one length, but {', '.join(listed)} entries")
        count = lengths.pop() if lengths else 0
        check_count(count, "each list")
        if formula.returns_tuple and isinstance(out, (list, tuple)):
            out = tuple(map(_marked, out))
        dtype = tuple(dtype) if type(dtype) is list else dtype
        return lists.foreach(formula, count, dtype, keywords.get("saturate", True), operands, out)

    def _unbind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Formula, tuple[Any, ...], dict[str, Any]]:
        return self._fused._unbind(args, kwargs)

    def _watch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], bool] | None:
        return self._fused._watch(args, kwargs)

    def _by_position(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The same results from a call for each position."""
        if kwargs.get("out") is not None:
            raise ArgumentError("foreach takes no out= for arrays that are lazy or traced")
        formula, operands, keywords = self._unbind(args, kwargs)
        count = next(len(each) for each in operands if isinstance(each, (list, tuple)))
        columns = [each if isinstance(each, (list, tuple)) else [each] * count for each in operands]
        function = self._fused._frozen(formula)
        results = [function(*row, **keywords) for row in zip(*columns)]
        return tuple(map(list, zip(*results))) if formula.returns_tuple else results


def _marked(operand: Any) -> Any:
    return Entries(operand) if isinstance(operand, (list, tuple)) else operand


def _of_no_position(formula: Formula, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    out = keywords.get("out")
    if not any(isinstance(each, (list, tuple)) for each in operands):
        raise ArrayError(
            "foreach needs a list or tuple among its arguments; call the function itself for single arrays"
        )
    for given in out if formula.returns_tuple and isinstance(out, (list, tuple)) else [out]:
        if given is not None and not (hasattr(given, "__len__") and len(given) == 0):
            raise ArgumentError("the lists are empty, so out must be too")
    return tuple([[] for _ in formula.results]) if formula.returns_tuple else []
