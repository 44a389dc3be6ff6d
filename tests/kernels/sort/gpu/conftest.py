"""The devices on which the plans for long rows run."""

import pytest
from support.row_arrays import LONG_ROW_MODELS


@pytest.fixture(
    params=[
        "h100",
        "portable",
        pytest.param("narrow", marks=pytest.mark.large),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    return LONG_ROW_MODELS.get(request.param, request.param)


@pytest.fixture(params=["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
def nvidia(request):
    return LONG_ROW_MODELS.get(request.param, request.param)
