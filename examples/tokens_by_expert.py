"""A mixture-of-experts layer: route each token to its best experts, and give each expert its tokens in one block.

The weights are random. The result is checked against running every expert on every token.
"""

import numpy as np

import lanewise as lw

TOKENS, WIDTH, EXPERTS, CHOSEN = 4096, 64, 64, 8


def route(tokens, router):
    """Each token's experts, and the weights of their answers."""
    scores, experts = lw.topk(tokens @ router, CHOSEN, index_dtype="int32")
    weights = np.exp(scores - scores[:, :1])
    return experts, weights / weights.sum(1, keepdims=True)


def grouped_layer(tokens, matrices, experts, weights):
    # With num_groups an expert that nobody chose still has its (empty) range, and nothing waits for a GPU.
    _, choices, offsets = lw.sort_and_group(experts.reshape(-1), num_groups=EXPERTS)
    inputs = tokens[choices // CHOSEN]
    answers = np.empty_like(inputs)
    for matrix, start, stop in zip(matrices, offsets, offsets[1:]):
        answers[choices[start:stop]] = inputs[start:stop] @ matrix
    return np.einsum("tc,tcw->tw", weights, answers.reshape(TOKENS, CHOSEN, WIDTH)), np.diff(offsets)


def dense_layer(tokens, matrices, experts, weights):
    return np.einsum("tc,tcw->tw", weights, (tokens @ matrices)[experts, np.arange(TOKENS)[:, None]])


def main():
    random = np.random.default_rng(0)
    shapes = (TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, WIDTH)
    tokens, router, matrices = (random.standard_normal(shape, np.float32) for shape in shapes)
    experts, weights = route(tokens, router)
    assert np.array_equal(experts, np.argsort(-(tokens @ router), kind="stable")[:, :CHOSEN])
    result, loads = grouped_layer(tokens, matrices, experts, weights)
    np.testing.assert_allclose(result, dense_layer(tokens, matrices, experts, weights), atol=1e-4)
    print(f"{TOKENS} tokens went to {CHOSEN} of {EXPERTS} experts each; an expert got {loads.min()} to {loads.max()}.")
    print("The result equals the dense layer's.")


if __name__ == "__main__":
    main()
