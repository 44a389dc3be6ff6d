"""Turns a function that states a call into one that makes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from sys import modules
from typing import Any, ParamSpec

from lanewise.arrays.library import Foreign
from lanewise.core.forks import delays_forks
from lanewise.ops.job import Call
from lanewise.runtime.call import run

Parameters = ParamSpec("Parameters")
_import = delays_forks(import_module)


def operation(describe: Callable[Parameters, Call]) -> Callable[Parameters, Any]:
    """`describe` must not look inside its arrays: they may be lazy or traced. It stays at hand as `._describe`."""

    describe.__annotations__["return"] = "Any"  # for `help`

    @wraps(describe)
    def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        # `is_compiling`, written out since its frame would add 2 % to a call.
        if "torch.compiler" in modules and modules["torch.compiler"].is_dynamo_compiling():
            from lanewise.integrations.torch import compiled

            return compiled.call(function, args, kwargs)
        try:
            return run(describe(*args, **kwargs) if kwargs else describe(*args))  # type: ignore[call-arg]
        except Foreign as foreign:
            integration = foreign.integration
        return call_integration(integration, function, args, kwargs)

    function._describe = describe  # type: ignore[attr-defined]
    return function


def call_integration(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _import(f"lanewise.integrations.{name}").call(function, args, kwargs)
