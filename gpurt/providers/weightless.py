"""Checks that a provider supports the weightless mode that a session requests."""

from collections.abc import Sequence

from gpurt import errors
from gpurt.ep.devices import OrtEpDevice
from gpurt.options import WeightlessMode
from gpurt.providers.instance import SessionProvider

_EITHER = "all_or_external_only"
_HOOK = "get_weightless_support"


class ModeRefused(errors.EPFail, RuntimeError):
    """An unsupported weightless mode. onnxruntime's `ModelCompiler` raises it as a `RuntimeError`."""


def check_devices(devices: Sequence[OrtEpDevice], mode: WeightlessMode) -> None:
    """Raises unless each device's metadata advertises the mode."""
    for device in devices:
        if not _supports_mode(advertised := _advertised(device), mode):
            raise ModeRefused(
                f"{device!r} has the weightless support {advertised!r}, not {_mode_name(mode)!r}"
            )


def check_provider(provider: SessionProvider, device: OrtEpDevice, mode: WeightlessMode) -> None:
    """Raises unless the provider itself reports support for the mode."""
    if provider.ep.version < 29:  # it had no way to answer
        return
    if not provider.ep.offers(_HOOK):
        raise errors.NotImplemented(f"{provider.ep.culprit(_HOOK)} is needed for a weightless mode")
    answer = provider.ep.call(_HOOK)
    if answer != _advertised(device):
        provider.logger.warning(
            "%s returns %r, unlike its device's metadata", provider.ep.culprit(_HOOK), answer
        )
    if not _supports_mode(answer, mode):
        raise errors.EPFail(
            f"{provider.name} has the weightless support {answer!r}, not {_mode_name(mode)!r}"
        )


def _advertised(device: OrtEpDevice) -> str:
    """Returns the weightless support that a device's metadata declares."""
    single = device.ep_metadata.get("weightless_support", "none")
    return device.ep_metadata.get("weightless_supported_modes", "none" if single == _EITHER else single)


def _supports_mode(support: str, mode: WeightlessMode) -> bool:
    return support in (_mode_name(mode), _EITHER)


def _mode_name(mode: WeightlessMode) -> str:
    return mode.name.lower()
