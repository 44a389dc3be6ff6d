"""The operations as `torch.ops.lanewise.NAME`, and `NAME.out` for calls that write to `out=`.

All have one schema: the call as JSON (see `encoding`), its tensors, and its symbolic sizes.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache, partial
from inspect import signature
from typing import Any

import torch

from lanewise.arrays import torch_private
from lanewise.core.errors import ArgumentError
from lanewise.core.stored import VERSION, check_version
from lanewise.formula.text import to_text
from lanewise.integrations.torch import gradients, lists, version0
from lanewise.integrations.torch.encoding import (
    decode,
    encode,
    fused_from,
    lanewise,
    plain,
    plain_arguments,
    rich,
    tensors_in,
)
from lanewise.integrations.torch.outline import outline, unset_results
from lanewise.ops.sorting import ValuesAndIndices
from lanewise.problem.ordering import DATA_DEPENDENT
from lanewise.runtime.call import run

FUSED, FOREACH = "fused", "foreach"
PUT, IN_NN = "put", ("route", "sample")
NAMES = [FUSED, FOREACH, *IN_NN, *(name for name in lanewise.__all__ if hasattr(getattr(lanewise, name), "_describe"))]
_library: Any = torch.library.Library("lanewise", "FRAGMENT")  # type: ignore[no-untyped-call]

Tensors = Sequence[torch.Tensor]


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call through its operator."""
    name, formula = function.__name__, None
    if hasattr(function, "_unbind"):
        formula, args, kwargs = function._unbind(args, kwargs)
        name, formula = FOREACH if hasattr(function, "_by_position") else FUSED, to_text(formula)
    if name not in NAMES:
        raise ArgumentError(DATA_DEPENDENT)
    tensors: list[torch.Tensor] = []
    outs: list[torch.Tensor] = []
    sizes: list[Any] = []
    if name == PUT:
        args, kwargs = (), dict(signature(function).bind(*args, **kwargs).arguments)
    out, others = kwargs.get(_written(name)), {key: value for key, value in kwargs.items() if key != _written(name)}
    arguments = encode(plain_arguments(function, args, others), tensors, sizes)
    text = json.dumps({"version": VERSION, "call": [formula, arguments, encode(plain(out), outs, sizes, tensors)]})
    operator = getattr(torch.ops.lanewise, name)
    # torch wraps what a fake kernel raises. From here, errors reach the caller as they do in an eager call.
    request = outline(*_restore(name, text, tensors, sizes, outs))
    if gradients.is_wanted([*tensors, *outs]):
        gradients.check(request.prepared)
    if outs:
        if any(result.geometry for result in request.prepared.job.results):
            raise ArgumentError("while torch traces a call, out= must give every result or none")
        operator.out(text, tensors, sizes, outs)
        request.prepared.relabel(out)
        return out
    form_sizes: list[Any] = []
    form = encode(plain(_unset_results(name, text, tensors, sizes)), [], form_sizes)
    results = rich(decode(form, operator.default(text, tensors, sizes), form_sizes))
    return as_lists(results) if name == FOREACH else results


def _written(name: str) -> str:
    """The parameter that an operation writes to."""
    return "target" if name == PUT else "out"


def as_lists(results: Any) -> Any:
    """The results of `foreach`, whose lists have become tuples in a graph."""
    return tuple([list(each) for each in results]) if isinstance(results[0], tuple) else list(results)


def function_named(name: str, formula: Any) -> Any:
    if name == FOREACH:
        return fused_from(formula).foreach
    return fused_from(formula) if name == FUSED else getattr(lanewise.nn if name in IN_NN else lanewise, name)


@lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[int, Any, Any, Any]:
    """The format version, the formula's text if there is one, the arguments and `out`."""
    stored = json.loads(text)
    if isinstance(stored, list):
        stored = {"version": 0, "call": stored}
    else:
        check_version(stored.get("version"), "the exported program")
    formula, arguments, out = stored["call"]
    return stored["version"], formula, arguments, out


def _restore(
    name: str, text: str, tensors: Tensors, sizes: Sequence[Any], outs: Tensors = ()
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    version, formula, arguments, out = _parse(text)
    args, kwargs = rich(decode(arguments, tensors, sizes))
    if outs:
        kwargs[_written(name)] = rich(decode(out, outs, sizes, tensors))
    if version == 0 and name == FUSED:
        formula, kwargs = version0.fused_call(formula, args, kwargs)
    elif version == 0:
        kwargs = version0.keywords(name, args, kwargs)
    return function_named(name, formula), args, kwargs


def _run(name: str, text: str, tensors: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
    function, args, kwargs = _restore(name, text, tensors, sizes)
    with torch.no_grad():
        return tensors_in(run(function._describe(*args, **kwargs)))


def _run_into(name: str, text: str, tensors: Tensors, sizes: Sequence[int], outs: Tensors) -> None:
    function, args, kwargs = _restore(name, text, tensors, sizes, outs)
    with torch.no_grad():
        run(function._describe(*args, **kwargs))


def _counts_runs(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the extent of the last result depends on the data."""
    return name == "sort_and_group" and kwargs.get("num_groups") is None


def _unset_results(name: str, text: str, tensors: Tensors, sizes: Sequence[Any]) -> Any:
    function, args, kwargs = _restore(name, text, tensors, sizes)
    return unset_results(function, args, {**kwargs, "num_groups": 0} if _counts_runs(name, kwargs) else kwargs)


def _fake(name: str, text: str, tensors: Tensors, sizes: Sequence[Any]) -> list[torch.Tensor]:
    results = tensors_in(_unset_results(name, text, tensors, sizes))
    if _counts_runs(name, _restore(name, text, tensors, sizes)[2]):
        results[-1] = results[-1].new_empty(torch.library.get_ctx().new_dynamic_size(min=1))
    return results


def _with_gradient(name: str, text: str, tensors: Tensors, sizes: Sequence[Any]) -> list[torch.Tensor]:
    def compute() -> tuple[torch.Tensor, ...]:
        if not torch_private.below_autograd:
            return tuple(getattr(torch.ops.lanewise, f"{name}_without_gradient")(text, tensors, sizes))
        with torch_private.below_autograd():
            return tuple(getattr(torch.ops.lanewise, name).default(text, tensors, sizes))

    if not gradients.is_wanted(tensors):
        return list(compute())
    if name == FOREACH:
        function, args, kwargs = _restore(name, text, tensors, sizes)
        return tensors_in(lists.attach(outline(function, args, kwargs), compute, function, args, kwargs))
    return tensors_in(gradients.attach(outline(*_restore(name, text, tensors, sizes)), compute))


def _define(name: str) -> None:
    # A result's layout follows its operands', so a compiler must not give them other strides than it traced.
    tags: tuple[torch.Tag, ...] = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    if name == "sort_and_group":
        tags += (torch.Tag.dynamic_output_shape,)
    for own in [name] if torch_private.below_autograd else [name, f"{name}_without_gradient"]:
        _library.define(f"{own}(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=tags)
        _library.impl(own, partial(_run, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"lanewise::{own}", partial(_fake, name), lib=_library)
    _library.impl(name, partial(_with_gradient, name), "Autograd")
    _library.define(f"{name}.out(str call, Tensor[] tensors, SymInt[] sizes, Tensor(a!)[] outs) -> ()", tags=tags)
    _library.impl(f"{name}.out", partial(_run_into, name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"lanewise::{name}.out", lambda *_: None, lib=_library)


torch_private.name_for_export(ValuesAndIndices, "lanewise.ValuesAndIndices")
try:
    for _name in NAMES:
        _define(_name)
except BaseException:  # as from Ctrl-C. The next import starts afresh, and torch refuses a second definition
    torch_private.forget_operators(_library)
    raise
