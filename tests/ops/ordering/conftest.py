import pytest

import lanewise as lw


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def quick_device(request):
    """Like `device`, for tests that take too many kernels for OpenCL's compiler."""
    with lw.use(request.param):
        yield request.param
