"""The emulated machine, as CUDA and NVML show it."""

import pynvml
import pytest
from cupy.cuda import runtime

from ..machine import Machine
from ..processes import run_on


@pytest.mark.parametrize(
    ("selection", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("GPU-e2e2,0", [2, 0]),
        ("GPU-e", []),
    ],
)
def test_cuda_visible_devices_selects_and_orders(selection, indices):
    machine = Machine.of("sm_90", 3)
    assert [card.index for card in machine.visible_cards(selection)] == indices


def test_cards_of_different_kinds_keep_their_own_limits_and_cubins():
    program = """if True:
        import cupy, pynvml
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index)))
        for device in map(cupy.cuda.Device, range(2)):
            with device:
                kernel = cupy.RawKernel('extern "C" __global__ void run() {}', "run")
                print(device.attributes["MultiProcessorCount"], kernel.binary_version)
    """
    result = run_on("--arch sm_80,sm_90", program, CUDA_VISIBLE_DEVICES="1,0")
    assert result.stdout.splitlines() == ["Emulated A100", "Emulated H100", "132 90", "108 80"], result.stderr


def test_nvml_and_cuda_describe_the_same_devices():
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    by_address = {pynvml.nvmlDeviceGetPciInfo(handle).busIdLegacy.upper(): handle for handle in handles}
    for device in range(runtime.getDeviceCount()):
        handle = by_address[runtime.deviceGetPCIBusId(device).upper()]
        properties, pci = runtime.getDeviceProperties(device), pynvml.nvmlDeviceGetPciInfo(handle)
        assert pynvml.nvmlDeviceGetName(handle) == properties["name"].decode()
        assert pynvml.nvmlDeviceGetCudaComputeCapability(handle) == (properties["major"], properties["minor"])
        assert (pci.bus, pci.pciDeviceId & 0xFFFF) == (properties["pciBusID"], 0x10DE)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetHandleByIndex(len(by_address))
    pynvml.nvmlShutdown()
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        pynvml.nvmlDeviceGetCount()
