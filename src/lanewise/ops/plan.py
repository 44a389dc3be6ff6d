"""A call that is checked and compiled ahead, to be made many times."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lanewise.arrays.library import Signature
from lanewise.arrays.reading import NUMBER, SEQUENCE, Bundle, read_all, recogniser
from lanewise.core.errors import ArgumentError, ArrayError, LanewiseError
from lanewise.core.view import View
from lanewise.ops.call import Call, prepare
from lanewise.ops.choice import host_device_name
from lanewise.ops.operands import Argument, Operands, follow, operand_names


class _Shortcut(NamedTuple):
    """For calls that give only arrays, and sequences of them."""

    pick: Callable[[tuple[Any, ...]], Any]  # the array of each slot, from the plan's own and then those given
    lengths: list[int | None] | None  # of each argument that is a sequence, if any is


@dataclass
class _Marker:
    place: int


class Plan:
    """What `lw.plan` gives. Call it with the positional arrays in order and any array keyword by name.

    Arrays that are not given again are read afresh. New ones must have the same shapes, strides, types and device.
    """

    def __init__(self, name: str, describe: Callable[..., Call], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._name, self._describe, self._args, self._kwargs = name, describe, args, kwargs
        self._operation, self._options, operands = describe(*args, **kwargs)
        self._out = kwargs.get("out")
        self._numbers: list[Any] = []
        addresses: list[Any] = []
        self._signature = read_all(operands, addresses, self._numbers)
        self._prepared = prepare(self._operation, self._options, self._signature)
        self._device_name = host_device_name() if self._prepared.is_host else None
        self._bound = self._prepared.bind_for(self._device_name, addresses)
        self._array_positions = [position for position, value in enumerate(args) if _holds_arrays(value)]

        self._arrays = tuple(follow(operands, argument.path) for argument in self._prepared.arguments)
        self._flat_signature = read_all(self._arrays, [], [])
        self._recognise = recogniser(self._arrays, self._flat_signature)
        self._shortcuts: dict[tuple[object, ...], _Shortcut | None] = {}  # by the count of arguments, and the keywords

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if shortcut := self._shortcuts.get((len(args), *kwargs)):
            pick, lengths = shortcut
            given = (*args, *kwargs.values())
            if not lengths or list(map(_length, given)) == lengths:
                arrays = pick(self._arrays + (_flattened(given) if lengths else given))
                if addresses := (self._recognise and self._recognise(arrays)) or self._read(arrays):
                    out = kwargs.get("out", self._out)
                    return self._prepared.run(self._device_name, arrays[0], out, addresses, self._numbers)
        return self._call_afresh(args, kwargs)

    def _read(self, arrays: tuple[Any, ...]) -> list[Any] | None:
        addresses: list[Any] = []
        return addresses if read_all(arrays, addresses, []) == self._flat_signature else None

    def _call_afresh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operation, options, operands = self._describe_with(args, kwargs)
        if options != self._options:
            raise ArgumentError("a plan takes other arrays and numbers, but no other options; make a new plan")
        addresses: list[Any] = []
        numbers: list[Any] = []
        signature, prepared = read_all(operands, addresses, numbers), self._prepared
        if signature != self._signature:
            self._check_alike(signature)
            prepared = prepare(operation, options, signature)
        elif (pattern := (len(args), *kwargs)) not in self._shortcuts:
            self._shortcuts[pattern] = self._find_shortcut(args, kwargs)
        return prepared.run(self._device_name, prepared.find_first(operands), operands[-1], addresses, numbers)

    def _describe_with(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        try:
            return self._describe(*self._positional(args), **{**self._kwargs, **kwargs})
        except TypeError as error:
            if isinstance(error, LanewiseError):
                raise
            raise ArrayError(f"this plan does not take these arguments: {error}") from None

    def _find_shortcut(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Shortcut | None:
        """Describes the call with a marker for each array that is given, and sees which slots the markers reach."""
        given = (*args, *kwargs.values())
        lengths, count = list(map(_length, given)), len(self._arrays)
        if any(isinstance(value, Bundle) or not _holds_arrays(value) for value in _flattened(given)):
            return None
        markers = map(_Marker, itertools.count(count))
        marked = [next(markers) if length is None else list(itertools.islice(markers, length)) for length in lengths]
        try:
            _, _, operands = self._describe_with(marked[: len(args)], dict(zip(kwargs, marked[len(args) :])))
        except LanewiseError:
            return None
        found = [follow(operands, argument.path) for argument in self._prepared.arguments]
        places = [value.place if isinstance(value, _Marker) else slot for slot, value in enumerate(found)]
        pick = itemgetter(*places) if count > 1 else itemgetter(slice(places[0], places[0] + 1))
        return _Shortcut(pick, lengths if any(length is not None for length in lengths) else None)

    def _positional(self, given: Sequence[Any]) -> list[Any]:
        """The plan's positional arguments, with these arrays in place of the first ones."""
        args, positions = list(self._args), self._array_positions
        if given and positions and isinstance(args[positions[0]], (list, tuple)):
            given = given if isinstance(given[0], (list, tuple)) else (given,)
        elif len(given) > len(positions) or any(map(_is_number, given)):
            positions = [at for at, value in enumerate(args) if at in positions or _is_number(value)]
        if len(given) > len(positions):
            raise ArrayError(f"this plan takes {len(self._array_positions)} positional arrays, not {len(given)}")
        for position, value in zip(positions, given):
            args[position] = value
        return args

    def _check_alike(self, signature: Signature) -> None:
        """An array may lie at another alignment, and a number be of another kind. Those get kernels of their own."""
        names = operand_names(self._operation, len(signature) - 1)
        planned = {argument.name: argument for argument in self._prepared.arguments}
        given = {argument.name: argument for argument in Operands(signature, names).arguments}
        for name in {**planned, **given}:
            if name not in planned and name.startswith("out"):
                continue
            if name not in planned or name not in given or _essence(planned[name]) != _essence(given[name]):
                raise ArgumentError(
                    f"{name} is {_summary(given.get(name))}, but the plan was made for {_summary(planned.get(name))}"
                )
        if _outline(signature[:-1]) != _outline(self._signature[:-1]):
            raise ArgumentError("a plan cannot gain or lose operands or post-ops; make a new plan")

    @property
    def source(self) -> str:
        """The generated code of each kernel."""
        specs = dict.fromkeys(launch.spec for launch in self._bound.schedule.launches)
        return "\n".join(map(self._bound.device.source, specs))

    def __repr__(self) -> str:
        return f"<plan for {self._name} on {self._bound.device.name}>"

    def __str__(self) -> str:
        prepared, schedule = self._prepared, self._bound.schedule
        views, footprints = prepared.views(), prepared.footprints()
        names = [argument.name for argument in prepared.arguments] + ["result"] * len(views)
        lines = [f"{self._name} on {self._bound.device.name}"]
        lines += _shortened([f"  {name}: {_view_text(view)}" for name, view in zip(names, views)])
        lines += _shortened(
            [
                f"  launch {number}, grid of {launch.groups} groups: " + str(launch.detail).replace("\n", "\n    ")
                for number, launch in enumerate(schedule.launches, 1)
            ]
        )
        read = sum(_distinct_bytes(view) for view, footprint in zip(views, footprints) if footprint.is_read)
        written = sum(_distinct_bytes(view) for view, footprint in zip(views, footprints) if footprint.is_written)
        moved = f"  bytes moved: {read + written} ({read} read, {written} written); scratch: {schedule.scratch_bytes}"
        return "\n".join([*lines, moved])


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, (list, tuple)) else None


