"""A patched model against the same model unpatched."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
from support.libraries import TORCH_DEVICES

import lanewise as lw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn, assert_close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # for names that older releases need

FAMILIES = ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma"]
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
WINDOWS = {
    "Mistral": {"sliding_window": 5},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
}


@pytest.fixture(params=TORCH_DEVICES)
def place(request):
    return request.param


def tiny(family="Llama", place="cpu", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | WINDOWS.get(family, {}) | options)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            nn.init.uniform_(parameter, 0.5, 1.5)
    return model.to(place)


def with_patched(model):
    patched = copy.deepcopy(model)
    lw.nn.patch(patched)
    return model, patched


def batch(place="cpu"):
    """The first sequence is padded on the left."""
    tokens = torch.randint(1, 96, (2, 8), generator=torch.Generator().manual_seed(1)).to(place)
    tokens[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def step(model, autocast=False, **options):
    given = batch(model.device)
    labels = given["input_ids"].masked_fill(given["attention_mask"].roll(1, 1) == 0, -100)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        result = model(**given, labels=labels, use_cache=False, **options)
    names, parameters = zip(*model.named_parameters())
    model.zero_grad()
    result.loss.backward()
    return {"loss": result.loss, "logits": result.logits[:, 2:], **{n: x.grad for n, x in zip(names, parameters)}}


def launches(call):
    before = lw.stats().launches
    call()
    return lw.stats().launches - before


def errors(results, exact):
    return torch.stack(
        [(results[name].float() - x).norm() / x.norm() for name, x in exact.items() if "k_proj.bias" not in name]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_the_same(place, family):
    model, patched = with_patched(tiny(family, place))
    assert_close(step(patched), step(model), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_is_the_same(place, family, cache):
    options = {"cache_implementation": cache, "disable_compile": True, "output_logits": True}
    expected, found = (
        model.eval().generate(**batch(place), max_new_tokens=4, return_dict_in_generate=True, **options)
        for model in with_patched(tiny(family, place))
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_of_a_known_model_is_replaced_but_its_matrices(family):
    report = lw.nn.patch(tiny(family))
    kinds = {f"{family}{kind}" for kind in ("RMSNorm", "MLP", "Attention", "DecoderLayer", "RotaryEmbedding")}
    assert {entry.kind for entry in report.replaced} == {*kinds, "loss"}
    assert {entry.name.split(".")[-1].split("_")[-1] for entry in report.left} == {"tokens", "proj", "head"}
    assert f"2 x {family}MLP: gated (model.layers.0.mlp, model.layers.1.mlp)" in str(report)


@torch.no_grad()
def test_a_decode_step_takes_few_launches_and_a_full_cache_is_an_error():
    _, patched = with_patched(tiny().eval())
    cache, tokens = transformers.StaticCache(config=patched.config, max_cache_len=9), batch()["input_ids"]
    patched(tokens, past_key_values=cache)
    assert launches(lambda: patched(tokens[:, :1], past_key_values=cache)) <= 2 * 6 + 2  # one checks the place
    with pytest.raises(IndexError):
        patched(tokens[:, :1], past_key_values=cache)


@pytest.mark.parametrize(("family", "autocast"), [("Llama", False), ("Qwen3", True)])
def test_in_bf16_it_is_as_near_to_f32_as_torch(place, family, autocast):
    model = tiny(family, place).bfloat16().float()
    exact = step(model)
    expected, found = (step(each, autocast) for each in with_patched(model if autocast else model.bfloat16()))
    assert [x.dtype for x in found.values()] == [x.dtype for x in expected.values()]
    assert errors(found, exact).mean() < 1.2 * errors(expected, exact).mean()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_still_runs_each_layer_again(place, is_reentrant):
    model, patched = with_patched(tiny("Llama", place))
    patched.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    calls = []
    patched.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(step(patched), step(model), rtol=1e-4, atol=1e-5)
    assert len(calls) == 2


@pytest.mark.parametrize("options", [{"num_items_in_batch": torch.tensor(7)}, {"shift_labels": batch()["input_ids"]}])
def test_the_loss_takes_a_trainers_options(options):
    model, patched = with_patched(tiny())
    assert_close(step(patched, **options), step(model, **options), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["", "post_attention_layernorm", "mlp", "mlp.act_fn", "mlp.down_proj", "self_attn.q_proj"]
)
@torch.no_grad()
def test_hooks_see_and_change_what_they_did(name):
    def outcome(model):
        seen = []
        module = model.model.layers[0].get_submodule(name)
        module.register_forward_hook(lambda _, given, result: seen.append((given, result)) or result * 2)
        return seen, model(**batch(), output_hidden_states=True).hidden_states

    expected, found = map(outcome, with_patched(tiny()))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_state_and_other_models_stay_as_they_were():
    model, other = tiny(), tiny()
    modules, parameters, state = list(model.modules()), list(model.parameters()), copy.deepcopy(model.state_dict())
    assert lw.nn.patch(model) == lw.nn.patch(model)
    assert list(model.modules()) == modules and all(a is b for a, b in zip(model.parameters(), parameters))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert repr(model) == repr(other)
    assert launches(lambda: step(model)) > 0 == launches(lambda: step(other)) == launches(lambda: step(tiny()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_parameters(duplicate):
    model, patched = with_patched(tiny())
    second = duplicate(patched)
    count = launches(lambda: step(patched))
    for parameter in patched.parameters():
        nn.init.zeros_(parameter)
    assert_close(step(second), step(model), rtol=1e-4, atol=1e-5)
    assert launches(lambda: step(second)) == count


def test_a_patched_module_is_freed_without_the_collector():
    gc.disable()
    try:
        norm = nn.LayerNorm(4)
        lw.nn.patch(norm)
        reference = weakref.ref(norm)
        del norm
        assert reference() is None
    finally:
        gc.enable()


def test_what_is_not_recognised_exactly_is_left(monkeypatch):
    home = transformers.models.llama.modeling_llama
    model = tiny(hidden_act="relu2", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    model.model.norm = type("LlamaRMSNorm", (home.LlamaRMSNorm,), {})(64)
    model.model.layers[0].input_layernorm.forward = lambda x: x
    model.loss_function = lambda logits, **_: logits.square().mean()
    monkeypatch.setattr(home, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    monkeypatch.setattr(home.LlamaDecoderLayer, "forward", lambda self, x, **_: self.mlp(self.input_layernorm(x)))
    expected = model(**batch(), labels=batch()["input_ids"]).loss
    report = lw.nn.patch(model)
    assert [entry.name.split(".", 2)[2] for entry in report.replaced] == [
        "0.post_attention_layernorm",
        "1.input_layernorm",
        "1.post_attention_layernorm",
    ]
    assert "does not know ReLUSquaredActivation" in str(report)
    assert_close(model(**batch(), labels=batch()["input_ids"]).loss, expected)


NORMS = {
    "layer": lambda: nn.LayerNorm(64),
    "two axes": lambda: nn.LayerNorm((3, 64), bias=False),
    "rms": lambda: nn.RMSNorm(64),
    "bare": lambda: nn.RMSNorm(64, 1e-3, elementwise_affine=False),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_torchs_norms(place, name, autocast):
    torch.manual_seed(0)
    norm = NORMS[name]().to(place)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(2, 3, 64, device=place).mul(1e-3).to(torch.bfloat16 if autocast else torch.float32).requires_grad_()

    def outcome(module):
        with torch.autocast(place, torch.bfloat16, enabled=autocast):
            y = module(x)
        return y, torch.autograd.grad(y, [x, *module.parameters()], torch.linspace(-1e-3, 1e-3, 384).view_as(y).to(y))

    norm, patched = with_patched(norm)
    assert_close(outcome(patched), outcome(norm), **{"rtol": 2e-2, "atol": 2e-2} if autocast else {})
    assert launches(lambda: patched(x.float())) == 1


def test_what_lanewise_refuses_runs_as_it_did():
    norm, patched = with_patched(nn.LayerNorm(64))
    x = torch.randn(3, 64)
    assert_close(torch.vmap(patched)(x), norm(x))
    assert_close(torch.func.jvp(patched, (x,), (x.cos(),)), torch.func.jvp(norm, (x,), (x.cos(),)))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched(x[:, :5])
    assert patched.to("meta")(x.to("meta")).shape == x.shape
    with pytest.raises(lw.ArgumentError, match="Module, not dict"):
        lw.nn.patch({})


@pytest.mark.slow
def test_a_patched_model_compiles_as_one_graph():
    model, patched = with_patched(tiny("Qwen3"))
    assert_close(step(torch.compile(patched, backend="eager", fullgraph=True))["loss"], step(model)["loss"])


@pytest.mark.slow
def test_patching_torchs_norms_needs_no_transformers():
    code = (
        "import sys, lanewise as lw; lw.nn.rms_norm; assert 'torch' not in sys.modules; import torch; "
        "assert lw.nn.patch(torch.nn.LayerNorm(4)).replaced and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_never_waits_for_the_device(family):
    _, patched = with_patched(tiny(family, "cuda", sliding_window=None))
    tokens, mask = batch("cuda")["input_ids"], torch.ones(1, 1, 8, 8, dtype=torch.bool, device="cuda").tril()
    patched(tokens, mask, labels=tokens).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        patched(tokens, mask, labels=tokens).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_hooks_fire_in_the_order_that_they_did():
    def order(model):
        seen = []
        for name, module in model.named_modules():
            module.register_forward_hook(lambda *_, name=name: seen.append(name))
        model(**batch())
        return seen

    expected, found = map(order, with_patched(tiny()))
    assert found == expected
