"""A fused function sees what changes round it, and gets settings as themselves."""

import collections
import enum
import functools
import math
import pickle
import sys
import threading
import types

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw

X = np.arange(1, 9, dtype=np.float32)
RATE = 2.0
THIS = sys.modules[__name__]


def scaled(x):
    return x * RATE


class Optimiser:
    __slots__ = ("rate",)

    def step(self, x):
        return self._scaled(x)

    def _scaled(self, x):
        return x * self.rate

    __call__ = step

    @property
    def half(self):
        return self.rate / 2


def setter(holder, name):
    return functools.partial(setattr, holder, name)


def with_global(function):
    return lambda: (function, setter(THIS, "RATE"))


def with_closure():
    rate = 0

    def change(value):
        nonlocal rate
        rate = value

    return lambda x: x * rate, change


def with_object(make):
    def case():
        optimiser = Optimiser()
        return make(optimiser), setter(optimiser, "rate")

    return case


def with_item(container, key, make):
    return lambda: (make(container), functools.partial(container.__setitem__, key))


def with_default():
    def function(x, rate=0):
        return x * rate

    return function, lambda value: setattr(function, "__defaults__", (value,))


def with_partial():
    function = functools.partial(lambda x, rate: x * rate, rate=0)
    return function, functools.partial(function.keywords.__setitem__, "rate")


def with_helper():
    helpers = types.SimpleNamespace()
    return lambda x: helpers.scale(x), lambda value: setattr(helpers, "scale", lambda x: x * value)


def with_class():
    class Settings:
        rate = 0

    settings = Settings()
    return lambda x: x * settings.rate, setter(Settings, "rate")


INNER = lw.fuse(scaled)
# Each gives a function that multiplies by a rate, and a way to set the rate.
CASES = {
    "global": with_global(scaled),
    "in a helper": with_global(lambda x: scaled(x)),
    "in a fused helper": with_global(lambda x: INNER(x)),
    "in a comprehension": with_global(lambda x: sum(x * RATE for _ in range(1))),
    "of a module": with_global(lambda x: x * THIS.RATE),
    "through math": with_global(lambda x: x * math.sqrt(RATE * RATE)),
    "by reflection": with_global(lambda x: x * globals()["RATE"]),
    "closure": with_closure,
    "attribute": with_object(lambda self: lambda x: x * self.rate),
    "property": with_object(lambda self: lambda x: x * (self.half * 2)),
    "method": with_object(lambda self: self.step),
    "callable": with_object(lambda self: self),
    "called object": with_object(lambda self: lambda x: self(x)),
    "passed on": with_object(lambda self: lambda x: Optimiser.step(self, x)),
    "bound by partial": with_object(lambda self: functools.partial(Optimiser.step, self)),
    "of a default": with_object(lambda self: lambda x, *, own=self: x * own.rate),
    "item": with_item({}, "rate", lambda options: lambda x: x * options["rate"]),
    "get": with_item({}, "rate", lambda options: lambda x: x * options.get("rate")),
    "nested": with_item([0], 0, lambda rates: lambda x, each=({"a": rates},): x * sum(next(iter(each))["a"])),
    "long list": with_item([0] * 1000, 999, lambda rates: lambda x: x * sum(rates)),
    "element": with_item(np.zeros(2), 1, lambda rates: lambda x: x * rates[1]),
    "whole array": with_item(np.zeros(2), 1, lambda rates: lambda x: x * rates.sum()),
    "default": with_default,
    "partial": with_partial,
    "helper": with_helper,
    "class": with_class,
}


@pytest.fixture(autouse=True)
def _restore_the_rate(monkeypatch):
    monkeypatch.setattr(THIS, "RATE", 2.0)


@pytest.mark.parametrize("case", CASES)
def test_calls_shortcuts_and_plans_use_the_new_value(case):
    function, change = CASES[case]()
    change(2.0)
    fused = lw.fuse(function)
    plan = lw.plan(fused, X)
    for rate in (2.0, 5.0, 7.0, 2.0):
        change(rate)
        for _ in range(10):  # enough for a shortcut
            assert_array_equal([plan(), fused(X), plan(X + 1)], [X * rate, X * rate, (X + 1) * rate])


@pytest.mark.parametrize("case", CASES)
def test_a_number_that_keeps_changing_compiles_nothing(case):
    function, change = CASES[case]()
    fused = lw.fuse(function)
    for rate in (0.5, 0.25):
        change(rate)
        fused(X)
    compiles = lw.stats()
    for rate in range(3, 9):
        change(rate + 0.375)
        assert_array_equal(fused(X), X * (rate + 0.375))
    assert lw.stats()[:2] == compiles[:2]


def test_control_flow_sees_the_number_itself():
    fused = lw.fuse(lambda x: x**RATE if RATE < 4 else sum(x for _ in range(int(RATE))))
    for THIS.RATE in (2, 3, 5, 6, 2):
        assert_array_equal(fused(X), X**RATE if RATE < 4 else X * RATE)


