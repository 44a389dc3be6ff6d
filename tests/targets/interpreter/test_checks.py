"""Each of the interpreter's checks fails on a kernel that breaks its rule, and passes the mended one."""

import numpy as np
import pytest
from support.schedules import FunctionSpec, placed, run_kernel, run_schedule, traits_of

from lanewise import ir
from lanewise.core.dtypes import F32, U8, U32
from lanewise.core.view import SCRATCH
from lanewise.targets.interpreter import Interpreter, KernelError, counting, machine

THREADS = 64


def run(body, blocks=1, device="interpreter", **options):
    """The body takes a pointer to 0, 1, 2... and one to as many results, a word a thread."""
    source, result = placed(np.arange(blocks * THREADS, dtype=np.uint32)), placed(np.zeros(blocks * THREADS, np.uint32))
    run_kernel(device, body, [source], [result], blocks=blocks, threads=THREADS, **{"filled": False, **options})
    return result


def fails(message, body, **options):
    with pytest.raises(KernelError, match=message):
        run(body, **options)


def place():
    return ir.block_index() * THREADS + ir.thread_index()


def word(number):
    return ir.constant(number, U32)


def test_a_copy_runs():
    result = run(lambda x, y: ir.store(y, place(), ir.load(x, place(), U32)), blocks=3, filled=True)
    assert result.tolist() == list(range(3 * THREADS))


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("out of bounds.* in slot 0.*thread 63", lambda x, y: ir.load(x, place() + 1, U32)),
        ("out of bounds", lambda x, y: ir.load(x, -1, U8)),
        ("out of bounds", lambda x, y: ir.load(x, place() - 1, U32)),
        ("out of bounds.* in slot 1", lambda x, y: ir.store(y, place() + 1, word(1))),
        ("out of bounds", lambda x, y: ir.load(x, 63, U32, 2)),
        ("out of bounds", lambda x, y: ir.load(x, 64, U32, covering=True)),
        ("out of bounds.*shared", lambda x, y: ir.load(ir.shared_memory(128), place(), U32)),
        ("out of bounds.*shared", lambda x, y: ir.load(ir.dynamic_shared_memory(), 0, U32)),
        ("out of bounds.*entries", lambda x, y: ir.parameter("table", U32, 8, place(), padded=True)),
        ("out of bounds.*lookup", lambda x, y: ir.lookup(ir.vector([1, 2], U32), place())),
        ("out of bounds.*lane", lambda x, y: ir.shuffle(place(), place())),
        ("missing pointer", lambda x, y: ir.load(ir.parameter("table", x.dtype, padded=True), 0, U32)),
        ("read-only", lambda x, y: ir.store(x, place(), word(1))),
        ("misaligned", lambda x, y: ir.load(x, 2, U32, 4, alignment=16)),
        ("misaligned", lambda x, y: ir.load(ir.advance(x, 1, U8), 0, U32)),
        ("misaligned", lambda x, y: ir.load(x, 2, U32, 2, alignment=16, mask=ir.vector([0, 1], U32) < 1)),
        ("misaligned", lambda x, y: ir.copy_async(ir.shared_memory(64), ir.advance(x, 1, U32))),
        ("division by zero", lambda x, y: word(1) // place()),
        ("shared bytes", lambda x, y: ir.shared_memory(1 << 20)),
        ("argument bytes", lambda x, y: ir.parameter("table", U32, 1 << 16, padded=True)),
        ("race.*at once", lambda x, y: ir.store(y, 0, place())),
    ],
)
def test_a_forbidden_instruction_fails(message, body):
    fails(message, body)


