"""Finds the code of a plugin: a module, a file, or a package's entry point."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import shlex
import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from gpurt import errors

ENTRY_POINT_GROUP = "gpurt.providers"

Source: TypeAlias = str | os.PathLike[str] | ModuleType | None


def load(name: str, source: Source, releases: ExitStack) -> tuple[Callable[[], Any], str]:
    """Imports a plugin library, and returns its `create_ep_factories` and its path."""
    found = import_plugin(name, source, releases)
    create = getattr(found, "create_ep_factories", found)
    if not callable(create):
        raise errors.Fail(f"the plugin library {name!r} has no function create_ep_factories")
    module = found if isinstance(found, ModuleType) else sys.modules.get(found.__module__)
    return create, getattr(module, "__file__", None) or name


def import_plugin(name: str, source: Source, releases: ExitStack) -> Any:
    """Returns the module that `source` names, or with no source, what the entry point `name` does."""
    if isinstance(source, ModuleType):
        return source
    run = _entry_point_loader(name) if source is None else _module_loader(source, releases)
    try:
        return run()
    except (Exception, SystemExit) as error:  # a script may parse its arguments when it is imported
        raise errors.Fail(f"the plugin {name!r} cannot be imported: {_describe(error)}") from error


def has_entry_point(name: str) -> bool:
    return bool(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name))


def is_module_name(source: str | os.PathLike[str]) -> bool:
    is_dotted = isinstance(source, str) and all(map(str.isidentifier, source.split(".")))
    return is_dotted and Path(source).suffix.lower() not in (".py", ".so", ".dll")


def _entry_point_loader(name: str) -> Callable[[], Any]:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry_point.load
    raise errors.Fail(f"no installed package has the entry point {name!r} in the group {ENTRY_POINT_GROUP}")


def _module_loader(source: str | os.PathLike[str], releases: ExitStack) -> Callable[[], ModuleType]:
    """Finds a module by name, or in a file or a folder, and returns the function that runs it."""
    text = os.fspath(source)
    if is_module_name(source):
        top = text.partition(".")[0]
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            nearby = next(filter(os.path.exists, (f"{text}.py", text)), "FILE.py")
            raise errors.Fail(f"no module named {text!r} is installed; name a file by its path: ./{nearby}")
        return lambda: importlib.import_module(text)
    path = Path(source).resolve()
    file = path / "__init__.py" if path.is_dir() else path
    if file.suffix.lower() != ".py":
        raise errors.Fail(
            f"{text} is not a Python file; gpurt's plugins are Python, and not C libraries "
            "(see docs/guides/write-an-operator.md)"
        )
    if not file.is_file():
        raise errors.Fail(f"the plugin {file} does not exist")
    # A name of its own, so that the file cannot stand in for a module that happens to share its name.
    name = f"gpurt_plugin_{uuid.uuid4().hex}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)

    def run() -> ModuleType:
        sys.modules[name] = module
        releases.callback(sys.modules.pop, name, None)
        loader.exec_module(module)
        return module

    return run


def _describe(error: BaseException) -> str:
    """Returns an import's exception as text, with the plugin's line that led to it."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    if not frames:
        return f"{type(error).__name__}: {error}"
    file = Path(frames[0].filename)
    text = f"{file.name}, line {frames[0].lineno}: {type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        return f'{text}. Put its script under `if __name__ == "__main__":`'
    if isinstance(error, ModuleNotFoundError) and file.with_name(f"{error.name}.py").exists():
        return f"{text}. To import the files beside it, set PYTHONPATH={shlex.quote(str(file.parent))}"
    return text