FORMULAS = [
    lambda x: (x * RATE + 0.1, x / RATE, x == RATE, lw.math.maximum(x, RATE), RATE),
    lambda x: (x // RATE, x % RATE, RATE - x, lw.math.where(x > RATE, x, RATE)),
]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, np.int64])
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_result_is_the_same_whether_a_number_is_compiled_in_or_passed(formula, dtype):
    x = np.array([0, 0.1, -3, 7, 100, -128]).astype(dtype)
    with lw.use("interpreter"):
        for rates in ([0.3, 0.7, 0.1 + 1e-12, -0.0, 0.0, 1e300, 1e-42, math.nan], [5, 6, -7, 300, 2**31 + 1, 2**53]):
            used = lw.fuse(formula)
            for THIS.RATE in rates:
                for found, expected in zip(used(x), lw.fuse(formula)(x), strict=True):
                    assert found.dtype == expected.dtype
                    assert repr(found.tolist()) == repr(expected.tolist()), RATE


def test_an_integer_that_changes_never_makes_a_formula_too_wide():
    fused, x = lw.fuse(lambda x: ((x << RATE) | 1, (x * RATE * RATE * RATE * RATE) >> 1)), np.arange(5, dtype=np.int32)
    for THIS.RATE in (2, 3, 4):
        assert_array_equal(fused(x), [(x << RATE) | 1, (x * RATE**4) >> 1])


def test_nothing_is_traced_again_or_checked_without_need():
    counts, optimiser = [0], Optimiser()
    optimiser.rate = 1.0

    @lw.fuse
    def counted(x):
        counts[0] += 1
        return optimiser.step(x) * RATE * math.pi * np.sqrt(optimiser.half)

    for _ in range(3):
        counted(X)
    assert counts == [1]
    assert lw.fuse(lambda x: lw.math.silu(abs(x)))._watch((X,), {}) is None


def test_a_change_by_another_thread_during_the_trace_is_not_missed():
    def function(x):
        result = x * RATE
        thread = threading.Thread(target=setattr, args=(THIS, "RATE", 9.0))
        thread.start(), thread.join()
        return result

    fused = lw.fuse(function)
    assert_array_equal([fused(X), fused(X)], [X * 2, X * 9])


def test_watching_adds_nothing_to_a_default_dict():
    options = collections.defaultdict(float)
    lw.fuse(lambda x: x * options["rate"] if RATE < 0 else x)(X)
    assert not options


def test_jax_sees_a_change():
    x, fused = pytest.importorskip("jax.numpy").asarray(X), lw.fuse(scaled)
    for THIS.RATE in (2.0, 5.0, 7.0):
        assert_array_equal(fused(x), X * RATE)


def test_a_dask_array_keeps_the_values_of_its_call():
    x, fused = pytest.importorskip("dask.array").from_array(X, 4), lw.fuse(lambda x, bias: scaled(x))
    lazies = [fused(x, None) for THIS.RATE in (2.0, 5.0, 7.0)]
    THIS.RATE = 0.0
    assert_array_equal([pickle.loads(pickle.dumps(each)).compute() for each in lazies], [X * 2, X * 5, X * 7])


def test_a_gradient_has_the_values_of_the_forward_call():
    x, fused = pytest.importorskip("torch").ones(3, requires_grad=True), lw.fuse(scaled)
    sum(fused(x) for THIS.RATE in (2.0, 5.0, 7.0)).sum().backward()
    assert x.grad.tolist() == [14] * 3


class Mode(enum.IntEnum):
    PLAIN = 1


@lw.fuse
def flexible(negate, x, bias=None, mode="none"):
    x = -x if negate is True else x
    x = x if bias is None else x + bias
    return x * {"none": 1, "twice": 2, Mode.PLAIN: 3}[mode]


def test_settings_arrive_as_themselves():
    for _ in range(10):
        assert_array_equal(flexible(1, X), X)
        assert_array_equal(flexible(True, X), -X)
        assert_array_equal(flexible(False, X, None), X)
        assert_array_equal(flexible(True, X, X[:1], "twice"), (1 - X) * 2)
        assert_array_equal(flexible(mode=Mode.PLAIN, bias=None, x=X, negate=True), -3 * X)
    assert_array_equal(lw.fuse(lambda x: flexible(True, x, mode="twice"))(X), -2 * X)


def test_a_plan_takes_arrays_among_settings_and_another_flag():
    plan = lw.plan(flexible, True, X, None, "twice")
    for _ in range(3):
        assert_array_equal([plan(), plan(X + 1), plan(False, X)], [-2 * X, -2 * (X + 1), 2 * X])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mode: -x if mode in {1, 2} else x,
        lambda x, mode: -x if mode in (1, 2) else x,
        lambda x, mode: x * {1: -1}.get(mode, 1),
        lambda x, mode: -x if isinstance(x, np.ndarray) else x,
    ],
)
def test_a_question_that_a_traced_value_cannot_answer_is_an_error(function):
    with pytest.raises(lw.ArrayError, match="traced"):
        lw.fuse(function)(X, 1)


@pytest.mark.parametrize(
    "function", [lambda x, y: x + y if isinstance(y, int) else x - y, lambda x, y: x + y if type(y) is int else x - y]
)
def test_a_number_whose_type_is_tested_arrives_as_itself(function):
    fused = lw.fuse(function)
    assert_array_equal([fused(X, 1), fused(X, 1.0), fused(X, y=2)], [X + 1, X - 1, X + 2])
