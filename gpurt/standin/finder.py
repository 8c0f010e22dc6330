"""The import hook that answers for `onnxruntime`.

`startup/sitecustomize.py` runs this file on its own, so it must not import gpurt until a program asks for
onnxruntime: a program may first set variables that numpy or CUDA read when they are loaded.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "onnxruntime"
VERSION = "1.32.0"  # the release whose API gpurt has; clients compare it with the oldest that they take
PLUGINS_VARIABLE = "_GPURT_EXEC_PLUGINS"  # how `gpurt exec --plugin` reaches the program and its children

# Each module's sources. The runtime itself is never taken from the real package.
_EVERYTHING = ["gpurt.capi._pybind_state", "gpurt.errors", "gpurt"]
_CAPI = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
_RUNTIME = {
    NAME: ["gpurt"],
    f"{NAME}.backend": ["gpurt.backend"],
    f"{NAME}.backend.backend": ["gpurt.backend"],
    f"{NAME}.capi": [],
    **{f"{NAME}.capi.{name}": _EVERYTHING for name in _CAPI},
}
# The real package's tools are plain Python, and work on gpurt. Without it, inference still needs these.
_TOOLS = {
    f"{NAME}.transformers": [],
    f"{NAME}.transformers.io_binding_helper": ["gpurt.standin.type_helper"],
}


def install_as_onnxruntime() -> None:
    """Makes `import onnxruntime` give gpurt from now on, in this process and in those that it forks."""
    # By attribute, since under `gpurt exec` the installed finder comes from another copy of this module.
    if any(hasattr(finder, "stands_in_for") for finder in sys.meta_path):
        return
    if sys.modules.get(NAME) is not None:
        raise RuntimeError(
            "onnxruntime is imported already, so its importers would keep the real one. Call "
            "gpurt.install_as_onnxruntime() before importing them, or start the program with `gpurt exec`"
        )
    sys.meta_path.insert(0, _OnnxruntimeFinder())


class _OnnxruntimeFinder:
    """The import finder and loader that builds the `onnxruntime` modules from gpurt's."""

    stands_in_for = NAME

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name in _RUNTIME or (name in _TOOLS and not _real_folders()):
            spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
            if name == NAME:
                spec.submodule_search_locations = _real_folders()
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Copies gpurt's names into a separate module, so that clients' patches never reach gpurt."""
        names = vars(module)
        for source in map(importlib.import_module, (_RUNTIME | _TOOLS)[module.__name__]):
            for name, value in vars(source).items():
                if name == "__file__" or not (name.startswith("_") or isinstance(value, ModuleType)):
                    names[name] = value
        if module.__name__ == NAME:
            names.update(__version__=VERSION, get_version_string=lambda: VERSION)
            for name in _CAPI:  # callers reach these as attributes, without importing them
                importlib.import_module(f"{NAME}.capi.{name}")
            for plugin in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)):
                names["load_plugin"](plugin)

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Yields package metadata, for the clients that take onnxruntime to be missing without it."""
        from importlib import metadata

        class StandIn(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                fields = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\nSummary: gpurt\n"
                return {"METADATA": fields, "top_level.txt": NAME}.get(filename)

            def locate_file(self, path: Any) -> Any:
                raise NotImplementedError(f"gpurt stands in for {NAME}, and has none of its files")

        # An installer names the folders that it asks about, and must hear the truth.
        if context.name in (None, NAME) and context.path is sys.path:
            real = PathFinder.find_distributions(metadata.DistributionFinder.Context(name=NAME))
            if not any(real):
                yield StandIn()


def _real_folders() -> list[str]:
    """Returns the folders of the real onnxruntime package, if it is installed."""
    spec = PathFinder.find_spec(NAME)
    # With no origin it is only a folder of that name, as an uninstalled package may leave.
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []
