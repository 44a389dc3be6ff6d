"""A call that is checked and compiled ahead, to be made many times."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NoReturn

import numpy as np

from lanewise.arrays.library import Foreign, Signature, Unreadable
from lanewise.arrays.reading import NUMBER, SEQUENCE, read_all
from lanewise.core.errors import ArgumentError, ArrayError, DTypeError, LanewiseError
from lanewise.ops.job import Call
from lanewise.runtime.call import prepare, read_operands
from lanewise.runtime.choice import use
from lanewise.runtime.operands import Argument, Operands, Path, operand_names, readable_operands
from lanewise.runtime.prepared import Prepared
from lanewise.runtime.report import report, view_text
from lanewise.runtime.shortcut import has_shortcut, plan_shortcut

_ACCEPTED_SIGNATURES = 64  # a plan's own, and others that differ in alignment, in the kind of a number, or by an out
_untraced: list[Callable[..., Any]] = []  # `_Planned._call` with Dynamo switched off, once it is needed


class Plan(partial[Any]):
    """What `lw.plan` gives. Call it with the positional arrays in order and any array keyword by name.

    Arrays that are not given again are read afresh. New ones must have the same shapes, strides, types and device.
    """

    # Deriving from `partial` lets each plan have a call of its own, with no Python frame in between.
    _planned: _Planned

    def __new__(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        planned = _Planned(function, args, kwargs)
        plan = super().__new__(cls, lambda *args, **kwargs: planned.call_afresh(args, kwargs))
        plan._planned, planned.plan = planned, weakref.ref(plan)
        return plan

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ("func", "args", "keywords")]

    @property
    def source(self) -> str:
        """The generated code of each kernel."""
        device, schedule, *_ = self._planned.bound
        return "\n".join(map(device.source, dict.fromkeys(launch.spec for launch in schedule.launches)))

    def __repr__(self) -> str:
        return f"<plan for {self._planned.name} on {self._planned.bound.device.name}>"

    def __str__(self) -> str:
        return report(self._planned.name, self._planned.prepared, self._planned.bound)

    def __reduce__(self) -> NoReturn:
        raise ArrayError("a plan holds compiled code and cannot be pickled or copied; make it where it is used")


class _Planned:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self._function, self._args, self._kwargs = function.__name__, function, args, kwargs
        self._describe: Callable[..., Call] = function._describe
        self._is_fused = hasattr(function, "_watch")
        self._is_current = function._watch(args, kwargs) if self._is_fused else None
        self._operation, self._options, self._operands = self._describe(*args, **kwargs)
        try:
            addresses = self._prepare(self._operands)
        except Unreadable:
            addresses = None
        if addresses is None:  # outside the handler, so that an error does not show the first attempt as its cause
            addresses = self._prepare(readable_operands(self._operation, self._operands))
        self._device_name = self.prepared.device_name
        self.bound = self.prepared.bind(self._device_name, self.prepared.check(addresses))
        self._accepted = {self._signature: self.prepared}
        self._calls = 0
        self.plan: Callable[[], Plan | None] = lambda: None

    def _prepare(self, operands: tuple[Any, ...]) -> list[Any]:
        """Gives the operands' addresses."""
        addresses: list[Any] = []
        self._signature = read_operands(self._operation, operands, addresses, [])
        self.prepared = prepare(self._operation, self._options, self._signature)
        return addresses

    @cached_property
    def _array_positions(self) -> list[int]:
        return [at for at, value in enumerate(self._args) if _holds_arrays(value) or self._is_listed_operand(at)]

    def _is_listed_operand(self, position: int) -> bool:
        """Only its parameter tells a list of arrays or of data from one of axes, sizes or formats."""
        value = self._args[position]
        if value is None or isinstance(value, str) or _is_number(value):
            return False
        return bool(self._path(position, self._kwargs))

    def call_afresh(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A plan is no operator, so it breaks torch.compile's graph.

        `is_compiling` would not do: Dynamo skips a frame that shows no array, and still traces those that it calls.
        """
        if "torch._dynamo" not in sys.modules:
            return self._call(args, kwargs)
        if not _untraced:
            _untraced.append(sys.modules["torch.compiler"].disable(_Planned._call))
        return _untraced[0](self, args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_current and not self._is_current():
            self._plan_again()
        _, options, operands = self._describe_with(args, kwargs)
        if self._is_fused and options[0] != self._options[0] and options[1:] == self._options[1:]:
            with self._own_device():  # a flag that was given anew has chosen another formula
                return self._function(*self._positional(args), **{**self._kwargs, **kwargs})
        if options != self._options and not self._only_out_differs(args, kwargs):
            raise ArgumentError("a plan takes other arrays and numbers, but no other options; make a new plan")
        try:
            prepared, addresses, numbers = self._read(options, operands)
        except Unreadable:
            operands = readable_operands(self._operation, operands)
            prepared, addresses, numbers = self._read(options, operands)
        if prepared.integration:
            return self._function(*self._positional(args), **{**self._kwargs, **kwargs})
        name, aliases = self._device_name, prepared.check(addresses)
        results = prepared.run(name, aliases, operands, addresses, numbers)
        # The shortcut follows the calls that are made, but ever more slowly, since they may alternate.
        self._calls += 1
        if self._calls.bit_count() == 1 and has_shortcut(prepared) and (plan := self.plan()):
            parameters = self._parameters({**self._kwargs, **kwargs})
            shortcut = plan_shortcut(
                prepared, name, aliases, operands, self._operands, parameters, self.call_afresh, self._is_current
            )
            plan.__setstate__((shortcut, (), {}, vars(plan)))  # type: ignore[attr-defined]
        return results

    def _read(self, options: tuple[Hashable, ...], operands: tuple[Any, ...]) -> tuple[Prepared, list[Any], list[Any]]:
        addresses: list[Any] = []
        numbers: list[Any] = []
        signature = read_operands(self._operation, operands, addresses, numbers)
        return self._accepted.get(signature) or self._accept(options, signature), addresses, numbers

    def _plan_again(self) -> None:
        """Something that the fused function reads has changed."""
        with self._own_device():
            planned = _Planned(self._function, self._args, self._kwargs)
        vars(self).update(vars(planned), plan=self.plan, _calls=self._calls)

    def _own_device(self) -> AbstractContextManager[Any]:
        return use(self._device_name) if self._device_name else nullcontext()

    def _parameters(self, kwargs: dict[str, Any]) -> dict[int | str, Path]:
        """The operand that each of the plan's positional arrays becomes, and each of these keywords, if it is one."""
        paths = [self._path(position, kwargs) for position in self._array_positions]
        names = [name for name in operand_names(self._operation, len(self._operands)) if name in kwargs]
        keywords = [(name, path) for name in names if (path := self._path(name, kwargs))]
        return dict([*enumerate(takewhile(bool, paths)), *keywords])

    def _path(self, key: int | str, kwargs: dict[str, Any]) -> Path:
        """Where a marker in the place of an argument turns up among the operands, or among a fused function's."""
        marker = object()
        arguments: dict[Any, Any] = {**dict(enumerate(self._args)), **kwargs, key: marker}
        args = [arguments.pop(position) for position in range(len(self._args))]
        try:
            _, _, operands = self._describe(*args, **arguments)
        except LanewiseError:  # an option that was given as an array, as axes may be
            return ()
        inner = operands[0] if type(operands[0]) is tuple else ()
        places = [*(((at,), x) for at, x in enumerate(operands)), *(((0, at), x) for at, x in enumerate(inner))]
        return next((path for path, operand in places if operand is marker), ())

    def _only_out_differs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """An option may yield to `out`, as a default type does."""
        return (
            "out" in kwargs
            and self._describe_with(args, {**kwargs, "out": self._kwargs.get("out")})[1] == self._options
        )

    def _accept(self, options: tuple[Hashable, ...], signature: Signature) -> Prepared:
        self._check_alike(signature)
        prepared = prepare(self._operation, options, signature)
        for planned, result in zip(self.prepared.job.results, prepared.job.results):
            if not result.geometry and result.view.dtype is not planned.view.dtype:
                raise DTypeError(f"out has type {result.view.dtype}, but the plan gives {planned.view.dtype}")
        if len(self._accepted) >= _ACCEPTED_SIGNATURES:
            self._accepted = {self._signature: self.prepared}
        self._accepted[signature] = prepared
        return prepared

    def _describe_with(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        try:
            return self._describe(*self._positional(args), **{**self._kwargs, **kwargs})
        except TypeError as error:
            if isinstance(error, LanewiseError):
                raise
            raise ArrayError(f"this plan does not take these arguments: {error}") from None

    def _positional(self, given: Sequence[Any]) -> list[Any]:
        """The plan's positional arguments, with these arrays in place of the first ones."""
        args, positions = list(self._args), self._array_positions
        if given and operand_names(self._operation, len(self._operands))[0] == "xs":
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
        planned = {argument.name: argument for argument in self.prepared.arguments}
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


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, np.generic))


def _holds_arrays(value: object) -> bool:
    addresses: list[Any] = []
    try:
        read_all((value,), addresses, [])
    except ArrayError as error:
        return isinstance(error, Foreign)  # as a tensor becomes once gradients are on again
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
    return argument.description.place, view.dtype, view.shape, view.varying_digits if view.size else None


def _summary(argument: Argument | None) -> str:
    return "no array" if argument is None else f"{view_text(argument.view)} on {argument.description.place}"
