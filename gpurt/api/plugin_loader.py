"""`load_plugin`: gives every later session the custom operators and the providers of a Python file."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType

from gpurt import errors
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.providers import libraries, registry


@dataclass(frozen=True)
class LoadedPlugin:
    source: str  # a module's name or an absolute path, by which another process can load it
    operators: tuple[str, ...]  # each as domain::name
    providers: tuple[str, ...]


_loaded: dict[str, LoadedPlugin] = {}
_registries: list[CustomRegistry] = []


def load_plugin(source: str | os.PathLike[str]) -> LoadedPlugin:
    """Runs a Python file, a module or an entry point, once, and registers what it holds in this process.

    That is the providers of its `create_ep_factories`, which a session may then choose, and the custom
    operators of each `CustomRegistry` at its top level, which every later session has.
    """
    name = os.fspath(source) if libraries.is_module_name(source) else os.path.realpath(source)
    with registry.lock:
        if name not in _loaded:
            _loaded[name] = _load(name, source)
        return _loaded[name]


def plugin_registries() -> list[CustomRegistry]:
    """Returns the custom operators of all loaded plugins."""
    return list(_registries)


def _load(name: str, source: str | os.PathLike[str]) -> LoadedPlugin:
    with ExitStack() as on_failure:
        code = libraries.import_plugin(name, None if libraries.has_entry_point(name) else source, on_failure)
        module = (
            code if isinstance(code, ModuleType) else None
        )  # an entry point may name the factories' maker
        found = _registries_in(module, os.fspath(source)) if module else []
        before = registry.provider_names()
        if module is None or hasattr(module, "create_ep_factories"):
            registry.register(name, module)
        elif not found:
            raise errors.InvalidArgument(
                f"the plugin {os.fspath(source)} holds nothing to load. At its top level, outside any "
                "function, define a gpurt.CustomRegistry with operators in it, or a function "
                "create_ep_factories"
            )
        on_failure.pop_all()
    _registries.extend(found)
    descriptions = (kernel.description for each in found for kernel in each.kernels)
    operators = dict.fromkeys(f"{each.domain}::{each.name}" for each in descriptions)
    return LoadedPlugin(name, tuple(operators), tuple(registry.provider_names()[len(before) :]))


def _registries_in(module: ModuleType, label: str) -> list[CustomRegistry]:
    """Returns a module's top-level registries that hold anything, or raises if one clashes with another's."""
    values = vars(module).values()
    found = [x for x in values if isinstance(x, CustomRegistry) and (x.kernels or x.operator_sets)]
    try:
        CustomRegistry.union([*_registries, *found])
    except errors.InvalidArgument as error:
        raise errors.InvalidArgument(f"the plugin {label} repeats another's work: {error}") from None
    return found
