"""Any text is either refused as a layout, or means what an independent reading of it means."""

import re
from random import Random
from string import ascii_letters, digits
from time import monotonic

import numpy as np
from support.layouts import LETTERS, positions, unpack

import lanewise as lw

SEEDS = ("nchw", "nChw16c", "OIhw4i16o4i", "gOIdhw2i8o16i2o", "aBx16b", "axb", "ABcd4b16a4b", "ldOi32o", "acdb", "x")
ALPHABET = 4 * "abcdABCDx1246" + "nchwoigNCOIG" + ascii_letters + digits + " \n\0-_.,/{}%é٣²"
TAGS_IN_THE_SLICE = 20_000


def mutated(random):
    tag = random.choice(SEEDS)
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(tag))
        stop = min(start + random.randint(0, 2), len(tag))
        piece = tag[start:stop]
        new = ("", random.choice(ALPHABET), piece.swapcase(), piece[::-1], piece * random.choice((2, 30, 5000)))
        tag = tag[:start] + random.choice(new) + tag[stop:]
    return tag


def is_plainly_valid(tag):
    """A tag in the letters a to l, with blocks of moderate size."""
    parts = re.fullmatch(r"([a-lA-L]{1,12})((?:(?:[2-9]|[1-6][0-9])[a-l]){0,3})", tag)
    if not parts or sorted(parts[1].lower()) != list(LETTERS[: len(parts[1])]):
        return False
    return {letter.lower() for letter in parts[1] if letter.isupper()} == set(re.findall("[a-l]", parts[2]))


def test_a_mutated_tag_is_refused_or_understood(fuzzing):
    random, deadline, done, accepted = Random(fuzzing.seed), monotonic() + fuzzing.seconds, 0, set()
    while (done := done + 1) <= TAGS_IN_THE_SLICE or monotonic() < deadline:
        tag = mutated(random)
        try:
            layout = lw.Layout(tag)
        except (lw.LayoutError, lw.LimitError) as error:
            assert not is_plainly_valid(tag) and len(str(error)) < 1000, tag
            continue
        assert re.fullmatch("[a-zA-Z0-9]*", tag) and lw.Layout(str(layout)) == layout, tag
        if is_plainly_valid(tag) and tag not in accepted:
            accepted.add(tag)
            shape = tuple(random.randint(1, 4) for _ in re.match(r"\D*", tag)[0])
            assert lw.empty(shape, tag, "u8").data.size == positions(shape, tag).size, tag
            if len(accepted) % 16 == 0:
                x = np.arange(1, 1 + np.prod(shape), dtype=np.int16).reshape(shape)
                with lw.use("interpreter"):
                    out = lw.reorder(x, out=lw.empty(shape, tag, "s16"))
                assert np.array_equal(unpack(out.data, shape, tag, "s16"), x), tag
    assert len(accepted) > 32
