"""Plans, devices, threads and new tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from lanewise.api.compacting import compress, unique
from lanewise.arrays.converting import readable
from lanewise.arrays.reading import describe_array
from lanewise.arrays.tensor import Tensor, compensation_option, geometry
from lanewise.arrays.types import element_type
from lanewise.core.checks import integers
from lanewise.core.dtypes import U8
from lanewise.core.errors import ArrayError
from lanewise.core.forks import delays_forks
from lanewise.core.layout import Layout
from lanewise.runtime.operands import memory_of
from lanewise.runtime.plan import Plan
from lanewise.runtime.warmup import warm_up
from lanewise.targets import registry
from lanewise.targets.cache import set_compiles_forbidden


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Check and compile the call `function(*args, **kwargs)` without running it.

    `print(plan)` shows what was chosen, `plan.source` the generated code, and calling the plan runs it.
    """
    return Plan(_checked(function), args, kwargs)


def warmup(
    function: Callable[..., Any], /, *args: Any, vary: Mapping[int, Iterable[int]] | None = None, **kwargs: Any
) -> int:
    """Compile the kernels that `function(*args, **kwargs)` needs at other sizes and alignments too. Runs nothing.

    `vary` maps axes of the first array to all the extents that they will have, as in `{0: range(1, 257)}`. Axes of the
    other arrays that have the same extent in this call vary along. By default axis 0 takes every extent up to 1024, and
    sample extents up to 65536 or its own. Returns the number of kernels.
    """
    return warm_up(_checked(function)._describe(*args, **kwargs), vary)


def forbid_compiles() -> AbstractContextManager[Any]:
    """From now on, a call in any thread that would compile raises `CompileError`. Kernels on disk may still be loaded.

    In a `with` statement, the ban ends with the block.
    """
    ban = ExitStack()
    ban.callback(set_compiles_forbidden, set_compiles_forbidden(True))
    return ban


def _checked(function: Any) -> Any:
    if function is compress or function is unique:
        raise ArrayError(f"lw.{function.__name__} cannot be planned ahead, since its result's size depends on the data")
    if not hasattr(function, "_describe"):
        raise ArrayError(f"expected one of Lanewise's operations or a fused function, not {function!r:.60}")
    return function


def empty(
    shape: Sequence[int],
    layout: Layout | str | None,
    dtype: Any,
    *,
    like: Any = None,
    compensation: Mapping[str, Sequence[int]] | None = None,
) -> Tensor:
    """An `lw.Tensor` of unset bytes, in the library and on the device of `like` (NumPy by default)."""
    wanted = geometry(integers(shape, "shape"), layout, element_type(dtype), compensation_option(compensation))
    like = np.empty(0) if like is None else readable(memory_of(like))
    like = like.detach() if getattr(like, "requires_grad", False) else like
    found = describe_array(like, "like")
    library = found.library
    try:
        buffer, _ = library.allocator(found.place, U8, (wanted.size,), (1,))(like)
    except library.memory_errors as error:
        raise library.out_of_memory(error) from error
    return Tensor._over(library.publish(buffer, like) if library.publish else buffer, wanted)


def devices() -> list[str]:
    """The names of the devices that work on this machine, as `lw.use` takes them."""
    return [device.name for device in registry.available()]


@delays_forks
def set_num_threads(count: int) -> None:
    """Bound the threads that the `cpu` device uses."""
    from lanewise.targets.cpu import pool

    pool.set_num_threads(count)
