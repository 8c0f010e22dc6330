"""Which GPUs are found, on each machine that the emulator plays."""

import ast
import dataclasses
import shutil

import pytest

from gpurt.backends.cuda.driver import hardware
from gpurt.backends.cuda.driver.hardware import DriverReport, Gpu
from tests.emulator.processes import run_on

FIRST = Gpu("Emulated H100", "0000:1a:00.0", 0x2330, 90, 80 << 30, ordinal=0)
SECOND = dataclasses.replace(FIRST, pci_bus_id="0000:1b:00.0", ordinal=1)
SURVEY = """
import dataclasses, sys
import gpurt
from gpurt.backends.cuda.driver import hardware
assert not {"cupy", "cuda", "pynvml"} & set(sys.modules)
print(([dataclasses.astuple(gpu) for gpu in hardware.gpus()], hardware.driver_version()))
"""


def numbered(gpu, ordinal):
    return dataclasses.replace(gpu, ordinal=ordinal)


def as_card(gpu):
    return Gpu("NVIDIA device 2330", gpu.pci_bus_id, gpu.product_id, None, None, None)


@pytest.mark.emulated
def test_a_hidden_gpu_is_found_without_nvml_and_the_import_loads_nothing():
    result = run_on("--gpus 2 --driver no-nvml", SURVEY, CUDA_VISIBLE_DEVICES="1")
    assert result.returncode == 0, result.stderr
    gpus, version = ast.literal_eval(result.stdout)
    assert ([Gpu(*fields) for fields in gpus], version) == ([numbered(SECOND, 0), as_card(FIRST)], None)


@pytest.mark.emulated
def test_cards_without_a_driver_are_found_on_the_bus(monkeypatch):
    monkeypatch.setattr(hardware, "cuda_report", DriverReport)
    monkeypatch.setattr(hardware, "nvml_report", DriverReport)
    assert hardware.gpus.__wrapped__() == (as_card(FIRST), as_card(SECOND))


@pytest.mark.emulated
def test_the_gpus_come_in_cudas_order():
    assert hardware.gpus() == (FIRST, SECOND)
    assert hardware.nvml_report().gpus == (numbered(FIRST, None), numbered(SECOND, None))


@pytest.mark.emulated
@pytest.mark.parametrize("served", [(), (numbered(FIRST, None),)], ids=["no NVML", "NVML"])
def test_a_container_leaves_out_its_hosts_other_gpus_unless_they_lack_a_driver(served, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "PCI_FOLDER", shutil.copytree(hardware.PCI_FOLDER, tmp_path / "pci"))
    monkeypatch.setattr(hardware, "cuda_report", lambda: DriverReport((FIRST,)))
    monkeypatch.setattr(hardware, "nvml_report", lambda: DriverReport(served))
    assert hardware.gpus.__wrapped__() == (FIRST,)
    (hardware.PCI_FOLDER / SECOND.pci_bus_id / "driver").rmdir()
    assert hardware.gpus.__wrapped__() == (FIRST, as_card(SECOND))


def test_cuda_alone_is_enough_where_there_is_no_pci_folder(monkeypatch, tmp_path):
    partitions = tuple(dataclasses.replace(FIRST, product_id=0, ordinal=ordinal) for ordinal in (0, 1))
    monkeypatch.setattr(hardware, "PCI_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(hardware, "cuda_report", lambda: DriverReport(partitions))
    monkeypatch.setattr(hardware, "nvml_report", DriverReport)
    assert hardware.gpus.__wrapped__() == partitions


@pytest.mark.parametrize(("reported", "dotted"), [("581.15", "581.15.0.0"), ("580.95.05", "580.95.5.0")])
def test_the_drivers_version_has_four_parts(reported, dotted, monkeypatch):
    monkeypatch.setattr(hardware, "nvml_report", lambda: DriverReport(driver_version=reported))
    assert hardware.driver_version() == dotted
