"""Generates text with a Llama and a paged FP8 cache. Every kernel but the matrix products and attention is Lanewise's.

No step waits for the host, so on a GPU it is captured once as a CUDA graph and then replayed.
It needs `pip install torch transformers`, and downloads the model (270 MB) the first time.
"""

from time import perf_counter

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer

import lanewise as lw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = {  # each prompt with its temperature, top-k, top-p and min-p
    "The fastest way to sort a list is": (0.0, 0, 1.0, 0.0),
    "Once upon a time": (0.8, 50, 0.9, 0.0),
    "A graphics card is": (0.7, 0, 0.9, 0.0),
    "Memory bandwidth": (1.0, 0, 1.0, 0.1),
}
BLOCK_SIZE, BLOCKS_A_REQUEST = 16, 3
LENGTH = BLOCK_SIZE * BLOCKS_A_REQUEST
CACHE_SCALE = 0.25  # the cache holds each key and value divided by this


@lw.fuse
def attention_bias(places, positions):
    return lw.math.where(places <= positions, 0.0, -torch.inf)


@lw.fuse
def advance(positions, seeds, prompt_lengths):
    """Also the new token's place in the text, which is none while a request is still reading its prompt."""
    place = lw.math.index(0) * LENGTH + positions + 1
    return positions + 1, seeds + 1, lw.math.where(positions + 1 < prompt_lengths, -1, place)


class Layer:
    """One of the model's, with the projections that share an input joined, and its two caches."""

    def __init__(self, layer, config, blocks):
        attention, mlp = layer.self_attn, layer.mlp
        self.heads, self.kv_heads, self.eps = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.rms_norm_eps,
        )
        self.norms = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.qkv = lw.concat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight], 0)
        self.gate_up = lw.concat([mlp.gate_proj.weight, mlp.up_proj.weight], 0)
        self.output, self.down = attention.o_proj.weight, mlp.down_proj.weight
        shape = 2, blocks, BLOCK_SIZE, self.kv_heads, attention.head_dim
        self.caches = torch.zeros(shape, dtype=torch.float8_e4m3fn, device=self.qkv.device)

    def attend(self, x, batch, slots, bias):
        qkv = linear(x, self.qkv).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        query_and_key = qkv[:, : -self.kv_heads]
        lw.nn.rope(query_and_key, batch.cos_sin, batch.positions, out=query_and_key)
        query, key, value = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        lw.nn.append_kv(key, value, *self.caches, slots, key_scale=CACHE_SCALE, value_scale=CACHE_SCALE)
        # torch's attention reads neither pages nor FP8, so one pass gathers and widens them. An engine's would.
        pages = lw.reorder(lw.at(self.caches, batch.block_table, 1), src_scale=CACHE_SCALE, dtype=x.dtype)
        keys, values = pages.flatten(2, 3).transpose(2, 3)
        queries = query.unflatten(1, (self.kv_heads, -1))  # those that share a key head stand as its sequence
        return linear(
            lw.reorder(scaled_dot_product_attention(queries, keys, values, bias), "abcd").flatten(1), self.output
        )

    def __call__(self, x, residual, batch, slots, bias):
        x, residual = lw.nn.rms_norm(x, self.norms[0], eps=self.eps, residual=residual)
        x, residual = lw.nn.rms_norm(self.attend(x, batch, slots, bias), self.norms[1], eps=self.eps, residual=residual)
        return linear(lw.nn.gated(*linear(x, self.gate_up).chunk(2, 1)), self.down), residual


class Batch:
    """Requests that advance by a token at each step. All their state is on the model's device."""

    def __init__(self, model, prompts, options):
        self.model, count, device = model, len(prompts), model.device
        self.layers = [Layer(layer, model.config, count * BLOCKS_A_REQUEST) for layer in model.model.layers]
        self.places = torch.arange(LENGTH, device=device)
        angles = self.places[:, None] * model.model.rotary_emb.inv_freq.float()
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        # A request's blocks may lie anywhere in the cache.
        self.block_table = torch.randperm(count * BLOCKS_A_REQUEST, device=device).view(count, -1)
        self.slot_table = self.block_table[:, self.places // BLOCK_SIZE] * BLOCK_SIZE + self.places % BLOCK_SIZE
        self.text = torch.tensor([prompt + [0] * (LENGTH - len(prompt)) for prompt in prompts], device=device)
        self.prompt_lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.positions, self.next_places = (torch.zeros(count, dtype=torch.int64, device=device) for _ in range(2))
        self.seeds = torch.arange(count, device=device) << 32  # a request's number, above a count of its steps
        columns = (torch.tensor(column, device=device) for column in zip(*options))
        self.options = dict(zip(("temperature", "top_k", "top_p", "min_p"), columns))
        self.zeros = torch.zeros(count, model.config.hidden_size, dtype=model.dtype, device=device)

    def step(self):
        """Gives the logits."""
        model, positions = self.model, self.positions[:, None]
        tokens, slots = (lw.take_along_axis(table, positions)[:, 0] for table in (self.text, self.slot_table))
        bias = attention_bias(self.places, positions, dtype=model.dtype)[:, None, None]
        x, residual = lw.take(model.model.embed_tokens.weight, tokens), self.zeros
        for layer in self.layers:
            x, residual = layer(x, residual, self, slots, bias)
        x, _ = lw.nn.rms_norm(x, model.model.norm.weight, eps=model.config.rms_norm_eps, residual=residual)
        logits = linear(x, model.lm_head.weight)
        drawn = lw.nn.sample(logits, self.seeds, **self.options)
        advance(self.positions, self.seeds, self.prompt_lengths, out=(self.positions, self.seeds, self.next_places))
        lw.put(self.text.view(-1), self.next_places, drawn, masked=True)
        return logits


def generate(batch):
    """Fills the text, and gives the seconds that a step takes. The first one compiles the kernels."""
    step, steps = batch.step, LENGTH - 2
    step()
    if batch.text.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    start = perf_counter()
    for _ in range(steps):
        step()
    batch.text.cpu()  # waits for a GPU
    return (perf_counter() - start) / steps


@torch.inference_mode()
def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device, dtype)
    batch = Batch(model, tokenizer(list(REQUESTS)).input_ids, REQUESTS.values())
    seconds = generate(batch)
    for line in tokenizer.batch_decode(batch.text):
        print(repr(line))
    print(f"{seconds * 1e3:.2f} ms a step for {len(REQUESTS)} requests on {device}")


if __name__ == "__main__":
    main()
