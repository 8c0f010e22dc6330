"""Which GPUs take a cubin, and what happens when the driver disagrees."""

import hashlib

import pytest

import gpurt
from gpurt.backends.cuda.driver import compiler, hardware, modules
from tests import emulator
from tests.compiled.support import assert_is_the_layer, embedded, layer, load
from tests.support import CUDA, move_caches, session


@pytest.mark.parametrize(
    ("built_for", "gpu", "verdict"),
    [
        *((built_for, 87, "UNSUPPORTED") for built_for in (80, 86)),
        *((87, gpu, "UNSUPPORTED") for gpu in (88, 89)),
        (87, 87, "SUPPORTED_OPTIMAL"),
        (80, 89, "SUPPORTED_PREFER_RECOMPILATION"),
        (120, 121, "SUPPORTED_PREFER_RECOMPILATION"),
    ],
)
def test_no_cubin_crosses_between_desktop_and_tegra(built_for, gpu, verdict):
    needs, device = f"format=1;arch=sm_{built_for};cuda=13000", gpurt.get_virtual_device(f"sm_{gpu}")
    assert gpurt.get_model_compatibility_for_ep_devices([device], needs).name == f"EP_{verdict}"


@pytest.mark.emulated
def test_an_integrated_gpu_is_not_discrete(monkeypatch):
    from cupy.cuda import runtime

    describe = runtime.getDeviceProperties
    monkeypatch.setattr(runtime, "getDeviceProperties", lambda gpu: describe(gpu) | {"integrated": gpu})
    assert [gpu.is_integrated for gpu in hardware.cuda_report.__wrapped__().gpus] == [False, True]
    virtual = [gpurt.get_virtual_device(name).device.metadata["Discrete"] for name in ("sm_86", "sm_87")]
    assert virtual == ["1", "0"]


@pytest.mark.emulated
def test_a_payloads_refused_cubins_are_compiled_again(monkeypatch):
    cubin_for = compiler.cubin_for
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "cubin_for", lambda *given: b"\x01 no cubin" + cubin_for(*given))
        model = embedded(layer())
    with emulator.measure() as measured:
        assert_is_the_layer(load(model))
    assert measured.kernel_launches


def test_a_refused_entry_of_the_kernel_cache_is_replaced(monkeypatch, tmp_path):
    move_caches(monkeypatch, tmp_path, "kernels")
    foreign = b"\x01 no cubin" * 20
    for _ in range(2):
        for entry in tmp_path.glob("kernels/*/*"):
            entry.write_bytes(foreign + hashlib.sha256(foreign).digest())
        monkeypatch.setattr(modules, "_modules", {})
        assert_is_the_layer(session(layer(), CUDA))
    assert {entry.read_bytes()[:4] for entry in tmp_path.glob("kernels/*/*")} == {b"\x7fELF"}
