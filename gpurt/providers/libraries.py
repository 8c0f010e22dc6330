"""Finds the code of a plugin: a module, a file, or a package's entry point."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from gpurt import errors
from gpurt.runtime.plugin_errors import blaming

ENTRY_POINT_GROUP = "gpurt.providers"

Source: TypeAlias = str | os.PathLike[str] | ModuleType | None


def load(name: str, source: Source, releases: ExitStack) -> tuple[Callable[[], Any], str]:
    """Imports a plugin library, and returns its `create_ep_factories` and its path."""
    with blaming(f"importing the plugin library {name!r}"):
        found = _from_entry_point(name) if source is None else _import(source, releases)
    create = getattr(found, "create_ep_factories", found)
    if not callable(create):
        raise errors.Fail(f"the plugin library {name!r} has no function create_ep_factories")
    module = found if isinstance(found, ModuleType) else sys.modules.get(found.__module__)
    return create, getattr(module, "__file__", None) or name


def _from_entry_point(name: str) -> Any:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry_point.load()
    raise errors.Fail(f"no installed package has such an entry point in the group {ENTRY_POINT_GROUP}")


def _import(source: str | os.PathLike[str] | ModuleType, releases: ExitStack) -> ModuleType:
    """Imports a module by name, or from a file or a folder under a unique name."""
    if isinstance(source, ModuleType):
        return source
    is_dotted_name = isinstance(source, str) and all(map(str.isidentifier, source.split(".")))
    if is_dotted_name and not os.fspath(source).endswith(".py"):
        return importlib.import_module(os.fspath(source))
    path = Path(source).resolve()
    # A name of its own, so that the file cannot stand in for a module that happens to share its name.
    name = f"gpurt_plugin_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, path / "__init__.py" if path.is_dir() else path)
    if spec is None or spec.loader is None or path.suffix not in (".py", ""):
        raise errors.Fail(f"{path} is not a Python file; gpurt's plugins are Python, and not C libraries")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    releases.callback(sys.modules.pop, name, None)
    spec.loader.exec_module(module)
    return module
