"""Lists the benchmark's problems whose generated work differs between two commits. Needs no GPU.

Each problem is planned at full size for each device, at both commits, and then looked at only as closely as needed:

1. If every launch has the same source, grid, shared memory and arguments, the work is the same.
2. If only sources differ, they are compiled. Equal machine code is the same work, so renaming changes nothing.
3. What still differs is listed with its registers and spills, and with the interpreter's traffic on a smaller problem.

A child process that imports the commit's own package answers each question (see compare_worker.py), and the answers
are kept on disk. Exits with 1 if any work differs.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from lanewise.bench.workloads import is_chosen

ROOT = Path(__file__).resolve().parent.parent
WORKER = Path(__file__).with_name("compare_worker.py")
DEVICES = ("h100", "cpu", "intel")
DEPTHS = ("source", "code", "traffic")


def files_of(revision):
    """The package's files at a commit, or in the working tree if there is no revision."""
    if revision is None:
        paths = [path for path in (ROOT / "src/lanewise").rglob("*") if "__pycache__" not in path.parts]
        return {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths if path.is_file()}
    archive = subprocess.run(["git", "archive", revision, "src/lanewise"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"cannot read the commit {revision!r}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


class Version:
    """One version of the package. Its answers are filed by content, so a commit finds those of its working tree."""

    def __init__(self, revision, cache):
        self._files, self._cache = files_of(revision), cache
        digest = sha256(repr(sorted(self._files.items())).encode() + WORKER.read_bytes()).hexdigest()
        self._answers_path = cache / f"{digest[:24]}.jsonl"
        lines = self._answers_path.read_text().splitlines() if self._answers_path.exists() else []
        self._answers = dict(map(json.loads, lines))

    @cached_property
    def _worker(self):
        """It runs on a copy of the files, so the working tree may be edited meanwhile."""
        self._folder = tempfile.TemporaryDirectory()
        for name, content in self._files.items():
            path = Path(self._folder.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        environment = {**os.environ, "PYTHONPATH": str(Path(self._folder.name, "src"))}
        command = [sys.executable, WORKER, self._cache]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)

    def ask(self, *question):
        """What a function of the worker gives: its name, and then its arguments."""
        key = json.dumps(question)
        if key not in self._answers:
            print(key, file=self._worker.stdin, flush=True)
            if not (line := self._worker.stdout.readline()):
                sys.exit(f"the worker stopped at {key}")
            self._answers[key] = json.loads(line)
            with self._answers_path.open("a") as file:
                file.write(json.dumps([key, self._answers[key]]) + "\n")
        return self._answers[key]


def changes(before, after):
    """The figures that differ, in words."""
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [f"{name} {before.get(name)} -> {after.get(name)}" for name in names]


def launch_changes(before, after):
    """Digests say only that something differs."""
    digests = [f"other {name}" for name in ("source", "code", "arguments") if before.get(name) != after.get(name)]
    return digests + changes(before["figures"], after["figures"])


def with_code(launch, compiled):
    """The launch, known by its machine code in place of its source."""
    figures = {**launch["figures"], **compiled["figures"]}
    return {**launch, "source": None, "code": compiled["code"], "figures": figures}


def differences(versions, problem, depth):
    """A verdict on one problem, and the lines that explain it."""
    plans = [version.ask("plan", *problem) for version in versions]
    if errors := [f"{side}: {plan['error']}" for side, plan in zip(("before", "after"), plans) if "error" in plan]:
        is_same = plans[0] == plans[1]
        return ("refused by both", []) if is_same else ("different", errors)
    before, after = (plan["launches"] for plan in plans)
    lines = changes(*({"launches": len(plan["launches"]), "scratch bytes": plan["scratch"]} for plan in plans))
    verdict = "same source"
    for index, pair in enumerate(zip(before, after)):
        if pair[0]["source"] != pair[1]["source"] and depth != "source":
            verdict = "same machine code"
            pair = [
                with_code(one, version.ask("machine_code", *problem, index)) for one, version in zip(pair, versions)
            ]
        if found := launch_changes(*pair):
            kept = [f"{name} {n}" for name, n in pair[0]["figures"].items() if pair[1]["figures"].get(name) == n]
            names = " -> ".join(dict.fromkeys(launch["kernel"] for launch in pair))
            lines.append(f"launch {index + 1}, {names}: {', '.join(found)} (unchanged: {', '.join(kept) or 'nothing'})")
    if not lines:
        return verdict, []
    if depth == "traffic":
        counts = [version.ask("traffic", *problem) for version in versions]
        inputs = counts[1].get("inputs", "a smaller problem")
        lines.append(f"traffic on {inputs}: {', '.join(changes(*counts)) or counts[1].get('error', 'the same')}")
    return "different", lines


def chosen_problems(versions, device, options):
    """The titles by id. A problem that only one version has cannot be compared."""
    before, after = (version.ask("problems", device, options.random) for version in versions)
    return {
        id: title
        for id, (family, title) in after.items()
        if id in before
        and (not options.only or is_chosen(id, options.only))
        and (not options.family or any(word in family for word in options.family))
    }


def bench_commands(device, ids, seed):
    """`lanewise bench` takes the sweep and the small sizes apart from the named workloads."""
    flags = {"W": " --sweep", "Z": " --small"}
    runs = {}
    for id in ids:
        runs.setdefault(flags.get(id[0], ""), []).append(id)
    start = f"lanewise bench --device {'cuda' if device == 'h100' else device}"
    start += "" if seed is None else f" --random {seed}"
    return [f"{start}{flag} --only {','.join(chosen)}" for flag, chosen in runs.items()]


def compare(versions, device, options):
    """Print the device's report. Gives the number of problems whose work differs."""
    problems, verdicts = chosen_problems(versions, device, options), {}
    for id, title in problems.items():
        verdicts[id], lines = differences(versions, (device, options.random, id), options.depth)
        if lines:
            print(f"{device} {id}, {title}", *lines, sep="\n    ", flush=True)
    counts = "".join(f", {count} {verdict}" for verdict, count in Counter(verdicts.values()).items())
    print(f"{device}: {len(problems)} problems{counts}", flush=True)
    changed = [id for id, verdict in verdicts.items() if verdict == "different"]
    if device != "intel":  # the benchmark keeps no arrays on an OpenCL device
        for command in bench_commands(device, changed, options.random):
            print(f"    {command}")
    return len(changed)


def parse_options():
    def names(text):
        return text.replace(",", " ").split()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit (HEAD)")
    parser.add_argument("after", nargs="?", help="a commit (the working tree)")
    parser.add_argument("--device", type=names, default=DEVICES, help=f"some of {','.join(DEVICES)}")
    parser.add_argument("--only", type=names, help="ids or their letters, such as R,C3,W17")
    parser.add_argument("--family", type=names, help="words of the families' names, such as maps,quantize,sort,views")
    parser.add_argument("--random", type=int, metavar="SEED", help="neighbouring sizes, and another sweep")
    parser.add_argument("--depth", choices=DEPTHS, default="traffic", help="the last step to take")
    default_cache = os.environ.get("LANEWISE_COMPARE_DIR", ROOT / "build/compare")
    parser.add_argument("--cache", type=Path, default=default_cache, help="LANEWISE_COMPARE_DIR, or build/compare")
    options = parser.parse_args()
    if unknown := set(options.device) - set(DEVICES):
        parser.error(f"there is no device {min(unknown)!r}; there are {', '.join(DEVICES)}")
    return options


def main():
    options = parse_options()
    options.cache.mkdir(parents=True, exist_ok=True)
    versions = [Version(revision, options.cache) for revision in (options.before, options.after)]
    if not any(chosen_problems(versions, device, options) for device in options.device):
        sys.exit("no problem of the benchmark has these ids and families on these devices")
    sys.exit(int(sum(compare(versions, device, options) for device in options.device) > 0))


if __name__ == "__main__":
    main()
