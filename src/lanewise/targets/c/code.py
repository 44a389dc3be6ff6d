"""Lines of C in single-assignment form. Equal expressions are shared, and results that nothing uses are dropped."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_NAME = re.compile(r"\bv\d+\b")
_PLACEHOLDER = re.compile(r"\$(\d+)")


def literal(number: int) -> str:
    """A u32."""
    return f"{number}u" if number < 256 else f"{number:#x}u"


def literal_value(text: str) -> int | None:
    """The number that an integer literal stands for, or None for any other text."""
    return int(text.rstrip("ul"), 0) if text[0].isdigit() and text.endswith(("u", "ull", "ul")) else None


class Code:
    """A function's body. Scalars are handed around as text: a literal, or the name of a variable."""

    def __init__(self) -> None:
        self._lines: list[tuple[str, Sequence[str] | None]] = []  # with the names it defines; None if it must stay
        self._scopes: list[dict[str, list[str]]] = [{}]
        self._names = 0

    def statement(self, text: str) -> None:
        self._add(text, None)

    def value(self, c_type: str, expression: str) -> str:
        """The result of an expression that depends on its operands alone."""
        return self.shared(c_type, f"$0 = {expression};")[0]

    def fresh(self, c_type: str, expression: str) -> str:
        """The result of an expression that must be evaluated here, unless nothing uses it."""
        (name,) = self._new_names(1)
        self._add(f"{c_type} {name} = {expression};", (name,))
        return name

    def shared(self, c_type: str, statement: str, count: int = 1) -> list[str]:
        """As `results`, for a statement that depends on its operands alone."""
        key = c_type + statement
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        names = self._scopes[-1][key] = self.results(c_type, statement, count)
        return names

    def results(self, c_type: str, statement: str, count: int = 1, has_effect: bool = False) -> list[str]:
        """New variables, which the statement sets and calls $0, $1 and so on."""
        names = self._new_names(count)
        if statement.startswith("$0 = ") and statement.count("$") == 1:
            text = f"{c_type} {names[0]}{statement[2:]}"
        else:
            text = f"{c_type} {', '.join(names)}; " + _PLACEHOLDER.sub(lambda match: names[int(match[1])], statement)
        self._add(text, None if has_effect else names)
        return names

    @contextmanager
    def braces(self, opening: str) -> Iterator[None]:
        self.statement(opening + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.statement("}")

    def text(self) -> str:
        used: set[str] = set()
        kept = []
        for text, defined in reversed(self._lines):
            if defined is None or not used.isdisjoint(defined):
                used.update(_NAME.findall(text))
                kept.append(text)
        return "\n".join(reversed(kept))

    def _new_names(self, count: int) -> list[str]:
        self._names += count
        return [f"v{number}" for number in range(self._names - count, self._names)]

    def _add(self, text: str, defined: Sequence[str] | None) -> None:
        self._lines.append(("  " * len(self._scopes) + text, defined))
