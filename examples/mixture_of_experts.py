"""A mixture-of-experts layer with DeepSeek-V3's routing, in which all but the matrix products is Lanewise's.

The weights are random. The result and its gradients are checked against running every expert on every token.
It runs on a GPU if torch has one.
"""

import torch

import lanewise as lw

WIDTH, HIDDEN, EXPERTS, CHOSEN = 128, 64, 16, 4
ROUTING = {"scoring": "sigmoid", "groups": 4, "top_groups": 2}
TILE = 16  # each expert's rows are padded to a multiple of this


class MixtureOfExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(WIDTH, EXPERTS, bias=False)
        self.gate_and_up = torch.nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * HIDDEN) / WIDTH**0.5)
        self.down = torch.nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5)
        self.register_buffer("bias", torch.randn(EXPERTS) / 100)  # it balances the load, and is not trained

    def forward(self, x):
        weights, experts = lw.nn.route(self.router(x), CHOSEN, bias=self.bias, **ROUTING)
        rows, offsets, places = lw.nn.dispatch(x, experts, EXPERTS, align=TILE)
        hidden = lw.nn.gated(*grouped_product(rows, self.gate_and_up, offsets).chunk(2, -1))
        return lw.nn.combine(grouped_product(hidden, self.down, offsets), places, weights)


def grouped_product(rows, matrices, offsets):
    """Stands in for a grouped GEMM. A tile of rows belongs to one expert, so nothing is read back from a GPU."""
    starts = torch.arange(0, len(rows), TILE, device=rows.device)
    owners = (starts[:, None] >= offsets[1:-1]).sum(1)
    return torch.bmm(rows.unflatten(0, (-1, TILE)), lw.take(matrices, owners)).flatten(0, 1)


def dense_layer(layer, x):
    logits = layer.router(x)
    experts = lw.nn.route(logits, CHOSEN, bias=layer.bias, **ROUTING)[1].long()
    scores = torch.zeros_like(logits).scatter(1, experts, 1.0) * logits.sigmoid()
    gate, up = (x @ layer.gate_and_up).chunk(2, -1)
    answers = (torch.nn.functional.silu(gate) * up) @ layer.down
    return torch.einsum("te,etw->tw", scores / scores.sum(1, keepdim=True), answers)


def main(tokens=1024):
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        layer, x = MixtureOfExperts(), torch.randn(tokens, WIDTH, requires_grad=True)
    ours, dense = (
        (result, torch.autograd.grad(result.square().sum(), [x, *layer.parameters()]))
        for result in (layer(x), dense_layer(layer, x))
    )
    torch.testing.assert_close(ours, dense, rtol=1e-4, atol=1e-3)
    print(f"{tokens} tokens went to {CHOSEN} of {EXPERTS} experts each, on {x.device}.")
    print("The result and the gradients equal the dense layer's.")


if __name__ == "__main__":
    main()
