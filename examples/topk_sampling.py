"""Continues a few prompts with GPT-2 by top-k sampling, and checks every step's candidates against torch.topk.

It needs `pip install torch transformers`, and downloads the model (550 MB) the first time.
"""

from timeit import repeat

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lanewise as lw

MODEL = "openai-community/gpt2"
PROMPTS = ["The fastest way to sort a list is", "Once upon a time", "A graphics card is", "Memory bandwidth"]
CANDIDATES, STEPS = 50, 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sample(logits):
    """One token for each row."""
    values, tokens = lw.topk(logits, CANDIDATES)
    # torch.topk breaks ties as it pleases, so the tokens are compared with its stable sort.
    assert torch.equal(values, torch.topk(logits, CANDIDATES).values)
    assert torch.equal(tokens, torch.argsort(logits, descending=True, stable=True)[:, :CANDIDATES])
    return tokens.gather(1, torch.multinomial(values.softmax(1), 1))


def microseconds(topk, logits):
    def twenty_calls():
        for _ in range(20):
            values, _ = topk(logits, CANDIDATES)
        values.cpu()  # waits for a GPU

    return min(repeat(twenty_calls, number=1, repeat=5)) / 20 * 1e6


@torch.inference_mode()
def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE)
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(DEVICE)
    text, mask = batch.input_ids, batch.attention_mask
    torch.manual_seed(0)
    for _ in range(STEPS):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(text, attention_mask=mask, position_ids=positions).logits[:, -1]  # a view, read where it lies
        tokens = sample(logits)
        text, mask = torch.cat([text, tokens], 1), torch.cat([mask, torch.ones_like(tokens)], 1)

    for line in tokenizer.batch_decode(text, skip_special_tokens=True):
        print(repr(line))
    print(f"All {STEPS} steps equal torch's. Top {CANDIDATES} of {tuple(logits.shape)} logits on {DEVICE}:")
    print(f"lw.topk {microseconds(lw.topk, logits):.0f} us, torch.topk {microseconds(torch.topk, logits):.0f} us")


if __name__ == "__main__":
    main()
