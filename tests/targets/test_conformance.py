"""Every operation of the IR, on every type it takes, gives on each device what the interpreter defines."""

import numpy as np
import pytest
from support.schedules import FunctionSpec, Guarded, open_device, placed, run_kernel, run_schedule, traits_of

from lanewise import ir
from lanewise.core.dtypes import F32, F64, POINTER, S32, S64, SIGNED, U8, U16, U32, U64, UNSIGNED
from lanewise.targets.interpreter import Interpreter

INTEGERS = (*UNSIGNED.values(), *SIGNED.values())
NUMBERS = (*INTEGERS, F32, F64)
ITEMS = 256
ITEM_BYTES = 64  # what an item has of each input and each result
MOST_RESULTS = 64


@pytest.fixture
def target(device):
    if device == "interpreter":
        pytest.skip("it is the reference")
    return open_device(device)


@pytest.fixture
def gpu_like(target):
    if target.traits.kind != "gpu":
        pytest.skip("a CPU's blocks have one thread")
    return target


def samples(dtype, seed):
    """Random bits, small numbers and the type's edges, mixed."""
    random, kind = np.random.default_rng(seed), np.dtype(dtype.long_name)
    count = ITEMS * ITEM_BYTES // kind.itemsize
    if dtype.is_float:
        info = np.finfo(kind)
        edges = [0.0, np.inf, np.nan, 0.5, 1.5, 2.5, 448, 464, 465, 65520, 2.0**31, 2.0**32, info.max, info.tiny / 4]
        edges, small = [*edges, *(-edge for edge in edges)], random.normal(0, 100, count)
    else:
        edges, small = [0, 1, *dtype.limits, dtype.limits[1] // 2 + 1], random.integers(-9, 10, count)
    choices = [np.frombuffer(random.bytes(count * kind.itemsize), kind), small.astype(kind)]
    choices.append(random.choice(np.array(edges, kind), count))
    return placed(np.choose(random.integers(0, 3, count), choices))


def canonical(raw, dtype, width):
    elements = raw.view(dtype.long_name)[:, :width].copy()
    if dtype.is_float:
        elements[np.isnan(elements)] = np.nan
    return elements.view(dtype.raw.long_name)


def agrees(target, results_of, dtype, width):
    """Compare the named values that `results_of` makes of three vectors with the interpreter's."""
    threads = 64 if target.traits.kind == "gpu" else 1
    inputs, made = [samples(dtype, seed) for seed in range(3)], {}

    def body(*pointers):
        item = ir.block_index() * threads + ir.thread_index()
        *sources, output = [ir.advance(pointer, item * ITEM_BYTES, U8) for pointer in pointers]
        made.update(results_of(*[ir.load(source, 0, dtype, width, alignment=16) for source in sources]))
        for number, (name, value) in enumerate(made.items()):
            made[name] = value = value.to(U8) if value.dtype.kind == "bool" else value
            ir.store(ir.advance(output, number * ITEMS * ITEM_BYTES, U8), 0, value, alignment=16)

    outputs = []
    for device in (Interpreter("reference", target.traits), target):
        output = Guarded((MOST_RESULTS, ITEMS, ITEM_BYTES), np.uint8)
        run_kernel(device, body, inputs, [output.array], blocks=ITEMS // threads, threads=threads, filled=False)
        outputs.append(output.checked())
    wrong = [
        name
        for (name, value), expected, got in zip(made.items(), *outputs)
        if not np.array_equal(*(canonical(raw, value.dtype, value.width) for raw in (expected, got)))
    ]
    assert not wrong


def common_results(a, b, c):
    return {
        "add": a + b,
        "subtract": a - b,
        "multiply": a * b,
        "unfused": a * b + c,
        "constants": a * 3 + ir.vector(range(-2, a.width - 2), a.dtype),
        "negate": -a,
        "absolute": abs(a),
        "less": a < b,
        "less_equal": a <= b,
        "equal": a.equal(b),
        "differs": a.differs(b),
        "logic": ((a < b) & ~(b < c) | (a < c)) ^ (a < 3),
        "select": ir.select(a < b, c, a),
        "select whole": ir.select(a[0] < b[0], b, c),
        "select bools": ir.select(a < b, b < c, a < c),
        "mask_bits": ir.mask_bits(a < b),
        "bool to": (a < b).to(a.dtype),
        **({"lookup": ir.lookup(a, (b < c).to(U32) * 2 + (a < c).to(U32))} if ir.traits().kind == "cpu" else {}),
    }


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations(target, dtype):
    def results(a, b, c):
        count, divisor = b & dtype.bits - 1, ir.select(b.equal(0) | b.equal(-1), 7, b)
        made = common_results(a, b, c) | {f"to {other}": a.to(other) for other in NUMBERS}
        made |= {"divide": a // divisor, "remainder": a % divisor, "by constant": a // 7, "bits": ~a & b | a ^ c}
        made |= {"shift_left": a << count, "shift_right": a >> count, "chained": (a + b >> 1) < (a * c >> 2)}
        made |= {"minimum": ir.minimum(a, b), "maximum": ir.maximum(ir.minimum(a, c), b), "clamp": ir.maximum(a, -3)}
        made |= {"pairs": ir.maximum(ir.minimum(a[:4], c[1:]), b[:4])}
        made |= {"constant pairs": ir.minimum(a[:4], ir.vector([-2, 9, 0, 1], dtype))}
        if dtype in (U32, U64):
            made |= {"high": ir.multiply_high(a, b), "popcount": ir.popcount(a), "zeros": ir.leading_zeros(a)}
        if dtype is U32:
            made["funnel_shift"] = ir.funnel_shift(a, c, count)
        return made

    agrees(target, results, dtype, 5)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_float_operations(target, dtype):
    def results(a, b, c):
        made = common_results(a, b, c) | {"divide": a / b, "by constant": a / 3.0, "fma": ir.fma(a, b, c)}
        made |= {"sqrt": ir.sqrt(a), "round_even": ir.round_even(a), "floor": ir.floor(a)}
        made |= {"minimum": ir.minimum(a, b) + 0.0, "maximum": ir.maximum(a, b) + 0.0}
        made |= {f"times {number}": a * number for number in (-0.0, np.inf, np.nan, 1e-40, 0.1)}
        made |= {"to f32": a.to(F32), "to f64": a.to(F64)}
        for other in INTEGERS:
            fits = (a >= float(other.limits[0])) & (a < float(other.limits[1] + 1))
            made[f"to {other}"] = ir.select(fits, a.to(other), 0)
        return made

    agrees(target, results, dtype, 4)


@pytest.mark.parametrize("width", [1, 3, 8])
def test_native_conversions(target, width):
    def results(a, b, c):
        made = {}
        for dtype in target.traits.native_conversions:
            narrowed = ir.narrow(a, dtype)
            made[f"narrow {dtype}"] = ir.widen(narrowed, dtype) if dtype.is_float else narrowed
            if dtype.is_float:
                pieces = b.bits_as(U8)[:: -1 if width == 3 else 1].bits_as(dtype.raw)
                made[f"widen {dtype}"] = ir.widen(pieces[:16], dtype)
        return made

    agrees(target, results, F32, width)


def test_fast_functions_are_close(target):
    if not target.traits.fast_functions:
        pytest.skip("the device has none")
    exact = {"exp2": np.exp2, "log2": np.log2, "reciprocal": np.reciprocal, "rsqrt": lambda x: x**-0.5}
    x, output = np.linspace(2, 90, 256, dtype=np.float32), Guarded((len(exact), 256), np.float32)

    def body(source, destination):
        value = ir.load(source, ir.thread_index(), F32)
        for row, name in enumerate(exact):
            ir.store(destination, ir.thread_index() + 256 * row, ir.approximate(name, value))

    run_kernel(target, body, [x], [output.array], threads=256)
    np.testing.assert_allclose(output.checked(), [f(x.astype(float)) for f in exact.values()], rtol=2.0**-22)


@pytest.mark.parametrize("dtype", [U8, U16, U32, U64], ids=str)
def test_moves_of_bytes(target, dtype):
    width = 32 // dtype.bytes

    def results(a, b, c):
        random, known = np.random.default_rng(1), ir.vector([0, -1, 0x5A, 0x1234] * (width // 4), dtype)
        made = {"transposed": ir.permute([a], [index % 4 * (width // 4) + index // 4 for index in range(width)])}
        for number, other in enumerate([b, c, known] * 2):
            made[f"mixed {number}"] = ir.permute([a, other], random.integers(0, 2 * width, width).tolist())
        for other in NUMBERS:
            made[f"as {other}"] = made["mixed 2"].bits_as(other)[::-1] + 1
        made["joined"] = ir.join([a[1:], b[0], c[::-1]]).bits_as(U8)[1:-7].bits_as(U64)
        return made

    agrees(target, results, dtype, width)


@pytest.mark.parametrize("dtype", [U8, U16, F32, S64], ids=str)
def test_variables_branches_and_loops(target, dtype):
    def results(a, b, c):
        first, second = ir.Variable(a), ir.Variable(b)
        is_odd = ir.Variable(a < b)
        with ir.count(0, c.bits_as(U8)[0].to(U32) & 7) as step:
            earlier = first.get()
            first.set(second.get()[::-1])
            second.set(earlier + 1)
            is_odd.set(~is_odd.get())
            with ir.when(step > 3):
                ir.leave_if(a[0] < b[0])
                first.set(c)
        return {"first": first.get(), "second": second.get(), "bools": is_odd.get(), "after": second.get()[::-1]}

    agrees(target, results, dtype, 6)


@pytest.mark.parametrize("dtype", [U8, U16, F32, U64], ids=str)
def test_accesses_of_every_width_alignment_and_mask(target, dtype):
    source, cases = samples(dtype, 0), [(1, 1), (2, 2), (3, 1), (3, 4), (7, 2), (8, 8), (16, 16), (12, 4)]
    keeps = placed(np.random.default_rng(0).integers(0, 2, 64, np.uint8))

    def body(pointer, flags, output):
        block = ir.block_index()
        for row, (width, aligned) in enumerate(cases):
            keep = ir.load(flags, block, U8, width) > 0
            options = {"alignment": min(aligned * dtype.bytes, 16), "streaming": row == 6}
            for column, (read, written) in enumerate([(None, keep[0]), (keep[0], keep), (keep, None)]):
                index = (block * aligned).to((U32, S32, S64)[column])
                value = ir.load(ir.advance(pointer, 32, dtype), index, dtype, width, mask=read, **options)
                ir.store(output, (block * 32 + row * 3 + column) * 32 + aligned, value, mask=written, **options)
        scattered = ir.vector([5, -3, 9, 0], S32) + block.to(S32)
        keep = ir.load(flags, block, U8, 4) > 0
        gathered = ir.load(ir.advance(pointer, 3, dtype), scattered, dtype, mask=keep)
        ir.store(ir.advance(output, block * 1024 + 900, dtype), scattered, gathered, mask=keep[::-1])

    expected, got = (Guarded((8, 1024), source.dtype) for _ in range(2))
    got.array[...] = expected.array
    for device, output in ((Interpreter("reference", target.traits), expected), (target, got)):
        run_kernel(device, body, [source, keeps], [output.array], blocks=8, filled=False)
    assert got.checked().tobytes() == expected.checked().tobytes()


def test_arguments_of_every_type_and_tables_read_at_run_time(target):
    count = min(target.traits.argument_bytes // 16 - 8, 2000)
    source, output = placed(np.arange(count + 1, dtype=np.uint32), 4), Guarded((count, 8), np.float64)

    def body(destination):
        index = ir.block_index()
        pointer = ir.parameter("sources", POINTER, count, index)
        entry = ir.parameter("table", S32, count, index, padded=True)
        values = [ir.load(pointer, 0, U32), ir.address_bits(pointer) & 63, entry]
        values += [*ir.parameters("floats", F32, 3), ir.parameter("long", S64), ir.parameter("double", F64)]
        ir.store(destination, index * 8, ir.join([value.to(F64) for value in values]))

    arguments = {
        "pointers": [ir.Address(1)],
        "sources": [ir.Address(0, 4 * index + 4) for index in range(count)],
        "table": [(1 << 32) - index for index in range(count - 1)],
        "floats": [0.5, ir.Number(1), ir.Number(2)],
        "long": [ir.Number(0)],
        "double": [0.1],
        "unused": [1],
    }
    schedule = ir.Schedule((ir.Launch(FunctionSpec(body, 1), count, arguments),))
    run_schedule(target, schedule, [source], [output.array], (-(1 << 40), 3, 1e300))
    expected = [
        [index + 1, (4 * index + 8) % 64, -index * (index < count - 1), 0.5, 3, np.inf, -(1 << 40), 0.1]
        for index in range(count)
    ]
    np.testing.assert_array_equal(output.checked(), expected)


@pytest.mark.parametrize("dtype", [F32, U64], ids=str)
def test_shuffles_and_ballots(gpu_like, dtype):
    lanes = traits_of(gpu_like).warp_size

    def results(a, b, c):
        made = {f"xor {distance}": ir.shuffle_xor(a, distance) for distance in (1, 3, lanes // 2, lanes - 1)}
        made |= {"any lane": ir.shuffle(b, c.bits_as(U32)[0] & lanes - 1), "one lane": ir.shuffle(made["xor 1"], 2)}
        carried = ir.Variable(c[0])
        with ir.count(0, 3):
            carried.set(ir.shuffle_xor(carried.get(), 1) + a[0])
        made["match"] = ir.match(b.bits_as(U32)[0], 3)
        return made | {"ballot": ir.ballot(a[0] < b[0]), "carried": carried.get()}

    agrees(gpu_like, results, dtype, 3)


@pytest.mark.parametrize("dtype", [U8, U16, F32, U64], ids=str)
def test_block_accesses(gpu_like, dtype):
    lanes, source = gpu_like.traits.warp_size, samples(dtype, 0)
    output = Guarded((4, 32), source.dtype)

    def body(pointer, destination):
        place = ir.thread_index() // lanes * 32 + ir.lane_index()
        ir.store(destination, place, ir.load(pointer, place + 16, dtype, subgroup=True), subgroup=True)

    run_kernel(gpu_like, body, [source], [output.array[:, :lanes]], threads=4 * lanes)
    assert output.checked()[:, :lanes].tobytes() == source[16:144].reshape(4, 32)[:, :lanes].tobytes()


def test_shared_memory_up_to_the_limit(gpu_like):
    threads, spare = 128, gpu_like.traits.shared_bytes - 2048
    source, output = samples(U32, 0)[: 4 * threads], Guarded((threads, 4), np.uint32)

    def body(pointer, destination):
        thread, first = ir.thread_index(), ir.shared_memory(2048)
        last = ir.advance(ir.dynamic_shared_memory(), spare - 2048, U8)
        ir.copy_async(ir.advance(first, thread * 4, U32), ir.advance(pointer, thread * 4, U32))
        ir.await_copies()
        ir.barrier()
        ir.store(last, thread * 8, ir.load(first, (threads - 1 - thread) * 8, U16, 8, alignment=16), alignment=4)
        ir.warp_barrier()
        ir.prefetch(ir.advance(pointer, 1 << 40, U8))
        ir.store(destination, thread * 16, ir.load(last, (thread ^ 1) * 16, U8, 16, alignment=8))

    run_kernel(gpu_like, body, [source], [output.array], threads=threads, shared_bytes=spare)
    np.testing.assert_array_equal(output.checked(), source.reshape(-1, 4)[::-1][np.arange(threads) ^ 1])


@pytest.mark.parametrize("dtype", [U32, S32, U64, S64], ids=str)
def test_atomics(target, dtype):
    reductions = {"add": np.add, "minimum": np.minimum, "maximum": np.maximum, "or": np.bitwise_or}
    threads = 32 if target.traits.kind == "gpu" else 1
    source, totals = samples(dtype, 0)[: 2 * threads], placed(np.full(7, 5, dtype.long_name))
    seen = Guarded((2, 2 * threads), dtype.long_name)

    def body(pointer, total, earlier):
        item = ir.block_index() * threads + ir.thread_index()
        value = ir.load(pointer, item, dtype, coherent=True)
        for slot, name in enumerate(reductions):
            ir.atomic(name, total, slot, value)
        ir.fence()
        ir.store(earlier, item, ir.atomic("exchange", total, 5, value), coherent=True)
        counter = ir.shared_memory(4)
        ir.store(counter, 0, ir.constant(0, U32))
        ir.barrier()
        ir.store(earlier, item + 2 * threads, ir.atomic("add", counter, 0, ir.constant(1, U32)).to(dtype))

    run_kernel(target, body, [source], [totals, seen.array], blocks=2, threads=threads, filled=False)
    assert list(totals[:4]) == [f.reduce(source, initial=5, dtype=source.dtype) for f in reductions.values()]
    assert sorted([*seen.checked()[0], totals[5]]) == sorted([*source, 5])
    assert sorted(seen.array[1]) == sorted([*range(threads)] * 2)
