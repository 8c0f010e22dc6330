"""SessionOptions: a session's settings, with its choice of providers and its custom operators."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NoReturn, Self

import numpy as np

from gpurt import errors
from gpurt.api.config_keys import config_mistake
from gpurt.api.value import OrtValue
from gpurt.dtypes import NDArray
from gpurt.ep.callbacks import EpContextConfig, OrtEpContextDataBuffer, wrap_ort_read_callback
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.ep.devices import OrtEpDevice
from gpurt.options import SessionSettings
from gpurt.providers import registry, selection
from gpurt.providers.selection import OrtExecutionProviderDevicePolicy, ProviderChoice, SelectionDelegate


@dataclass(slots=True, eq=False)
class SessionOptions(SessionSettings):
    choices: list[ProviderChoice] = field(default_factory=list, init=False)
    policy: OrtExecutionProviderDevicePolicy | SelectionDelegate | None = field(default=None, init=False)
    custom_registries: list[CustomRegistry] = field(default_factory=list, init=False)
    ep_context_config: EpContextConfig = field(default_factory=EpContextConfig, init=False)
    is_load_cancelled: bool = field(default=False, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)
        if mistake := config_mistake(key, value):
            self.warn(mistake)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the weight of that name, if the model has one. Sessions share a host value's memory."""
        _add_without_replacing(self.initializers, {name: _host_array(value)})

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Replaces weights that the model keeps in other files. The values are copied."""
        arrays = [_host_array(value).copy() for value in values]
        _add_without_replacing(self.external_initializers, dict(zip(names, arrays, strict=True)))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        files = {}
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            content = np.frombuffer(buffer, np.uint8)
            if not 0 <= length <= content.size:
                raise errors.InvalidArgument(
                    f"the buffer for {name!r} has {content.size} bytes, not {length}"
                )
            files[name.removeprefix("./")] = content[:length]
        _add_without_replacing(self.external_files, files)

    def set_load_cancellation_flag(self, is_cancelled: bool) -> None:
        """Cancels the loading of a session with these options, after its current stage."""
        self.is_load_cancelled = is_cancelled

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(
            f"{path} is built for onnxruntime. Write its operators in Python, and add them with "
            "register_custom_registry or `gpurt.load_plugin(FILE)` (docs/guides/write-an-operator.md)"
        )

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], options: Mapping[str, Any]) -> None:
        self._add_choice(selection.for_devices(ep_devices, as_strings(options)))

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        if name not in registry.provider_names():
            raise RuntimeError(f"there is no provider {name!r}{selection.suggest_providers(name)}")
        if choice := selection.by_name(name, as_strings(options)):
            self._add_choice(choice)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        self.policy = OrtExecutionProviderDevicePolicy(policy)

    def set_provider_selection_policy_delegate(self, delegate: SelectionDelegate) -> None:
        if not callable(delegate):
            raise TypeError(f"the delegate must be callable, not {delegate!r}")
        self.policy = delegate

    def has_providers(self) -> bool:
        return bool(self.choices) or self.policy is not None

    def register_custom_registry(self, registry: CustomRegistry) -> None:
        if not isinstance(registry, CustomRegistry):
            raise TypeError(f"custom operators come in a CustomRegistry, not in {registry!r}")
        self.custom_registries.append(registry)

    def set_ep_context_data_read_func(
        self, read_func: Callable[[str, OrtEpContextDataBuffer], None], max_data_size: int
    ) -> None:
        read = wrap_ort_read_callback(read_func, max_data_size)
        self.ep_context_config = replace(self.ep_context_config, read=read)

    def clear_ep_context_data_read_func(self) -> None:
        self.ep_context_config = replace(self.ep_context_config, read=None)

    def snapshot(self) -> Self:
        """Returns a copy, so that later changes to these options do not reach a session."""
        snapshot = object.__new__(type(self))
        for name, value in self._field_values().items():
            setattr(snapshot, name, value.copy() if isinstance(value, dict | list) else value)
        return snapshot

    __copy__ = snapshot

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state to pickle, with each device named by its provider and index."""
        if self.custom_registries:
            _refuse_to_pickle("custom operators")
        if self.ep_context_config != EpContextConfig():
            _refuse_to_pickle("a payload callback")
        check_picklable(self.config)
        return self._field_values() | {"choices": list(map(_pickle_choice, self.choices))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        self.choices = [choice for each in state["choices"] if (choice := _unpickle_choice(*each))]

    def _field_values(self) -> dict[str, Any]:
        of_subclass = getattr(self, "__dict__", {})
        return {each.name: getattr(self, each.name) for each in fields(self)} | of_subclass

    def _add_choice(self, choice: ProviderChoice) -> None:
        self.choices.append(choice)
        self.config |= choice.config_entries()


def require_session_options(given: object, cure: str) -> None:
    if not isinstance(given, SessionOptions):
        if type(given).__name__ == "SessionOptions":
            cure = "make them with gpurt's class, or call gpurt.install_as_onnxruntime() before other imports"
        kind = f"{type(given).__module__.partition('.')[0]}.{type(given).__name__}".removeprefix("builtins.")
        raise TypeError(f"sess_options is a gpurt.SessionOptions, not {kind}; {cure}")


def as_strings(options: Mapping[str, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in options.items()}


def check_picklable(entries: Mapping[str, str]) -> None:
    """Refuses config entries or provider options that hold an address in this process."""
    for key, value in entries.items():
        if key.rpartition(".")[2] == "user_compute_stream" and value != "0":
            _refuse_to_pickle("a user_compute_stream")


def _refuse_to_pickle(what: str) -> NoReturn:
    raise pickle.PicklingError(f"{what} cannot be pickled; make the session where it is used")


def _host_array(value: OrtValue) -> NDArray:
    if not isinstance(value, OrtValue):
        raise TypeError(f"expected an OrtValue, not {type(value).__name__}; see OrtValue.ortvalue_from_numpy")
    return value.numpy()


def _add_without_replacing(known: dict[str, NDArray], added: Mapping[str, NDArray]) -> None:
    if repeated := sorted(known.keys() & added.keys()):
        raise errors.InvalidArgument(f"{repeated[0]!r} is in the session options already")
    known |= added


def _pickle_choice(choice: ProviderChoice) -> tuple[str, list[int], dict[str, str]]:
    """Returns a provider choice as its name, device indices and options."""
    if any(device.device.is_virtual for device in choice.devices):
        raise pickle.PicklingError("a virtual device cannot be pickled; it serves only to compile")
    listed = registry.factory_of(choice.devices[0]).devices
    return choice.name, [listed.index(device) for device in choice.devices], dict(choice.options)


def _unpickle_choice(name: str, indices: list[int], options: dict[str, str]) -> ProviderChoice | None:
    """Finds a pickled provider choice among this machine's devices. None if it is unusable."""
    factory = registry.find(name)
    if factory is None or not factory.devices or "device_id" in options:
        return selection.by_name(name, options)
    if max(indices) >= len(factory.devices):
        raise errors.InvalidArgument(f"{name} has fewer devices here than where its options were pickled")
    return selection.for_devices([factory.devices[index] for index in indices], options)
