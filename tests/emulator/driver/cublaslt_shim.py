"""Makes `cuda.pathfinder` load the emulated cuBLASLt."""

from types import ModuleType, SimpleNamespace


def redirect_library(pathfinder: ModuleType) -> None:
    load_real = pathfinder.load_nvidia_dynamic_lib

    def load(name: str):
        if name != "cublasLt":
            return load_real(name)
        from .cublaslt import connect

        return SimpleNamespace(abs_path=connect())

    load.__wrapped__ = load_real
    pathfinder.load_nvidia_dynamic_lib = load
