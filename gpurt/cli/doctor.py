"""`gpurt doctor`: says what gpurt finds on this machine, whether it works, and how to fix it if not."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
import onnx

import gpurt
from gpurt.caches import KERNELS
from gpurt.cli.plugins import add_plugin_argument, load_plugins
from gpurt.cli.terminal import CUDA, CommandError, add_json_argument, one_line, print_json, printable

_CACHE_VARIABLE = "GPURT_CACHE_DIR"
_LIBRARIES = (
    *("numpy", "onnx", "onnx-ir", "nvidia-ml-py", "cupy-cuda13x", "cuda-bindings", "cuda-pathfinder"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cublas"),
)
_CUDA_12_LIBRARIES = (
    "cupy-cuda12x",
    "nvidia-cuda-nvrtc-cu12",
    "nvidia-cuda-runtime-cu12",
    "nvidia-cublas-cu12",
)
_TEST_MODEL = """<ir_version: 10, opset_import: ["" : 21]>
doctor (float[1000] x) => (float[1000] y) {
    square = Mul(x, x)
    y = Sub(square, x)
}"""


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    cure: str


@dataclass(frozen=True)
class DeviceReport:
    type: str
    vendor: str
    metadata: dict[str, str]
    status: Literal["ok", "hidden", "unusable"] = "ok"
    device_id: int | None = None  # the CUDA provider's option
    problem: Diagnosis | None = None
    self_test: str | None = None  # of wgmma, bulk copies and dependent launch


@dataclass(frozen=True)
class KernelCacheReport:
    path: str
    entries: int
    size_bytes: int
    writable: bool
    problem: Diagnosis | None


@dataclass(frozen=True)
class PluginReport:
    source: str
    operators: tuple[str, ...]
    providers: dict[str, int]  # how many devices each has here


@dataclass(frozen=True)
class MachineReport:
    ok: bool
    devices: list[DeviceReport]
    driver_version: str | None
    versions: dict[str, str | None]
    kernel_cache: KernelCacheReport
    plugins: list[PluginReport]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "List the devices, the versions and the kernel cache, and try a kernel on each GPU. "
        "The exit status is 1 if a GPU is present but unusable."
    )
    add_plugin_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    report = _examine_machine(load_plugins(arguments))
    if arguments.json:
        print_json(dataclasses.asdict(report))
    else:
        print(*_report_lines(report), sep="\n", flush=True)  # ahead of the error, where both go to one file
    if not report.ok:
        raise CommandError("a GPU is present but unusable")


def _examine_machine(plugins: list[gpurt.LoadedPlugin]) -> MachineReport:
    devices = [_examine_device(device) for device in gpurt.get_hardware_devices()]
    drivers = (device.metadata.get("os_driver_version") for device in devices)
    return MachineReport(
        ok=all(device.status != "unusable" for device in devices),
        devices=devices,
        driver_version=next(filter(None, drivers), None),
        versions={"gpurt": gpurt.__version__, "python": platform.python_version()}
        | {name: _installed_version(name) for name in _LIBRARIES}
        | {name: version for name in _CUDA_12_LIBRARIES if (version := _installed_version(name))},
        kernel_cache=_examine_cache(KERNELS.folder),
        plugins=list(map(_examine_plugin, plugins)),
    )


def _examine_plugin(plugin: gpurt.LoadedPlugin) -> PluginReport:
    devices = Counter(device.ep_name for device in gpurt.get_ep_devices())
    return PluginReport(plugin.source, plugin.operators, {name: devices[name] for name in plugin.providers})


def _examine_device(hardware: gpurt.OrtHardwareDevice) -> DeviceReport:
    device = DeviceReport(hardware.type.name, hardware.vendor, dict(hardware.metadata))
    if hardware.type != gpurt.OrtHardwareDeviceType.GPU:
        return device
    for offered in gpurt.get_ep_devices():
        if offered.ep_name == CUDA and offered.device.metadata == hardware.metadata:
            device_id, self_test = int(offered.ep_options["device_id"]), gpurt.run_self_test(offered)
            device = dataclasses.replace(device, device_id=device_id, self_test=self_test)
            problem = _try_kernel(offered)
            return dataclasses.replace(device, status="unusable" if problem else "ok", problem=problem)
    details = gpurt.get_hardware_device_ep_incompatibility_details(CUDA, hardware)
    cause, _, cure = details["notes"].rpartition(". Cure: ")
    status: Literal["hidden", "unusable"] = "unusable" if details["reasons_bitmask"] else "hidden"
    return dataclasses.replace(device, status=status, problem=Diagnosis(cause, cure))


def _try_kernel(device: gpurt.OrtEpDevice) -> Diagnosis | None:
    """Compiles and runs a small kernel on the device, and returns what went wrong, if anything."""
    model = onnx.parser.parse_model(_TEST_MODEL).SerializeToString()
    x = np.arange(-500, 500, dtype=np.float32)  # whole numbers, so that no rounding excuses a difference
    options = gpurt.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([device], {})
    # A cached kernel would say nothing of the compiler.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, {_CACHE_VARIABLE: folder}):
        try:
            (y,) = gpurt.InferenceSession(model, options).run(None, {"x": x})
        except Exception as error:  # whatever it is, it belongs in the report
            extra = "cuda12" if _installed_version("cupy-cuda12x") else "cuda"
            return Diagnosis(
                f"A test kernel failed ({one_line(str(error))})",
                "see with `nvidia-smi` whether other programs hold the GPU; if none does, "
                f'run `pip install --force-reinstall ".[{extra}]"` in gpurt\'s checkout',
            )
    if not np.array_equal(y, x * x - x):
        return Diagnosis(
            "A test kernel disagrees with numpy", "look for faulty memory with `nvidia-smi -q -d ECC`"
        )
    return None


def _installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _examine_cache(folder: Path) -> KernelCacheReport:
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # another process may be replacing it
                sizes.append(Path(parent, name).stat().st_size)
    writable = _is_writable(folder)
    problem = Diagnosis(
        "The kernel cache cannot be written, so every process compiles its kernels anew",
        f"name a folder that can, as in `export {_CACHE_VARIABLE}=$PWD/gpurt-cache`",
    )
    return KernelCacheReport(str(folder), len(sizes), sum(sizes), writable, None if writable else problem)


def _is_writable(folder: Path) -> bool:
    """Whether the folder takes a file, or could be made. Nothing is left behind."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError:
        return False
    return True


