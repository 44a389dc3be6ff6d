import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import positions, tags

import lanewise as lw
from lanewise.core.dtypes import F32
from lanewise.core.layout import dense_view

SPELLINGS = {
    "nhwc": "acdb",
    "nChw16c": "aBcd16b",
    "nc": "ab",
    "chwn": "bcda",
    "hwio": "cdba",
    "OIhw4i16o4i": "ABcd4b16a4b",
    "Goidhw16g": "Abcdef16a",
    "ntc": "bac",
    "tn": "ab",
    "ldnc": "abcd",
    "ldgoi": "abdec",
    "ldOi32o": "abDc32d",
    "OhwI24o": "Acdb24a",
    "gIOhw2i8o16i2o": "aBCde2c8b16c2b",
}


@pytest.mark.parametrize(("alias", "tag"), SPELLINGS.items())
def test_an_alias_is_its_tag(alias, tag):
    layout = lw.Layout(alias)
    assert layout == lw.Layout(tag) == pickle.loads(pickle.dumps(layout)) and layout == tag
    assert hash(layout) == hash(lw.Layout(tag)) and str(layout) == alias


@pytest.mark.parametrize(
    ("tag", "rank", "spelled"),
    [("x", 1, "a"), ("x", 0, ""), ("axb", 2, "ab"), ("axb", 5, "acdeb"), ("aBx16b", 4, "aBcd16b"), ("xba", 3, "cba")],
)
def test_x_stands_for_the_other_axes(tag, rank, spelled):
    assert lw.empty((2,) * rank, tag, "u8").layout == spelled


@given(st.data(), st.lists(st.integers(1, 7), max_size=4))
def test_a_view_puts_each_element_where_the_tag_says(data, shape):
    tag = data.draw(tags(len(shape)))
    view, expected = dense_view(lw.Layout(tag), F32, shape), positions(shape, tag)
    found = np.zeros(view.padded, int)
    for digits, index in zip(view.digits, np.indices(view.padded)):
        for size, stride in digits:
            index, digit = np.divmod(index, size)
            found += digit * stride
    assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    "tag",
    [
        *("aab", "ac", "aB", "ab16b", "aB16a", "aB0b", "aB16", "aB16B", "a b", "ab\n", "aB-4b", "aB٤b", "axx", "aX4x"),
        *("nchwo", "abcdefghijklm", "A" + "2a" * 13, "A99999999a", "AB8192a8192b", "a" * 10**6),
    ],
    ids=lambda tag: repr(tag[:20]),
)
def test_a_malformed_tag_is_refused(tag):
    with pytest.raises(lw.LayoutError) as error:
        lw.Layout(tag)
    assert len(str(error.value)) < 300


@pytest.mark.parametrize("tag", ["nchw", "a", "", "aBx4bc", "acx"])
def test_a_tag_must_fit_the_rank(tag):
    with pytest.raises(lw.LayoutError):
        lw.reorder(np.zeros((2, 3)), tag)
