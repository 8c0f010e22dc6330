"""Builds a CUDA kernel's source from a file in `kernels/` and the types and constants that specialise it."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpurt import dtypes, errors
from gpurt.dtypes import DType

WARP = 32

_INCLUDE = re.compile(r'^#include "(.+)".*', re.MULTILINE)
_C_TYPES = {
    dtypes.BOOL: "bool",
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
    **{dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.INTEGERS},
    **{dtype: dtype.name for dtype in dtypes.NARROW_FLOATS},
    **{dtype: f"{dtype.name}_t" for dtype in dtypes.NARROW_INTEGERS},
}


def c_type(dtype: DType) -> str:
    if dtype not in _C_TYPES:
        raise errors.NotImplemented(f"the CUDA provider has no kernels for {dtypes.type_name(dtype)}")
    return _C_TYPES[dtype]


@functools.cache
def kernels_folder() -> Path:
    """Returns the folder of CUDA sources: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "_kernels" if (package / "_kernels").is_dir() else package.parent / "kernels"


def include_lines(headers: Iterable[str]) -> str:
    return "\n".join(f'#include "{header}"' for header in dict.fromkeys(headers))


def included_texts(source: str) -> dict[str, str]:
    """Returns the source, under the key "", and each gpurt file that it includes transitively."""
    texts, pending = {"": source}, [source]
    while pending:
        for name in _INCLUDE.findall(pending.pop()):
            if name not in texts:
                texts[name] = _read_kernel_file(name)
                pending.append(texts[name])
    return texts


@functools.cache
def _read_kernel_file(name: str) -> str:
    return (kernels_folder() / name).read_text("utf-8")


@dataclass(frozen=True)
class CudaKernel:
    """A `__global__` function's name, and the source that NVRTC compiles for it."""

    name: str
    source: str

    @functools.cached_property
    def whole_source(self) -> str:
        """The source with gpurt's includes expanded inline, for showing to a user."""
        texts = included_texts(self.source)

        def expand(line: re.Match[str]) -> str:
            text = texts.pop(line[1], "").replace("#pragma once\n", "")
            return text and f"// ---- {line[1]}\n{_INCLUDE.sub(expand, text)}"

        return _INCLUDE.sub(expand, self.source)

    @classmethod
    def of(
        cls, file: str, name: str, generated: str = "", /, **constants: DType | bool | int
    ) -> "CudaKernel":
        """Specialises a kernel file with type aliases, `constexpr` constants and generated code.

        Constants describe the model. A batch size or a sequence length is never one of them.
        """
        lines = ['#include "common.cuh"']
        for key, value in constants.items():
            if isinstance(value, np.dtype):
                lines.append(f"using {key} = {c_type(value)};")
            elif isinstance(value, bool):
                lines.append(f"constexpr bool {key} = {str(value).lower()};")
            else:
                lines.append(f"constexpr int {key} = {value:d};")
        return cls(name, "\n".join([*lines, generated, f'#include "{file}"', ""]))