def _report_lines(report: MachineReport) -> Iterator[str]:
    yield "Devices"
    for device in report.devices:
        yield f"  {device.type}  {', '.join(_device_details(device))}"
        if device.problem:
            yield from _problem_lines(device.status.capitalize(), device.problem, indent=7)
        elif device.type == "GPU":
            yield f"       Works as device_id {device.device_id}: a fresh kernel agrees with numpy."
            verdict = one_line(device.self_test or "")
            yield f"       Self-test of wgmma, bulk copies and dependent launch: {verdict}."
    if not any(device.type == "GPU" for device in report.devices):
        yield "  No NVIDIA GPU was found, so models run on numpy."
        yield "  If it has one, `nvidia-smi` must list it: install the driver, or give Docker --gpus all."

    yield "\nVersions"
    versions = {"NVIDIA driver": report.driver_version or "not found"} | report.versions
    width = max(map(len, versions))
    for name, version in versions.items():
        yield f"  {name:{width}}  {version or 'not installed'}"

    cache = report.kernel_cache
    yield f"\nKernel cache\n  {cache.path}"
    access = "writable" if cache.writable else "not writable"
    yield f"  entries: {cache.entries}, {cache.size_bytes / 2**20:.1f} MiB, {access}"
    if cache.problem:
        yield from _problem_lines("Slow", cache.problem, indent=2)

    for plugin in report.plugins:
        yield f"\nPlugin {printable(plugin.source)}"
        yield from (f"  operator {printable(name)}" for name in plugin.operators)
        yield from (
            f"  provider {printable(name)}, devices: {count}" for name, count in plugin.providers.items()
        )


def _device_details(device: DeviceReport) -> Iterator[str]:
    yield device.metadata.get("name") or device.vendor
    if capability := device.metadata.get("compute_capability"):
        yield f"compute capability {capability}"
    if memory_bytes := device.metadata.get("memory_bytes"):
        yield f"{int(memory_bytes) / 2**30:.1f} GiB"
    if bus_id := device.metadata.get("pci_bus_id"):
        yield f"PCI {bus_id}"


def _problem_lines(label: str, problem: Diagnosis, indent: int) -> Iterator[str]:
    yield f"{'':{indent}}{label}: {problem.cause}."
    yield f"{'':{indent}}Cure: {problem.cure}"
