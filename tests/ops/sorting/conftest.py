import pytest

import lanewise as lw
from lanewise.core.errors import DeviceError
from lanewise.targets import registry

SLOW = pytest.mark.large


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("opencl", marks=SLOW)])
def fast_device(request):
    """Like `device`, for tests that take too many kernels or keys for the interpreter and for OpenCL's compiler."""
    try:
        registry.device(request.param)
    except DeviceError as error:
        pytest.skip(str(error))
    with lw.use(request.param):
        yield request.param