def test_masked_threads_and_elements_access_nothing():
    def body(x, y):
        positions = place() * 2 + ir.vector([0, 1], U32)
        pair = ir.load(x, place() * 2, U32, 2, mask=positions < 63)
        with ir.when(place() < 33):
            ir.store(y, place(), pair[0] + pair[1] + word(7) // (33 - place()) * 0)

    assert run(body)[29:34].tolist() == [117, 121, 62, 0, 0]


def test_a_covering_load_finds_junk_beside_its_array():
    source, result = placed(np.zeros(3, np.uint8), misalignment=5), np.zeros(16, np.uint8)

    def body(x, y):
        ir.store(y, 0, ir.load(x, -5, U8, 16, alignment=16, covering=True))

    run_kernel("interpreter", body, [source], [result])
    assert np.flatnonzero(result == 0).tolist() == [5, 6, 7]


def test_an_unwritten_output_byte_fails():
    fails("4 bytes of slot 1 .* 252", lambda x, y: ir.store(y, place(), word(0), mask=place() < 63), filled=True)


def test_shared_memory_and_scratch_start_as_junk():
    assert run(lambda x, y: ir.store(y, place(), ir.load(ir.shared_memory(256), place(), U32))).all()
    spec, result = FunctionSpec(lambda x, y: ir.store(y, 0, ir.load(x, 0, U8, 16)), 2), np.zeros(16, np.uint8)
    launch = ir.Launch(spec, 1, {"pointers": [ir.Address(SCRATCH), ir.Address(0)]})
    run_schedule("interpreter", ir.Schedule((launch,), 16), [], [result])
    assert result.all()


def exchange(distance, after_write, after_read):
    def body(x, y):
        shared = ir.shared_memory(4 * THREADS)
        for turn in range(2):
            ir.store(shared, ir.thread_index(), place() + turn)
            after_write()
            ir.store(y, place(), ir.load(shared, ir.thread_index() ^ distance, U32))
            after_read()

    return body


def nothing():
    pass


def test_barriers_order_shared_memory():
    expected = np.arange(2 * THREADS)
    assert np.array_equal(run(exchange(32, ir.barrier, ir.barrier), blocks=2), (expected ^ 32) + 1)
    assert np.array_equal(run(exchange(1, ir.warp_barrier, ir.warp_barrier), blocks=2), (expected ^ 1) + 1)
    assert np.array_equal(run(exchange(0, nothing, nothing), blocks=2), expected + 1)
    fails("race: this read and a write", exchange(1, nothing, ir.barrier))
    fails("race: this write and a read", exchange(1, ir.barrier, nothing))
    fails("race: this read and a write", exchange(32, ir.warp_barrier, ir.barrier))
    fails("race: this write and a read", exchange(32, ir.barrier, ir.warp_barrier))


@pytest.mark.parametrize("writer", [0, 63])
def test_a_write_races_with_any_of_many_readers(writer):
    def body(x, y):
        ir.load(y, 0, U32)
        ir.warp_barrier()
        ir.store(y, 0, word(1), mask=place().equal(writer))

    fails("race", body)


def test_a_barrier_does_not_order_blocks():
    def body(x, y):
        ir.store(y, place(), place())
        ir.barrier()
        ir.load(y, place() ^ THREADS, U32)

    fails("race", body, blocks=2)


def test_writes_race_only_if_they_differ():
    def body(second):
        return lambda x, y: (ir.store(y, place(), word(5)), ir.store(y, place() ^ 1, word(second)))

    assert (run(body(5)) == 5).all()
    fails("race: this write and a write", body(6))


def test_slots_that_overlap_race():
    data = np.arange(THREADS + 1, dtype=np.uint32)

    def body(x, y):
        ir.store(y, place(), ir.load(x, place(), U32) * 2)

    with pytest.raises(KernelError, match="race"):
        run_kernel("interpreter", body, [data[1:]], [data[:-1]], threads=THREADS)
    run_kernel("interpreter", body, [data[1:]], [data[1:]], threads=THREADS)
    assert np.array_equal(data, np.arange(THREADS + 1) * 2)


def test_atomics_race_with_plain_accesses_alone_and_keep_no_order():
    def tickets(x, y):
        ir.store(y, place(), ir.atomic("add", y, 0, word(1)), mask=place() > 0)

    result = run(tickets, blocks=2)
    assert result[0] == 2 * THREADS and len(set(result)) == 2 * THREADS and (np.diff(result[1:].astype(int)) < 0).any()
    fails("race", lambda x, y: (ir.atomic("add", y, 0, word(1)), ir.load(y, 0, U32)))


def staged(*waits):
    def body(x, y):
        shared = ir.shared_memory(4 * THREADS)
        with ir.when(place() < THREADS // 4):
            ir.copy_async(ir.advance(shared, place() * 4, U32), ir.advance(x, place() * 4, U32))
        for wait in waits:
            wait()
        ir.store(y, place(), ir.load(shared, place(), U32))

    return body


def test_a_vector_arrives_after_a_wait_and_then_a_barrier():
    assert run(staged(ir.await_copies, ir.barrier)).tolist() == list(range(THREADS))
    fails("not awaited", staged(ir.barrier))
    fails("race", staged(ir.barrier, ir.await_copies))


@pytest.mark.parametrize(
    ("together", "device", "allowed", "forbidden"),
    [
        (ir.barrier, "interpreter", 64, 32),
        (ir.warp_barrier, "interpreter", 32, 16),
        (lambda: ir.shuffle_xor(place(), 1), "interpreter", 32, 31),
        (lambda: ir.ballot(place() < 3), "interpreter", 32, 33),
        (lambda: ir.shuffle(place(), 0), "interpreter:portable", 64, 32),
    ],
)
def test_all_required_threads_must_arrive(together, device, allowed, forbidden):
    def body(limit):
        def guarded(x, y):
            with ir.when(place() < limit):
                together()

        return guarded

    run(body(allowed), blocks=2, device=device)
    fails(f"does not reach.*thread {forbidden}", body(forbidden), blocks=2, device=device)


def test_threads_leave_a_loop_one_by_one():
    def body(x, y):
        total = ir.Variable(word(0))
        with ir.count(0, place()) as outer:
            with ir.when(outer.equal(40)):
                ir.leave_if(place() < 60)
            with ir.count(0, 2):
                total.set(total.get() + 1)
        ir.store(y, place(), total.get())

    assert run(body).tolist() == [2 * (min(thread, 40) if thread < 60 else thread) for thread in range(THREADS)]


def test_a_loop_that_never_ends_fails(monkeypatch):
    def waits(x, y):
        with ir.repeat():
            ir.leave_if(ir.load(x, place(), U32, coherent=True) > 0)

    def wraps(x, y):
        with ir.count(0, word(-1), 2):
            pass

    fails("never ends.*thread 0", waits)
    monkeypatch.setattr(machine, "MAX_ITERATIONS", 200)
    fails("never ends", wraps)


def chain(publish):
    """Each block waits for the flag of the one before, and adds to its plainly stored number."""

    def body(x, y):
        total = ir.Variable(word(1))
        with ir.when(ir.thread_index().equal(0)):
            with ir.when(place() > 0):
                with ir.repeat():
                    ir.leave_if(ir.load(y, place() - THREADS, U32, coherent=True) > 0)
                ir.fence()
                total.set(ir.load(y, place() - THREADS + 1, U32) + 1)
            ir.store(y, place() + 1, total.get())
            publish()
            ir.store(y, place(), word(1), coherent=True)

    return body


def test_blocks_may_wait_for_earlier_ones_that_publish_by_a_fence():
    assert run(chain(ir.fence), blocks=5)[1::THREADS].tolist() == [1, 2, 3, 4, 5]
    fails("race", chain(nothing), blocks=5)
    fails("never ends", chain(ir.fence), blocks=5, device=Interpreter("eager", traits_of("interpreter"), 4))


@pytest.mark.parametrize(
    ("stride", "width", "conflicts"), [(1, 1, 0), (0, 1, 0), (33, 1, 0), (32, 1, 62), (4, 4, 0), (8, 4, 8)]
)
def test_bank_conflicts_are_counted(stride, width, conflicts):
    with counting() as traffic:
        run(lambda x, y: ir.load(ir.shared_memory(1 << 14), place() * stride, F32, width))
    assert (traffic.shared_passes, traffic.bank_conflicts) == (2 * width, conflicts)


def test_sectors_are_counted():
    with counting() as traffic:
        run(lambda x, y: ir.store(y, place(), ir.load(x, place() % 8 * 8, U32)))
    assert (traffic.bytes_read, traffic.sectors_read, traffic.sectors_written) == (256, 16, 8)
