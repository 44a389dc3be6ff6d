"""The examples that download a model, on small ones of their own."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support import sampling
from support.libraries import TORCH_DEVICES
from support.quantization import assert_quantized, sample

import lanewise as lw

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_written_checkpoint_reads_back_as_the_format_decodes(tmp_path, capsys):
    pytest.importorskip("huggingface_hub")
    safetensors = pytest.importorskip("safetensors.numpy")
    example = runpy.run_path(str(EXAMPLES / "quantize_checkpoint.py"))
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


@pytest.mark.slow
@pytest.mark.parametrize("place", TORCH_DEVICES)
def test_the_decode_loop_draws_from_the_logits_that_transformers_gives(place):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "decode_step.py"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=2, initializer_range=0.1, **sizes)
    model, prompts = transformers.LlamaForCausalLM(config).to(place), [[5], [7, 8, 9], [1, 2], [4] * 20]
    options = list(example["REQUESTS"].values())
    with torch.inference_mode():
        stepped, looped = (example["Batch"](model, prompts, options) for _ in range(2))
        logits = torch.stack([stepped.step() for _ in range(example["LENGTH"] - 1)], 1)
        example["generate"](looped)
        expected = model(stepped.text[:, :-1]).logits
    assert torch.equal(looped.text, stepped.text)
    assert (logits - expected).norm() < 0.06 * expected.norm()  # an FP8 key or value is up to a sixteenth off
    for request, (prompt, rule) in enumerate(zip(prompts, options)):
        rows = enumerate(logits[request].cpu().numpy())
        drawn = [sampling.token(row, (request << 32) + step, **dict(zip(stepped.options, rule))) for step, row in rows]
        assert stepped.text[request].tolist() == prompt + drawn[len(prompt) - 1 :]
