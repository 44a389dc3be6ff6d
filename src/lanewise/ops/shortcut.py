"""The call of a plan as straight-line Python, since loops and look-ups would cost as much as the launch.

For `plan(a, b, out=y)` on torch tensors it reads, in short:

    def call(given0=ABSENT, given1=ABSENT, /, *more, out=ABSENT, **others):
        array0 = own[0] if given0 is ABSENT else given0
        ...
        if are_alike(array0, array1, array2):
            address0 = address_of(array0)
            ...
            if not (low0 < address0 - address2 < high0 or low1 < address1 - address2 < high1):
                launch([address0, address1, address2], numbers, find_stream(array0))

The text holds only our own names. Extents and the like are variables, so few texts are ever compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from lanewise.arrays.library import ADDRESS_MASK
from lanewise.arrays.reading import read_all, recogniser
from lanewise.ops.prepared import Bound, Prepared

MAX_ARRAYS = 16  # a longer list is recognised as a whole when it is read

ABSENT = object()
Slots: TypeAlias = "int | list[int]"  # the slot that a parameter fills, or those that a sequence's entries do


class Parameters(NamedTuple):
    positional: Sequence[Slots]
    keywords: Mapping[str, Slots]
    defaults: Sequence[Any]  # for each slot, the array that is used if none is given, or None
    out: Any  # what is returned if `out` is not given


def make_shortcut(
    prepared: Prepared,
    device_name: str | None,
    bound: Bound | None,
    arrays: Sequence[Any],
    numbers: list[Any],
    parameters: Parameters,
    call_afresh: Callable[[Sequence[Any], dict[str, Any]], Any],
) -> Callable[..., Any]:
    """A function that takes arrays like these for the parameters, and hands any other call to `call_afresh`."""

    def fall_back(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not ABSENT}
        return call_afresh([value for value in args if value is not ABSENT], given)

    positional, keywords, defaults, out = parameters
    names: dict[str, Any] = {"ABSENT": ABSENT, "own": defaults, "own_out": out, "numbers": numbers}
    names.update(fall_back=fall_back, run=prepared.run, device_name=device_name)
    given = [f"given{position}" for position in range(len(positional))]
    listed = [*(f"{name}=ABSENT" for name in given), *["/"] * bool(given), "*more"]
    listed += [*(f"{name}=ABSENT" for name in keywords), "**others"]
    passed = ", ".join([*(f"{name!r}: {name}" for name in keywords), "**others"])
    give_up = f"return fall_back(({', '.join([*given, '*more'])},), {{{passed}}})"

    lines = [f"if more or others: {give_up}"]
    lines += _gather({**dict(zip(given, positional)), **keywords}, len(arrays), give_up)
    lines += _read(arrays, names, give_up)
    lines.append("if out is ABSENT: out = own_out" if "out" in keywords else "out = own_out")
    lines += _launch(prepared, bound, names)
    exec(_compiled(f"def call({', '.join(listed)}):\n " + "\n ".join(lines)), names)
    call: Callable[..., Any] = names.pop("call")  # or the function and its globals would keep the arrays alive
    return call


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<lanewise plan>", "exec")


def _listed(prefix: str, slots: Sequence[int]) -> str:
    return "".join(f"{prefix}{slot}, " for slot in slots)


def _gather(parameters: Mapping[str, Slots], count: int, give_up: str) -> list[str]:
    lines, fixed = [], set(range(count))
    for name, slots in parameters.items():
        if isinstance(slots, int):
            lines.append(f"array{slots} = own[{slots}] if {name} is ABSENT else {name}")
            fixed.discard(slots)
            continue
        targets = _listed("array", slots)
        lines.append(f"if {name} is ABSENT: {targets} = " + "".join(f"own[{slot}], " for slot in slots))
        lines.append(f"elif isinstance({name}, (list, tuple)) and len({name}) == {len(slots)}: {targets} = {name}")
        lines.append(f"else: {give_up}")
        fixed -= set(slots)
    return lines + [f"array{slot} = own[{slot}]" for slot in sorted(fixed)]


def _read(arrays: Sequence[Any], names: dict[str, Any], give_up: str) -> list[str]:
    slots = range(len(arrays))
    addresses: list[Any] = []
    names.update(read_all=read_all, signature=read_all(arrays, addresses, []))
    lines = [
        "addresses = []",
        f"if read_all(({_listed('array', slots)}), addresses, []) != signature: {give_up}",
        f"{_listed('address', slots)} = addresses",
    ]
    known = recogniser(arrays, names["signature"])
    if known is None or any(address & ADDRESS_MASK for address in addresses):
        return lines
    names.update(known._asdict())
    return [
        f"if are_alike({_listed('array', slots)}) and is_plain():",
        *[f" address{slot} = address_of(array{slot})" for slot in slots],
        f" if ({' | '.join(f'address{slot}' for slot in slots)}) & {ADDRESS_MASK}: {give_up}",
        f" if not ({' and '.join(f'address{slot}' for slot in slots)}): {give_up}",  # its storage may have been freed
        f" addresses = [{_listed('address', slots)}]",
        "else:",
        *[f" {line}" for line in lines],
    ]


def _launch(prepared: Prepared, bound: Bound | None, names: dict[str, Any]) -> list[str]:
    whole_run = "return run(device_name, array0, out, addresses, numbers)"
    if bound is None or (bare := prepared.bare_launch(bound)) is None:
        return [whole_run]
    names.update(launch=bound.run, find_stream=bare.find_stream)
    lines = []
    for number, (slot, other, low, high) in enumerate(bare.pairs):
        names.update({f"low{number}": low, f"high{number}": high})
        lines.append(f"if low{number} < address{other} - address{slot} < high{number}: {whole_run}")
    lines.append(f"launch(addresses, numbers, {'find_stream(array0)' if bare.find_stream else None})")
    for slot, mark in bare.marks:
        names[f"mark{slot}"] = mark
        lines.append(f"mark{slot}(array{slot})")
    return [*lines, "return out"]
