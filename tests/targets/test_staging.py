"""Host arrays on a device that has memory of its own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lanewise as lw
from lanewise.targets import registry, staging


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
@pytest.mark.parametrize("part", [np.s_[:, 2:5], np.s_[::-2, ::-3], np.s_[:, 4]], ids=["columns", "stepped", "one"])
def test_what_another_thread_writes_between_the_elements_of_out_is_kept(device, monkeypatch, part, dtype):
    if device not in ("opencl", "cuda"):
        pytest.skip("the device writes only what its kernels do")
    monkeypatch.setattr(registry.device(device), "shares_host_memory", False, raising=False)
    whole, is_ours = np.zeros((9, 7), dtype), np.zeros((9, 7), bool)
    is_ours[part] = True
    source = np.arange(1, 1 + is_ours.sum()).astype(dtype).reshape(whole[part].shape)
    download = staging.Download.make

    def make_after_anothers_write(*arguments):
        whole[~is_ours] = 99
        download(*arguments)

    monkeypatch.setattr(staging.Download, "make", make_after_anothers_write)
    lw.reorder(source, out=whole[part])
    assert_array_equal(whole[part], source)
    assert (whole[~is_ours] == 99).all()
