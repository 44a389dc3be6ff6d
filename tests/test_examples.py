"""examples/quantize_checkpoint.py, on a checkpoint of its own."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support.quantization import assert_quantized, sample

import lanewise as lw


def test_the_written_checkpoint_reads_back_as_the_format_decodes(tmp_path, capsys):
    pytest.importorskip("huggingface_hub")
    safetensors = pytest.importorskip("safetensors.numpy")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "quantize_checkpoint.py"))
    tensors = {"weight": sample((20, 96)), "bias": sample((96,), "float32")}
    safetensors.save_file(tensors, tmp_path / "in.safetensors")
    with lw.use("interpreter"):
        example["main"](str(tmp_path / "in.safetensors"), tmp_path / "out.safetensors", "nvfp4")
        expected = assert_quantized(lw.quantize(tensors["weight"], "nvfp4"), tensors["weight"])
        with safetensors.safe_open(tmp_path / "out.safetensors", "numpy") as file:
            np.testing.assert_array_equal(example["read_matrix"](file, "weight"), expected)
            np.testing.assert_array_equal(file.get_tensor("bias"), tensors["bias"])
    assert (
        f"{np.linalg.norm(expected - tensors['weight']) / np.linalg.norm(tensors['weight'].astype(float)):.2%}"
        in capsys.readouterr().out
    )
    with pytest.raises(SystemExit, match="new file"):
        example["main"](str(tmp_path / "in.safetensors"), tmp_path / "in.safetensors")
