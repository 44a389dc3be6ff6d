"""Redraws the docs' plots and rewrites the tables of docs/performance.md: `python tools/figures.py FOLDER`.

A table stands between `<!-- KIND RUN ... -->` and `<!-- end -->`. KIND is a function below, and each RUN is one that
`tools/measure.py` left in the folder. `RUN:FAMILY` takes one family of its rows. What has no run there stays as it is.
"""

import re
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from lanewise.bench.plots import draw
from lanewise.bench.report import PEER_NAMES, Report, Table, nine_in_ten, rounded

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PLOTS = PAGE.parent / "plots"
PLOTTED_RUNS = ("gpu-named", "gpu-sweep", "gpu-lengths", "cpu-lengths")
SHORT_TYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "s"}


def _peer_name(name):
    return PEER_NAMES.get(name.split()[0], name)


def _fastest(times, unit):
    name = min(times, key=times.get, default=None)
    return f"{_peer_name(name)} {rounded(times[name] / unit)}" if name else ""


def rows(report):
    """Each row's times: in milliseconds on a CPU, and in microseconds on a GPU."""
    unit = 1000 if report.about["device"] == "cpu" else 1
    header = ["id", "Work", "Input", "Lanewise", "Copy", "x copy", "torch", "Best peer", "x best peer", "Target"]
    has_others, lines = any(row.others for row in report.rows), []
    for row in report.rows:
        first, *more = re.sub("|".join(SHORT_TYPES), lambda match: SHORT_TYPES[match[0]], row.inputs).split(", ")
        inputs = f"{first} and {len(more)} more" if more else first
        times = [rounded(time / unit) for time in (row.time, row.copy)]
        torch = rounded(row.peers["torch"] / unit) if "torch" in row.peers else ""
        ratios = [f"{row.copies:.2f}", torch, _fastest(row.peers, unit), f"{row.faster:.2f}"]
        verdict = row.verdict.replace("MISS", "**missed**")
        lines.append([row.id, row.title, inputs, *times, *ratios, verdict, *[_fastest(row.others, unit)] * has_others])
    return [*header, *["Beside them"] * has_others], lines


def ratios(report):
    """A column for each row."""
    against_copy = ["x copy", *(f"{row.copies:.1f}" for row in report.rows)]
    against_peer = ["x best peer", *(f"{row.faster:.1f}" for row in report.rows)]
    return ["id", *(row.id for row in report.rows)], [against_copy, against_peer]


def spread(*reports):
    """How each family's ratios are distributed."""
    header = ["Problems", "Count", "x copy: median", "nine in ten", "worst", "x best peer: median", "worst"]
    lines = []
    for report in reports:
        for family, members in report.families().items():
            copies, faster = sorted(row.copies for row in members), sorted(row.faster for row in members if row.faster)
            figures = median(copies), nine_in_ten(copies), copies[-1], median(faster), faster[0]
            title = family if family.startswith(("sweep", "small")) else f"neighbours: {family}"
            missed = sum(row.verdict == "MISS" for row in members)
            lines.append([title.capitalize(), str(len(members)), *(f"{each:.2f}" for each in figures), str(missed)])
    return [*header, "Musts missed"], lines


def costs(report):
    """The figures that are no kernel's time."""
    (table,) = report.tables()
    lines = [[*cells, verdict.replace("MISS", "**missed**")] for *cells, verdict in table.lines]
    return ["", "Measured", "Must", "Goal", "Target"], lines


def _path(run):
    return Path(sys.argv[1], f"{run.partition(':')[0]}.json")


def _load(run):
    report, family = Report.load(_path(run)), run.partition(":")[2]
    report.rows = [row for row in report.rows if family in ("", row.family)]
    return report


def _filled(match):
    kind, *runs = match[1].split()
    if not all(_path(run).exists() for run in runs):
        print(f"kept the table of {' '.join(runs)}")
        return match[0]
    make = {each.__name__: each for each in (rows, ratios, spread, costs)}[kind]
    return f"<!-- {match[1]} -->\n\n{Table('', *make(*map(_load, runs))).markdown()}\n\n<!-- end -->"


def _redraw(run):
    """Of a run's plots, only those that the docs show."""
    with TemporaryDirectory() as folder:
        for path in draw(_load(run), Path(folder)):
            if (PLOTS / path.name).exists():
                (PLOTS / path.name).write_bytes(path.read_bytes())


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"<!-- (.*?) -->\n.*?<!-- end -->", _filled, PAGE.read_text(), flags=re.DOTALL))
    for run in PLOTTED_RUNS:
        if _path(run).exists():
            _redraw(run)
