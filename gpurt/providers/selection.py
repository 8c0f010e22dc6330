"""Chooses a session's providers: by name, by device, by policy, or by default."""

import enum
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpurt import errors
from gpurt.ep.devices import CPU, CUDA, OrtEpDevice, OrtHardwareDeviceType
from gpurt.providers import registry
from gpurt.providers.hardware import hardware_devices
from gpurt.runtime.plugin_errors import blaming
from gpurt.wording import closest, quoted, short_provider_name

MAX_SELECTIONS = 8
_BARE_CUDA_OPTIONS = ("use_tf32", "user_compute_stream", "has_user_compute_stream")

# (devices, model metadata, runtime metadata, most selections) to the devices to use, the best first
SelectionDelegate: TypeAlias = Callable[
    [list[OrtEpDevice], dict[str, str], dict[str, str], int], Sequence[OrtEpDevice]
]


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


_Policy, _Type = OrtExecutionProviderDevicePolicy, OrtHardwareDeviceType
_PREFERRED = {
    **dict.fromkeys([_Policy.PREFER_GPU, _Policy.MAX_PERFORMANCE], _Type.GPU),
    **dict.fromkeys([_Policy.PREFER_NPU, _Policy.MAX_EFFICIENCY, _Policy.MIN_OVERALL_POWER], _Type.NPU),
}


@dataclass(frozen=True)
class ProviderChoice:
    """A provider that is selected for a session, as its devices and its options."""

    devices: tuple[OrtEpDevice, ...]
    options: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.devices[0].ep_name

    def config_entries(self) -> dict[str, str]:
        return {_config_prefix(self.name) + key: value for key, value in self.options.items()}


def options_in(config: Mapping[str, str], provider: str) -> dict[str, str]:
    """Returns a provider's options: the config entries that start with `ep.<lower-case name>.`."""
    # onnxruntime's CUDA plugin reads the shorter prefix, and some options with none. The longest wins.
    options = {key: config[key] for key in _BARE_CUDA_OPTIONS if provider == CUDA and key in config}
    for prefix in ("ep.cuda.", _config_prefix(CUDA)) if provider == CUDA else (_config_prefix(provider),):
        options |= {key.removeprefix(prefix): text for key, text in config.items() if key.startswith(prefix)}
    return options


def _config_prefix(provider: str) -> str:
    return f"ep.{provider.lower()}."


def for_devices(devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> ProviderChoice:
    """Selects the provider of these devices, narrowed to the `device_id` option if there is one."""
    if len({registry.factory_of(device) for device in devices}) != 1:
        raise errors.InvalidArgument("give one or more devices, all of the same provider")
    wanted = options.get("device_id")
    numbered = [device.ep_options["device_id"] for device in devices if "device_id" in device.ep_options]
    if wanted is not None and numbered:
        if wanted not in numbered:
            name = devices[0].ep_name
            raise errors.InvalidArgument(
                f"{name} has no usable device_id {wanted!r} here, only {', '.join(numbered)}"
            )
        devices = [device for device in devices if device.ep_options.get("device_id") == wanted]
    return ProviderChoice(tuple(devices), {**devices[0].ep_options, **options})


def by_name(name: str, options: Mapping[str, str]) -> ProviderChoice | None:
    """Selects a provider's first device, or the one that `device_id` names. If it has none, warns."""
    factory = registry.find(name)
    if factory is None or not factory.devices:
        why = f"There is no such provider{suggest_providers(name)}"
        if factory:
            why = " ".join(_problems(name)) or "It has no device; `gpurt doctor` lists those that were found"
        warnings.warn(f"The provider {name!r} is not available, and is skipped. {why}", stacklevel=2)
        return None
    choice = for_devices(factory.devices, options)
    return ProviderChoice(choice.devices[:1], choice.options)


def suggest_providers(unknown: str) -> str:
    """Returns the end of a message about an unknown provider: the closest name, or else all of them."""
    names = {short_provider_name(name): name for name in registry.provider_names()}
    if match := closest(short_provider_name(unknown), names):
        return f" (did you mean {names[match]!r}?)"
    return f"; gpurt has {quoted(names.values())}, and the first compiles its own kernels for NVIDIA GPUs"


def available_names() -> list[str]:
    """Returns the providers that work here. It warns of a GPU that is present but unusable."""
    names = [
        name for name in registry.provider_names() if (factory := registry.find(name)) and factory.devices
    ]
    if CUDA not in names and (problems := _problems(CUDA, faults_only=True)):
        warnings.warn(
            f"gpurt cannot use the GPU, and falls back to the CPU. {' '.join(problems)}", stacklevel=2
        )
    return names


def by_policy(policy: OrtExecutionProviderDevicePolicy) -> list[ProviderChoice]:
    """Selects the best device of the type that the policy prefers, and then the best CPU device."""
    devices = _sorted_devices()
    firsts = (
        next((device for device in devices if device.device.type == kind), None)
        for kind in (_PREFERRED.get(policy), _Type.CPU)
    )
    return _by_provider([device for device in firsts if device is not None])


def by_delegate(delegate: SelectionDelegate, model_metadata: dict[str, str]) -> list[ProviderChoice]:
    """Selects the devices that the application's callback picks."""
    devices = _sorted_devices()
    try:
        with blaming("the selection delegate"):
            chosen = list(delegate(list(devices), model_metadata, {}, MAX_SELECTIONS))
    except Exception as error:
        raise errors.Fail(str(error)) from error
    if not 0 < len(chosen) <= MAX_SELECTIONS or any(device not in devices for device in chosen):
        raise errors.Fail(
            f"the selection delegate must give 1 to {MAX_SELECTIONS} of its devices, not {chosen}"
        )
    return _by_provider(chosen)


def _by_provider(devices: Sequence[OrtEpDevice]) -> list[ProviderChoice]:
    """Groups devices into one choice for each provider, in order."""
    groups: dict[str, list[OrtEpDevice]] = {}
    for device in dict.fromkeys(devices):
        groups.setdefault(device.ep_name, []).append(device)
    return [for_devices(group, {}) for group in groups.values()]


def _sorted_devices() -> list[OrtEpDevice]:
    """Returns the real devices, the most preferred first."""

    def rank(device: OrtEpDevice) -> tuple[object, ...]:
        hardware = device.device
        return (
            -hardware.type,  # NPUs, GPUs, CPUs
            device.ep_name == CPU,
            hardware.metadata.get("Discrete") != "1",
            registry.factory_of(device).vendor_id != hardware.vendor_id,
            device.ep_name,
        )

    return sorted((device for device in registry.ep_devices() if not device.device.is_virtual), key=rank)


def _problems(name: str, faults_only: bool = False) -> list[str]:
    """Returns a provider's reasons for not using this machine's hardware, as sentences."""
    factory = registry.find(name)
    assert factory is not None
    details = filter(None, map(factory.incompatibility, hardware_devices()))
    notes = (each.notes for each in details if each.reasons or not faults_only)
    return [f"{note}." for note in dict.fromkeys(notes) if note]
