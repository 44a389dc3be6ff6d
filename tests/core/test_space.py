import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.views import offsets, random_shape, random_view

from lanewise.core.dtypes import F32
from lanewise.core.space import Mode, normalise
from lanewise.core.view import strided

seeds = st.integers(0, 2**32)


def columns_of(space):
    """Every point of the space, as a row of its columns."""
    points = np.array([space.bases])
    for mode in space.modes:
        points = (points + np.arange(mode.extent)[:, None, None] * np.array(mode.strides)).reshape(-1, len(space.bases))
    for fold in space.folds:
        points[:, fold.column] += (points[:, fold.coordinate] + fold.start) // fold.divisor * fold.stride
    return points


@settings(max_examples=200)
@given(seeds)
def test_normalising_pairs_the_same_elements_and_finds_all_padding(seed):
    random = np.random.default_rng(seed)
    shape = random_shape(random, 2000)
    axis = int(random.integers(len(shape)))
    start = int(random.integers(shape[axis])) * (seed % 2)
    views = [
        random_view(random, shape, F32, 0, is_output=slot == 0).slice(axis, start, shape[axis]) for slot in range(3)
    ]
    space = normalise(views)
    points = columns_of(space)
    is_data = np.all([points[:, bound.coordinate] < bound.limit for bound in space.bounds] or [[True] * len(points)], 0)
    expected = np.stack([offsets(view, view.shape).ravel() for view in views], 1)
    assert sorted(points[is_data, :3].tolist()) == sorted(expected.tolist())
    assert sorted(points[:, 0]) == sorted(offsets(views[0]).ravel())


@given(seeds)
def test_a_span_holds_every_element(seed):
    random = np.random.default_rng(seed)
    view = random_view(random, random_shape(random, 2000), F32, 0)
    assert view.span() == (offsets(view).min() * 4, offsets(view).max() * 4 + 4)


def test_nchw_to_nhwc_is_a_batch_of_transpositions():
    shape = (2, 3, 4, 5)
    space = normalise([strided(F32, shape, (60, 1, 15, 3)), strided(F32, shape)])
    assert space.modes == (Mode(3, (1, 20)), Mode(20, (3, 1)), Mode(2, (60, 60)))


def test_groups_share_a_value_among_neighbours():
    assert offsets(strided(F32, (3,)).spread((6,))).tolist() == [0, 0, 1, 1, 2, 2]
    assert offsets(strided(F32, (2,)).spread((5,), groups=(4,))).tolist() == [0, 0, 0, 0, 1]
