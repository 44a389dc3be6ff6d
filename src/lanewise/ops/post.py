"""Post-ops: further stages of an operation's formula, applied before the one conversion to the result's type."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from lanewise.arrays.reading import Bundle, Static, is_compiling
from lanewise.core.errors import ArgumentError, ArrayError
from lanewise.core.stored import reduced, restores
from lanewise.formula.eltwise import ALGORITHMS, choose, whole_if_possible
from lanewise.formula.functions import BINARY, leaky_relu, where
from lanewise.formula.tracing import Traced
from lanewise.ops.chain import Chain, Stage, spread
from lanewise.ops.job import Operand, array, array_or_number

# oneDNN gives a function a second name where its gradient can be found from its result.
_SECOND_NAMES = {f"{name}_use_dst_for_bwd": name for name, entry in ALGORITHMS.items() if entry.from_destination}


@restores("post-op")
class PostOp(Bundle):
    """What the functions of `lw.post` give."""

    __slots__ = ("_checked", "_recipe")

    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe  # the name of the function in `lw.post`, and its arguments
        # Dynamo cannot trace the checks. They are made when it has handed the recipe to an operator.
        self._checked = None if is_compiling() else _checked_parts(*recipe)

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self._checked or _checked_parts(*self._recipe)

    def _with_arrays(self, replace: Callable[[Any], Any]) -> PostOp:
        kind, *arguments = self._recipe
        if kind == "eltwise":
            return self
        return PostOp(kind, *map(replace, arguments))

    def __reduce__(self) -> tuple[object, ...]:
        return reduced("post-op", *self._recipe)

    def __repr__(self) -> str:
        name, *arguments = self._recipe
        shown = [f"<array {tuple(each.shape)}>" if getattr(each, "shape", ()) else repr(each) for each in arguments]
        return f"post.{name}({', '.join(shown)})"


def _checked_parts(kind: str, *arguments: Any) -> tuple[Any, ...]:
    if kind == "eltwise":
        stage, parameters = eltwise_stage(*arguments)
        return Static(stage), *parameters
    if kind == "binary":
        return Static(binary_stage(arguments[0])), arguments[1]
    if kind not in _STAGES:
        raise ArgumentError(f"there is no post-op {kind!r:.40}; make one with a function of lw.post")
    return _STAGES[kind], *(map(whole_if_possible, arguments) if kind == "sum" else arguments)


def accumulate(value: Traced, scale: Traced, earlier: Traced) -> Traced:
    return value + scale * earlier


def prelu(value: Traced, weight: Traced) -> Traced:
    return leaky_relu(value, weight)


def keep_where(value: Traced, condition: Traced, other: Traced) -> Traced:
    return where(condition, value, other)


_STAGES = {"sum": Static(accumulate), "prelu": Static(prelu), "where": Static(keep_where)}


def eltwise_stage(name: str, alpha: float | None, beta: float | None) -> tuple[Stage, tuple[float, ...]]:
    """The function, and the numbers that it takes after the data."""
    if alpha is None and beta is None and type(name) is str:
        return _with_default_parameters(name)
    algorithm, parameters = choose(plain_name(name), alpha, beta)
    return algorithm.forward, parameters


@cache
def _with_default_parameters(name: str) -> tuple[Stage, tuple[float, ...]]:
    algorithm, parameters = choose(plain_name(name), None, None)
    return algorithm.forward, parameters


def plain_name(name: str) -> str:
    return _SECOND_NAMES.get(name, name) if isinstance(name, str) else name


def binary_stage(op: object) -> Stage:
    if not isinstance(op, str):
        raise ArrayError(f"op must be a name such as 'add', not {type(op).__name__}")
    if op not in BINARY:
        raise ArgumentError(f"unknown binary operation {op[:40]!r}; give one of: {' '.join(BINARY)}")
    return BINARY[op]


def add_post(chain: Chain, post: Operand, shape: tuple[int, ...], out: Operand) -> None:
    """Add each post-op's stage, for a result of this shape."""
    if post is None:
        return
    if _is_post_op(post):
        post = (post,)
    if type(post) is not tuple or not all(map(_is_post_op, post)):
        raise ArrayError("post must be a list of what lw.post.sum, eltwise, binary, where and prelu give")
    for index, (stage, *operands) in enumerate(post):
        name = f"the operand of post[{index}]"
        terms = [spread(array_or_number(operand, name), shape, name) for operand in operands]
        if stage is accumulate:
            if out is None:
                raise ArgumentError("post.sum adds what the output held before, so it needs out=")
            terms.append(array(out, "with post.sum, out"))
        chain.add(stage, *terms)


def _is_post_op(operand: Operand) -> bool:
    return type(operand) is tuple and len(operand) > 0 and callable(operand[0])
