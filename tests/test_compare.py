"""The tool that compares the work of two versions."""

import runpy
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("cuda.bindings")
tool = runpy.run_path(Path(__file__).parent.parent / "tools/compare.py")


@pytest.mark.slow
def test_a_renamed_kernel_is_the_same_work_and_a_retuned_one_is_not(tmp_path):
    files = tool["files_of"](None)
    edited = dict(files)
    for name, old, new in [
        ("copy/gpu/kernel.py", b'building("map"', b'building("renamed"'),
        ("concat/gpu/tuning.py", b"\nTHREADS = ", b"\nTHREADS = 64  # "),
    ]:
        path = f"src/lanewise/kernels/{name}"
        assert old in files[path]
        edited[path] = files[path].replace(old, new)
    with mock.patch.dict(tool["Version"].__init__.__globals__, files_of=lambda given: given):
        versions = [tool["Version"](each, tmp_path) for each in (files, edited)]

    def compared(device, id):
        return tool["differences"](versions, (device, None, id), "code")

    assert compared("cpu", "H1") == ("same source", [])
    assert compared("h100", "R1") == ("same machine code", [])
    verdict, (line,) = compared("h100", "C1")
    assert verdict == "different" and "-> 64" in line and "registers" in line
