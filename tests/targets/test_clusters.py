"""Blocks of a cluster exchange values on a GPU as in the interpreter, which refuses each misuse of a receive buffer."""

import numpy as np
import pytest
from support.schedules import FunctionSpec, Guarded, run_kernel

from lanewise import ir
from lanewise.blocks.collectives import MAXIMUM, SUM, cluster_reduce
from lanewise.core.dtypes import U32, named
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import KernelError

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "blocks, threads, dtype, width",
    [(2, 32, "int32", 1), (3, 96, "int64", 2), (8, 160, "int32", 2), (16, 256, "int64", 1)],
)
def test_each_cluster_is_reduced_twice(device, blocks, threads, dtype, width):
    values = np.random.default_rng(blocks).integers(-10_000, 10_000, (3, blocks * threads, width)).astype(dtype)
    result = Guarded(values.shape, dtype)

    def body(source, target):
        own = (ir.block_index() * threads + ir.thread_index()) * width
        value = ir.load(source, own, named(dtype), width)
        ir.store(target, own, cluster_reduce(value - cluster_reduce(value, MAXIMUM), SUM))

    run_kernel(device, body, [values], [result.array], blocks=3 * blocks, threads=threads, cluster_blocks=blocks)
    assert (result.checked() == (values - values.max(1, keepdims=True)).sum(1, keepdims=True)).all()


def exchange(slot=None, receivers=2, reads_early=False, receives=True):
    """Each of two blocks sends its number to both."""

    def body(target):
        buffer, thread = ir.receive_buffer(8), ir.thread_index()
        ir.send(buffer, ir.cluster_rank() if slot is None else slot, ir.block_index(), thread, thread < receivers)
        if reads_early:
            ir.load(buffer, 0, U32)
        if receives:
            ir.receive(buffer)
            ir.store(target, ir.block_index() * 2, ir.load(buffer, 0, U32, 2), mask=thread.equal(0))

    return body


def run(body, blocks=4, device="interpreter"):
    result = Guarded((blocks, 2), "uint32")
    run_kernel(device, body, [], [result.array], blocks=blocks, threads=32, cluster_blocks=2)
    return result.checked()


@pytest.mark.parametrize("device", DEVICES)
def test_a_send_stays_in_its_cluster(device):
    assert run(exchange(), device=device).tolist() == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize(
    "message, body",
    [
        ("two sends to one place", exchange(slot=0)),
        ("beyond a receive buffer", exchange(slot=2)),
        ("beyond the cluster", exchange(receivers=3)),
        ("never ends.*block 1", exchange(receivers=1)),
        ("receive buffer that was not received", exchange(reads_early=True)),
        ("ends while other blocks may still send", exchange(receives=False)),
    ],
)
def test_the_interpreter_refuses_a_wrong_exchange(message, body):
    with pytest.raises(KernelError, match=message):
        run(body)


def test_a_launch_has_whole_clusters_that_the_device_can_run():
    with pytest.raises(KernelError, match="beyond its last cluster"):
        run(exchange(), blocks=3)
    with pytest.raises(KernelError, match="blocks in a cluster"):
        run(exchange(), device="interpreter:portable")


def test_nvrtc_takes_a_receive_buffer():
    compiler = pytest.importorskip("lanewise.targets.cuda.compiler")
    assert compiler.compile_kernel(FunctionSpec(exchange(), 1, 32, cluster_blocks=2).build(H100), H100).code
