"""The process's providers. The built-in ones are registered like plugins, when they are first asked for."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gpurt import errors
from gpurt.backends import cpu, cuda
from gpurt.ep import HOST, MemorySpace
from gpurt.ep.devices import CPU, CUDA, OrtDeviceMemoryType, OrtEpDevice, OrtHardwareDevice, OrtMemoryInfo
from gpurt.finalizers import ReleaseStage, when_dropped
from gpurt.forking import fork_safe_lock
from gpurt.providers import libraries
from gpurt.providers.factories import RegisteredFactory
from gpurt.providers.hardware import cpu_device, hardware_devices
from gpurt.runtime.plugin_errors import blaming

MAX_FACTORIES = 4


@dataclass(frozen=True)
class _Library:
    factories: list[RegisteredFactory]
    releases: ExitStack

    def __post_init__(self) -> None:
        when_dropped(self, ReleaseStage.LIBRARIES, self.releases.close)


lock = fork_safe_lock()  # held from choosing a factory until a session holds it
_built_in: dict[str, _Library] = {}
_plugins: dict[str, _Library] = {}


def register(name: str, source: libraries.Source) -> None:
    """Loads a plugin library, and makes its providers available."""
    with lock, ExitStack() as releases:
        if name in _plugins:
            raise errors.Fail(f"a plugin library is registered as {name!r} already")
        create, path = libraries.load(name, source, releases)
        _plugins[name] = _start(name, create, path, hardware_devices(), releases)


def unregister(name: str) -> None:
    """Releases a plugin library, or raises if sessions, values or streams still use it."""
    with lock:
        if name not in _plugins:
            raise errors.Fail(f"no plugin library is registered as {name!r}")
        factories = _plugins[name].factories
        for factory in factories:
            factory.close_shared_memories()
        if any(+factory.users for factory in factories):
            gc.collect()  # a dropped session may linger in a cycle, such as a traceback's
        if users := sorted({user for factory in factories for user in +factory.users}):
            raise errors.Fail(f"the plugin library {name!r} still has {' and '.join(users)}; drop them first")
        _plugins.pop(name).releases.close()


def find(name: str) -> RegisteredFactory | None:
    """Returns a provider's factory, or None. Only asking for the CUDA provider initialises CUDA."""
    with lock:
        if name in (CPU, CUDA) and name not in _built_in:
            package, hardware = (cpu, [cpu_device()]) if name == CPU else (cuda, hardware_devices())
            with ExitStack() as releases:
                _built_in[name] = _start(name, package.create_ep_factories, None, hardware, releases)
        if name in _built_in:
            return _built_in[name].factories[0]
        return next((factory for factory in _plugin_factories() if factory.name == name), None)


def provider_names() -> list[str]:
    with lock:
        return [CUDA, CPU, *(factory.name for factory in _plugin_factories())]


def ep_devices() -> list[OrtEpDevice]:
    with lock:
        factories = [find(CPU), find(CUDA), *_plugin_factories()]
        return [device for factory in factories if factory is not None for device in factory.devices]


def virtual_cuda_device(architecture: str) -> OrtEpDevice:
    factory = find(CUDA)
    assert factory is not None
    return factory.adopt(cuda.virtual_device(architecture), {})


def factory_of(device: OrtEpDevice) -> RegisteredFactory:
    factory = find(device.ep_name) if isinstance(device, OrtEpDevice) else None
    if factory is None or not factory.owns(device):
        raise errors.InvalidArgument(f"{device!r} is not a registered device; take one from get_ep_devices()")
    return factory


def memory_of(device_type: str, device_id: int) -> MemorySpace:
    """Returns a device's memory, for values that belong to no session."""
    wanted = {"gpu": "cuda"}.get(device_type.lower(), device_type.lower())
    if wanted == "cpu":
        return HOST
    if ":" in wanted:
        raise errors.InvalidArgument(
            f"device_type is a name such as 'cuda', not {device_type!r}; its number is device_id"
        )
    return _find_memory(
        lambda info: (info.name.lower(), info.device_id) == (wanted, device_id), f"{wanted}:{device_id}"
    )


def memory_for(info: OrtMemoryInfo) -> MemorySpace:
    return HOST if info.name.lower() == "cpu" else _find_memory(info.__eq__, repr(info))


def _find_memory(matches: Callable[[OrtMemoryInfo], bool], description: str) -> MemorySpace:
    with lock:
        for device in ep_devices():
            for info in map(device.memory_info, OrtDeviceMemoryType):
                if info is not None and matches(info):
                    return factory_of(device).shared_memory(info)
    raise errors.InvalidArgument(
        f"no usable device has the memory {description}; use 'cpu', or see `gpurt doctor`"
    )


def _plugin_factories() -> Iterator[RegisteredFactory]:
    return (factory for library in _plugins.values() for factory in library.factories)


def _start(
    name: str,
    create: Callable[[], Any],
    path: str | None,
    hardware: Sequence[OrtHardwareDevice],
    releases: ExitStack,
) -> _Library:
    """Creates and checks a library's factories. On success, the library owns `releases`."""
    owner = f"the plugin library ({name})"
    with blaming(f"{owner}'s create_ep_factories"):
        made = list(create())
    factories = [RegisteredFactory(each, owner, releases) for each in made]
    if not 0 < len(factories) <= MAX_FACTORIES:
        raise errors.Fail(
            f"{owner}'s create_ep_factories returned {len(factories)} factories, and not 1 to {MAX_FACTORIES}"
        )
    taken = [] if path is None else provider_names()
    for factory in factories:
        if factory.name in taken:
            raise errors.Fail(f"{owner} offers {factory.name}, which is registered already")
        taken.append(factory.name)
        factory.start(list(hardware), path, name.endswith(".virtual"), releases)
        others = (other for other in (*_plugin_factories(), *factories) if other is not factory)
        memories = {"cpu", "cuda", "gpu"}.union(*(other.memory_names for other in others))
        if path is not None and (clashes := factory.memory_names & memories):
            raise errors.Fail(f"{factory.name} names its memory {min(clashes)!r}, as another provider does")
    return _Library(factories, releases.pop_all())
