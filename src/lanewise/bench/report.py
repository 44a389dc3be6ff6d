"""A run's figures, as JSON and as tables. Reading one needs no torch."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

FAULTS = ("WRONG", "ERROR")
PEER_NAMES = {
    "compile": "torch.compile",
    "jax": "JAX",
    "cupy": "CuPy",
    "numpy": "NumPy",
    "cub": "CUB",
    "cutensor": "cuTENSOR",
    "flashinfer": "FlashInfer",
    "liger": "Liger",
    "onednn": "oneDNN",
}


@dataclass
class Row:
    """One job's times in microseconds. The verdict is goal, must, MISS, no peer, WRONG or ERROR."""

    id: str
    title: str
    family: str
    inputs: str
    must: str
    goal: str
    verdict: str = ""
    bytes: int = 0
    time: float | None = None  # of a plan with `out=`
    plain: float | None = None
    host: float | None = None  # of enqueueing, where `time` is a graph's
    copy: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    others: dict[str, float] = field(default_factory=dict)  # rivals that the targets are not set against
    plan: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def copies(self) -> float | None:
        return self.time / self.copy if self.time and self.copy else None

    @property
    def faster(self) -> float | None:
        """The speed against the best peer."""
        return min(self.peers.values()) / self.time if self.time and self.peers else None

    def __str__(self) -> str:
        return " | ".join([*_cells(self), *self.notes])


class Cost(NamedTuple):
    """A figure that is no kernel's time. Less is better."""

    title: str
    unit: str
    value: float
    must: float
    goal: float
    family: str = "The cost of a call"

    @property
    def verdict(self) -> str:
        return "goal" if self.value <= self.goal else "must" if self.value <= self.must else "MISS"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    footer: str = ""

    def markdown(self) -> str:
        lines = ["| " + " | ".join(line) + " |" for line in (self.header, ["---"] * len(self.header), *self.lines)]
        return "\n\n".join(filter(None, [self.title and f"### {self.title}", "\n".join(lines), self.footer]))


@dataclass
class Report:
    about: dict[str, str]  # the command, the hardware and the versions
    rows: list[Row] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    models: list[Table] = field(default_factory=list)  # a whole model's figures, with a line for each way to run it

    def save(self, path: str | Path) -> None:
        fields = {**asdict(self), "costs": [cost._asdict() for cost in self.costs]}
        Path(path).write_text(json.dumps(fields, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | Path) -> Report:
        fields = json.loads(Path(path).read_text())
        rows, costs = [Row(**row) for row in fields["rows"]], [Cost(**cost) for cost in fields["costs"]]
        return cls(fields["about"], rows, costs, [Table(*table) for table in fields.get("models", ())])

    def families(self) -> dict[str, list[Row]]:
        return {row.family: [each for each in self.rows if each.family == row.family] for row in self.rows}

    def tables(self) -> list[Table]:
        tables = [_table(family, rows) for family, rows in self.families().items()] + self.models
        for family in dict.fromkeys(cost.family for cost in self.costs):
            lines = [
                [cost.title, *(f"{rounded(x)} {cost.unit}" for x in (cost.value, cost.must, cost.goal)), cost.verdict]
                for cost in self.costs
                if cost.family == family
            ]
            tables.append(Table(family, ("", "measured", "must", "goal", "verdict"), lines))
        return tables

    def notes(self) -> list[str]:
        return [f"{row.id}: {note}" for row in self.rows for note in row.notes]

    def markdown(self) -> str:
        about = "; ".join(f"{name}: {value}" for name, value in self.about.items())
        return "\n\n".join([about, *(table.markdown() for table in self.tables()), *self.notes()]) + "\n"


_HEADER = ("id", "work", "Lanewise", "plain call", "copy", "x copy", "peers", "x best peer", "must", "verdict")
_WORST = 12


def rounded(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _by_speed(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {rounded(times[name])}" for name in sorted(times, key=times.__getitem__))


def _cells(row: Row) -> list[str]:
    time = rounded(row.time) + (f" (host {rounded(row.host)})" if row.host else "")
    peers = _by_speed(row.peers) + (f" ({_by_speed(row.others)})" if row.others else "")
    copies, faster = ("" if ratio is None else f"{ratio:.2f}" for ratio in (row.copies, row.faster))
    work = f"{row.title}: {row.inputs}"
    return [row.id, work, time, rounded(row.plain), rounded(row.copy), copies, peers, faster, row.must, row.verdict]


def _table(family: str, rows: list[Row]) -> Table:
    title, shown = f"{family}, in microseconds", rows
    if family.startswith("sweep") and len(rows) > 2 * _WORST:
        by_copy = sorted(rows, key=lambda row: -(row.copies or 0))[:_WORST]
        by_peer = sorted(rows, key=lambda row: row.faster or float("inf"))[:_WORST]
        title += ": the worst against the copy, and then against the best peer"
        shown = list({row.id: row for row in (*(r for r in rows if r.verdict in FAULTS), *by_copy, *by_peer)}.values())
    return Table(title, _HEADER, [_cells(row) for row in shown], summary(rows))


def summary(rows: Sequence[Row]) -> str:
    verdicts = [row.verdict for row in rows]
    parts = [f"{len(rows)} rows: " + ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts))]
    if copies := _present(row.copies for row in rows):
        parts.append(
            f"Times a copy: geometric mean {geometric_mean(copies):.2f}, median {median(copies):.2f}, "
            f"nine in ten within {nine_in_ten(copies):.2f}, worst {copies[-1]:.2f}"
        )
    if faster := _present(row.faster for row in rows):
        parts.append(f"Speed against the best peer: geometric mean {geometric_mean(faster):.2f}, worst {faster[0]:.2f}")
    return ". ".join(parts) + "."


def nine_in_ten(ordered: Sequence[float]) -> float:
    return ordered[(9 * len(ordered) - 1) // 10]


def _present(ratios: Iterable[float | None]) -> list[float]:
    return sorted(ratio for ratio in ratios if ratio is not None)
