"""Records a function's numpy calls once, and replays them on fixed buffers.

For small arrays that is several times as fast: no Python between the calls, no slicing and no allocation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt.dtypes import NDArray

ArrayFunction: TypeAlias = Callable[..., Sequence[Any]]
_Calls: TypeAlias = list[Callable[[], object]]


def recorded(function: ArrayFunction, *examples: NDArray) -> ArrayFunction:
    """Returns `function` for arrays like `examples`. Each call overwrites the results of the one before.

    The function may use ufuncs, `np.where` and views, and must not look at its arguments' values.
    """
    calls: _Calls = []
    buffers = [np.array(each, order="C") for each in examples]
    results = [each.array for each in function(*(_RecordedArray(each, calls) for each in buffers))]

    def replay(*arguments: NDArray) -> Sequence[NDArray]:
        for buffer, argument in zip(buffers, arguments, strict=False):
            buffer[...] = argument
        for call in calls:
            call()
        return results

    return replay


class _RecordedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that appends each operation on it to a list, as a call that writes the same result again."""

    def __init__(self, array: NDArray, calls: _Calls) -> None:
        self.array, self.shape, self._calls = array, array.shape, calls

    def __getitem__(self, index: Any) -> "_RecordedArray":
        return _RecordedArray(self.array[index], self._calls)

    def transpose(self, *axes: int) -> "_RecordedArray":
        return _RecordedArray(self.array.transpose(axes), self._calls)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "_RecordedArray":
        # numpy would convert a Python number on every call.
        arrays = [np.array(x, self.array.dtype) if np.isscalar(x) else _unwrapped(x) for x in operands]
        result = ufunc(*arrays, order="C")
        self._calls.append(functools.partial(ufunc, *arrays, out=result))
        return _RecordedArray(result, self._calls)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> "_RecordedArray":
        arrays = list(map(_unwrapped, operands))
        result = function(*arrays, **keywords)
        self._calls.append(lambda: np.copyto(result, function(*arrays, **keywords)))
        return _RecordedArray(result, self._calls)


def _unwrapped(x: Any) -> Any:
    return x.array if isinstance(x, _RecordedArray) else x
