import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanewise.core.integers import ceil_divide, floor_power_of_two
from lanewise.core.symbols import Symbol, Trace, Untraceable, gcd


def tiles(rows):
    tile = min(floor_power_of_two(max(rows // 4, 1)), 64)
    return ceil_divide(rows, tile) if gcd(rows, 16) == 16 or rows / 3 > 200.5 else divmod(abs(7 - rows) ** 2, 5)[1] << 2


@settings(derandomize=True, max_examples=200)
@given(st.integers(0, 1000), st.integers(0, 1000))
def test_a_trace_gives_what_the_code_gives_or_declines(example, other):
    trace = Trace()
    result = trace.text(tiles(Symbol(trace, "rows", example)))
    exec("\n ".join(["def replay(rows):", *trace.lines, f"return {result}"]), trace.constants)
    assert trace.constants["replay"](example) == tiles(example)
    assert trace.constants["replay"](other) in (None, tiles(other))


@pytest.mark.parametrize("use", [hash, int, float, str, range, math.ceil, "{}".format, lambda size: [0] * size])
def test_a_symbol_does_not_let_its_value_out(use):
    with pytest.raises(Untraceable):
        use(Symbol(Trace(), "rows", 3))
