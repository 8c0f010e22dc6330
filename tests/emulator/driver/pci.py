"""A stand-in for Linux's folder of PCI devices, where a card shows even if it has no driver."""

import functools
import os
import tempfile
from pathlib import Path
from types import ModuleType

from .. import played_machine
from ..faults import REPORT_VARIABLE
from ..hardware import NVIDIA

_VGA, _3D_CONTROLLER, _AUDIO = 0x030000, 0x030200, 0x040300
_SERVER_CONSOLE = (0x1A03, 0x2000, _VGA)  # ASPEED's
_AUDIO_PRODUCT = 0x22BA


def redirect_folder(hardware: ModuleType) -> None:
    hardware.PCI_FOLDER = Path(_folder().name)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory:
    """Creates the folder, with other devices that a search for GPUs must skip. It lasts until exit."""
    machine, report = played_machine(), os.environ.get(REPORT_VARIABLE, "")
    folder = tempfile.TemporaryDirectory(prefix="gpurt-pci-", dir=report if os.path.isdir(report) else None)
    _add_device(Path(folder.name, "0000:02:00.0"), *_SERVER_CONSOLE)
    for card in machine.cards:
        gpu, audio = (Path(folder.name, f"0000:{card.bus:02x}:00.{function}") for function in (0, 1))
        _add_device(gpu, NVIDIA, card.hardware.product_id, _3D_CONTROLLER)
        _add_device(audio, NVIDIA, _AUDIO_PRODUCT, _AUDIO)
        if machine.driver.version:
            (gpu / "driver").mkdir()
    return folder


def _add_device(folder: Path, vendor: int, product: int, kind: int) -> None:
    folder.mkdir()
    for name, text in {
        "vendor": f"{vendor:#06x}",
        "device": f"{product:#06x}",
        "class": f"{kind:#08x}",
    }.items():
        (folder / name).write_text(text + "\n")
