"""Times the memory-bound parts of an LLM's decode step as one CUDA graph, with Lanewise and with torch alone.

The step appends to a key cache, applies SwiGLU, quantises to FP8 with a scale per 128 and picks the best 50 tokens.
"""

import statistics
import sys

import torch

import lanewise as lw

BATCH, PAST, HEADS, HEAD_SIZE, WIDTH, VOCABULARY, CHOICES = 32, 511, 8, 128, 14336, 128256, 50
GROUP, LARGEST = 128, 448


@lw.fuse
def swiglu(gate, up):
    return lw.math.silu(gate) * up


def with_lanewise(cache, key, hidden, logits):
    quantized = swiglu(hidden[:, :WIDTH], hidden[:, WIDTH:], quantize="fp8_1x128")
    return lw.concat([cache, key], 1), quantized.data, quantized.scales, lw.topk(logits, CHOICES)[0]


def with_torch(cache, key, hidden, logits):
    gated = (torch.nn.functional.silu(hidden[:, :WIDTH].float()) * hidden[:, WIDTH:]).view(BATCH, -1, GROUP)
    scales = gated.abs().amax(-1).clamp(min=1e-10) / LARGEST
    data = (gated / scales[..., None]).to(torch.float8_e4m3fn).view(BATCH, WIDTH)
    return torch.cat([cache, key], 1), data, scales, torch.topk(logits, CHOICES)[0]


def captured(step, inputs):
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*inputs)
    return graph, results


def microseconds(graph, replays=100):
    def batch():
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3 / replays

    return statistics.median(batch() for _ in range(5))


def main():
    if not torch.cuda.is_available():
        sys.exit("this example needs a CUDA GPU, and a build of torch for it")
    shapes = (BATCH, PAST, HEADS, HEAD_SIZE), (BATCH, 1, HEADS, HEAD_SIZE), (BATCH, 2 * WIDTH)
    inputs = [torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    inputs.append(torch.zeros(BATCH, VOCABULARY, device="cuda"))
    graphs = {"Lanewise": captured(with_lanewise, inputs), "torch": captured(with_torch, inputs)}

    for array in inputs:
        array.normal_()
    for graph, _ in graphs.values():
        graph.replay()
    (cache, data, *others), (their_cache, their_data, *their_others) = (results for _, results in graphs.values())
    torch.testing.assert_close((cache, *others), (their_cache, *their_others))
    torch.testing.assert_close(data.float(), their_data.float(), rtol=1 / 8, atol=2**-9)  # one step of E4M3

    print(f"{torch.cuda.get_device_name()}: both graphs agree on new data")
    for name, (graph, _) in graphs.items():
        print(f"{name:>8}: {microseconds(graph):.0f} us a replay")


if __name__ == "__main__":
    main()
