"""Streams and graphs, under torch and CuPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.libraries import Producer

import lanewise as lw

pytestmark = pytest.mark.gpu
SLOW_CYCLES = 200_000_000  # a tenth of a second


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@lw.fuse
def swiglu(gate, up):
    return lw.math.silu(gate) * up


def decode_step(cache, token, hidden, logits):
    quantized = swiglu(hidden[:, :256], hidden[:, 256:], quantize="fp8_1x128")
    return lw.concat([cache, token], 1), lw.dequantize(quantized), quantized.scales, *lw.topk(logits, 50)


def every_map(x):
    packed = lw.concat(lw.split(x, [3, 4], 1), 1, dtype="s4")  # through scratch, since a seam cuts a byte
    weights = lw.reorder(x, "AB4a4b", dtype="s8", compensation={"zp": [0]})
    chosen = lw.where(x, lw.eltwise("gelu", x), lw.binary("add", x, 1.5))
    whole = lw.dequantize(lw.quantize(x, "fp8_tensor"))
    joined = lw.stack([chosen, lw.eltwise_backward("tanh", x, src=x), whole])
    return packed.data, weights.data, lw.permute(joined, (2, 0, 1)), lw.sort(x.reshape(-1))


@pytest.mark.parametrize(
    ("step", "shapes"), [(decode_step, [(4, 9, 64), (4, 1, 64), (4, 512), (4, 50257)]), (every_map, [(9001, 7)])]
)
def test_a_torch_graph_replays_on_new_data(torch, step, shapes):
    inputs, graph = [torch.randn(shape, device="cuda") for shape in shapes], torch.cuda.CUDAGraph()
    # This capture compiles, and so takes seconds. JAX's threads poll their streams, which a global capture forbids.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = step(*inputs)
    for _ in range(2):
        for array in inputs:
            array.normal_()
        torch.cuda.empty_cache()
        bystanders = [torch.full((1 << size,), 7, device="cuda", dtype=torch.uint8) for size in range(8, 24)]
        graph.replay()
        assert all((array == 7).all() for array in bystanders)
        with lw.use("cpu"):
            expected = step(*[array.cpu() for array in inputs])
        # The devices' exponentials differ in the last bit, which may move an FP8 value by one step.
        torch.testing.assert_close([array.cpu() for array in results], expected, rtol=0.13, atol=1e-4)
        torch.testing.assert_close(results, step(*inputs), rtol=0, atol=0)


def test_a_cupy_graph_keeps_its_scratch(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(1 << 20, "f")
        out = lw.sort(x)
        stream.begin_capture()
        lw.sort(x, out=out)
        graph = stream.end_capture()
        bystanders = [cupy.full(1 << 20, 7, "f") for _ in range(4)]
        keys = np.random.default_rng(0).random(1 << 20, "f")
        x.set(keys)
        graph.launch()
        assert np.array_equal(out.get(), np.sort(keys)) and all((array.get() == 7).all() for array in bystanders)


def test_a_cupy_graph_takes_its_scratch_with_it(cupy):
    from cuda.bindings import runtime

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(1 << 22, "f")
        out, pool = lw.sort(x), cupy.get_default_memory_pool()
        used = pool.used_bytes()
        for _ in range(20):
            stream.begin_capture()
            lw.sort(x, out=out)
            stream.end_capture().launch()
            stream.synchronize()
    runtime.cudaDeviceGraphMemTrim(0)
    in_graphs = runtime.cudaGraphMemAttributeType.cudaGraphMemAttrUsedMemCurrent
    assert pool.used_bytes() == used and int(runtime.cudaDeviceGetGraphMemAttribute(0, in_graphs)[1]) < 3 * x.nbytes


@pytest.mark.parametrize("way", ["call", "plan", "dlpack"])
def test_a_call_queues_behind_a_slow_producer_on_torchs_stream(torch, way):
    x, out = torch.zeros(1 << 16, device="cuda"), torch.zeros(1 << 16, device="cuda")
    plan = lw.plan(lw.binary, "add", x, 1, out=out)
    call = {"call": lambda: lw.binary("add", x, 1), "plan": plan, "dlpack": lambda: lw.binary("add", Producer(x), 1)}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 5):  # the first round loads the kernels and fills the allocator, which may wait
            torch.cuda._sleep(SLOW_CYCLES)
            x.fill_(value)
            result = call[way]()
            has_waited = torch.cuda.current_stream().query()
            assert (result == value + 1).all()
    assert has_waited == (way == "dlpack")


class OnItsOwnStream(Producer):
    """A producer whose work and memory are ordered on a stream that only it knows."""

    def __init__(self, torch, stream, array):
        self.array, self._inside = array, lambda: torch.cuda.stream(stream)

    def __dlpack__(self, **keywords):
        with self._inside():
            return self.array.__dlpack__(**keywords)


def test_a_producer_on_its_own_stream_may_reuse_an_input_and_read_out_at_once(torch):
    own = torch.cuda.Stream()

    def filled(value):
        with torch.cuda.stream(own):
            return OnItsOwnStream(torch, own, torch.full((1 << 16,), value, device="cuda"))

    for _ in range(2):  # the first round loads the kernels
        out = filled(0.0)
        torch.cuda._sleep(SLOW_CYCLES)
        lw.binary("add", filled(1.0), 1, out=out)
        _successor = filled(7.0)
        with torch.cuda.stream(own):
            assert (out.array == 2).all()


def test_a_call_on_two_libraries_arrays_keeps_its_place_in_both_streams(torch, cupy):
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        first, second, out = cupy.ones(1 << 16, "f"), *torch.zeros((2, 1 << 16), device="cuda")
        for value in (1, 5):
            torch.cuda._sleep(SLOW_CYCLES)
            second.fill_(value)
            lw.binary("add", first, second, out=out)
            assert (out == value + 1).all()


def test_a_call_queues_behind_a_slow_producer_on_cupys_stream(cupy):
    source = 'extern "C" __global__ void slow(float* x, long long n) {'
    source += "for (long long start = clock64(); clock64() - start < n;); x[threadIdx.x] = 5; }"
    slow, pool = cupy.RawKernel(source, "slow"), cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(128, "f")
        lw.binary("add", x, 1)
        used = pool.used_bytes()
        slow((1,), (128,), (x, np.int64(SLOW_CYCLES)))
        result = lw.binary("add", x, 1)
        assert not stream.done and pool.used_bytes() == used + result.nbytes
        assert (result.get() == 6).all()


def test_threads_work_on_streams_of_their_own(torch):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((300, 70), float(seed), device="cuda")
            for _ in range(50):
                x = lw.permute(x, (1, 0), zero_point=1)
            return bool((x == seed + 50).all())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_device_arrays_ignore_use_and_mix_across_libraries(torch, cupy):
    x = torch.ones(5, device="cuda")
    with lw.use("interpreter"):
        assert "on cuda" in str(lw.plan(lw.reorder, x))
        assert lw.binary("add", cupy.ones(5, "f"), x).get().tolist() == [2] * 5
    with pytest.raises(lw.DeviceError):
        lw.reorder(x, out=torch.ones(5))


def test_running_out_of_memory_is_torchs_error_too(torch):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        lw.reorder(torch.ones(1, device="cuda").expand(1 << 38))
    assert isinstance(caught.value, lw.OutOfMemoryError)


def test_a_mixed_call_is_captured_or_refused(torch, cupy):
    ours, theirs, out = torch.ones(99, device="cuda"), cupy.ones(99, "f4"), torch.zeros(99, device="cuda")
    lw.binary("add", ours, theirs, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lw.binary("add", ours, theirs, out=out)
        with pytest.raises(lw.DeviceError, match="would lack this call"):
            lw.binary("add", theirs, ours, out=out)
    ours += 1
    graph.replay()
    assert (out == 3).all()