def _flattened(values: Sequence[Any]) -> tuple[Any, ...]:
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, (list, tuple)) else (value,)
    return tuple(flat)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, np.generic))


def _holds_arrays(value: object) -> bool:
    addresses: list[Any] = []
    try:
        read_all((value,), addresses, [])
    except ArrayError:
        return False
    return bool(addresses)


def _outline(signature: Signature) -> object:
    """A signature without the details of its arrays and numbers."""
    if signature is None or signature[0] is NUMBER:
        return signature and NUMBER
    if signature[0] is SEQUENCE:
        return [_outline(part) for part in signature[1:]]
    return signature if len(signature) == 2 else "array"


def _essence(argument: Argument) -> object:
    view = argument.view
    digits = [[digit for digit in axis if digit[0] != 1] for axis in view.digits] if view.size else None
    return argument.description.place, view.dtype, view.shape, digits


def _summary(argument: Argument | None) -> str:
    return "no array" if argument is None else f"{_view_text(argument.view)} on {argument.description.place}"


def _view_text(view: View) -> str:
    places = f"strides {view.strides}" if view.strides is not None else f"(size, stride) digits {view.digits}"
    return f"{view.dtype} of shape {view.shape} with {places}"


def _distinct_bytes(view: View) -> int:
    return view.dtype.byte_count(prod(n if axis[0][1] else min(n, 1) for n, axis in zip(view.padded, view.digits)))


def _shortened(lines: list[str], most: int = 12) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 2], f"  ... and {len(lines) - most + 1} more", lines[-1]]
