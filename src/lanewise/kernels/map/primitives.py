"""The float operations that a formula is made of: how each is built, and about how many instructions it takes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from lanewise import ir
from lanewise.ir import Value
from lanewise.ir.maths import arithmetic


class Primitive(NamedTuple):
    build: Callable[..., Value]
    cost: int = 1


PRIMITIVES = {
    "add": Primitive(operator.add),
    "subtract": Primitive(operator.sub),
    "multiply": Primitive(operator.mul),
    "divide": Primitive(operator.truediv, 6),
    "negate": Primitive(operator.neg),
    "absolute": Primitive(abs),
    "minimum": Primitive(arithmetic.minimum),
    "maximum": Primitive(arithmetic.maximum),
    "less": Primitive(operator.lt),
    "less_equal": Primitive(operator.le),
    "equal": Primitive(Value.equal),
    "round": Primitive(ir.round_even),
    "floor": Primitive(ir.floor),
    "ceil": Primitive(lambda x: -ir.floor(-x)),
    "trunc": Primitive(lambda x: arithmetic.copy_sign(ir.floor(abs(x)), x), 2),
    "sqrt": Primitive(ir.sqrt, 8),
}
