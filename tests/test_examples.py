"""The examples that download a model, on small ones of their own."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import sampling
from support.libraries import TORCH_DEVICES

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_only_convolutions_are_repacked(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "repack_checkpoint.py"))
    mask = np.tril(np.ones((1, 1, 8, 8), np.float32))
    others = {"h.0.attn.bias": mask, "h.0.attn.mask": mask > 0, "pos_embed": mask}
    weight = np.random.default_rng(0).standard_normal((8, 3, 3, 3)).astype(ml_dtypes.bfloat16)
    save_file(others | {"conv.weight": weight}, tmp_path / "both.safetensors")
    example["main"](str(tmp_path / "both.safetensors"))
    assert "1 convolutions of 1 shapes" in capsys.readouterr().out
    save_file(others, tmp_path / "masks.safetensors")
    with pytest.raises(SystemExit, match="no convolutions"):
        example["main"](str(tmp_path / "masks.safetensors"))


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
