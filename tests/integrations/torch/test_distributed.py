"""DTensors and `fully_shard`, in two CPU processes, against one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.mark.slow
@pytest.mark.parametrize("what", ["operations", "training"])
def test_two_processes_agree_with_one(what, tmp_path):
    if what == "training":
        pytest.importorskip("transformers")
    script, loopback = Path(__file__).with_name("two_processes.py"), "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store", what], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
