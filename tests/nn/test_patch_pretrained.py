"""A real model, patched, against itself."""

import copy

import pytest

import lanewise as lw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A kernel that only moves memory can be no faster than a copy, so a copy is the measure of them all."


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture
def models():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    patched = copy.deepcopy(model)
    assert {entry.kind for entry in lw.nn.patch(patched).left} == {"Embedding", "Linear"}
    return model, patched


def test_the_greedy_text_loss_and_gradients_are_the_same(tokenizer, models):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    expected, found = (tokenizer.decode(x.generate(**prompt, max_new_tokens=16, do_sample=False)[0]) for x in models)
    assert found == expected and "Paris" in found

    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    expected, found = (model(tokens, labels=tokens).loss for model in models)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    # In f32, torch's own gradients are up to 1e-3 from those of f64, and the patched model's 2e-5.
    logits = models[0].double()(tokens).logits
    (torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]) + found).backward()
    for theirs, ours in zip(*[model.parameters() for model in models]):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


def test_twenty_steps_of_fine_tuning_follow_torchs_curve(tokenizer, models):
    """Each layer's norms and values are trained, so gradients pass through everything, in half the time of all."""
    halves = tokenizer(TEXT, return_tensors="pt").input_ids.chunk(2, 1)

    def curve(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("norm" in name or "v_proj" in name)
        optimizer = torch.optim.AdamW([x for x in model.train().parameters() if x.requires_grad], 1e-4, fused=True)
        for step in range(20):
            loss = model(halves[step % 2], labels=halves[step % 2]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected, found = (list(curve(model)) for model in models)
    assert found == pytest.approx(expected, abs=1e-3) and found[-1] < found[1] - 1
