"""Draws a report: a picture for each family of rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from lanewise.bench.report import PEER_NAMES, Report, Row

_OURS = "#c2410c"
_PEER_MARKS = "os^vDP"
_PEER_COLOURS = ("#2563eb", "#059669", "#7c3aed", "#64748b", "#0891b2", "#a16207")


def _series(rows: Sequence[Row]) -> dict[str, list[float]]:
    """Each contender's times over the copy's, NaN where it did not run."""
    series = {"Lanewise": [row.copies or float("nan") for row in rows]}
    for number, row in enumerate(rows):
        for name, time in (row.peers | row.others).items():
            # A library that has several ways shows its best.
            ratios = series.setdefault(PEER_NAMES.get(name.split()[0], name), [float("nan")] * len(rows))
            ratios[number] = float(np.fmin(ratios[number], time / (row.copy or 1)))
    return series


def _draw_rows(axes: Axes, rows: Sequence[Row]) -> None:
    (ours, ratios), *peers = _series(rows).items()
    labels = [f"{row.id}  {row.title}" for row in rows]
    axes.scatter(ratios, labels, label=ours, color=_OURS, s=60, zorder=3)
    for (name, ratios), mark, colour in zip(peers, _PEER_MARKS, _PEER_COLOURS):
        axes.scatter(ratios, labels, label=name, marker=mark, facecolors="none", edgecolors=colour, s=30)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    _scale_by_copies(axes)


def _draw_distribution(axes: Axes, rows: Sequence[Row]) -> None:
    for (name, ratios), colour in zip(_series(rows).items(), (_OURS, *_PEER_COLOURS)):
        axes.ecdf([ratio for ratio in ratios if ratio > 0], label=name, color=colour)
    axes.set_ylabel(f"share of {len(rows)} problems")
    _scale_by_copies(axes)


def _draw_lengths(axes: Axes, rows: Sequence[Row]) -> None:
    """A row's id holds its length, and each key is 4 bytes read and 4 written."""
    lengths, copied = [int(row.id[1:]) for row in rows], [row.bytes / 8 / (row.copy or 1) * 1e6 for row in rows]
    for (name, ratios), colour in zip(_series(rows).items(), (_OURS, *_PEER_COLOURS)):
        speeds = [speed / ratio for speed, ratio in zip(copied, ratios)]
        axes.loglog(lengths, speeds, "o-", label=name, color=colour, markersize=3)
    axes.loglog(lengths, copied, label="a copy", color="black", linewidth=0.8)
    axes.set(xlabel="row length", ylabel="f32 keys sorted per second")


def _scale_by_copies(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("time over a copy's (less is better)")


def draw(report: Report, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for family, every_row in report.families().items():
        if not (rows := [row for row in every_row if row.copies]):
            continue
        draw_kind = {"sweep": _draw_distribution, "lengths": _draw_lengths}.get(family.split()[0], _draw_rows)
        figure = Figure((8, 1.5 + 0.22 * len(rows) if draw_kind is _draw_rows else 4), layout="constrained")
        axes = figure.subplots()
        draw_kind(axes, rows)
        axes.grid(alpha=0.25)
        axes.set_title(f"{family}: {report.about['hardware']}")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
        name = re.sub(r"\W+", "-", f"{report.about['device'].partition(':')[0]} {family}")
        paths.append(folder / f"{name}.svg")
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lanewise"}):
            figure.savefig(paths[-1], metadata={"Date": None})
    return paths
