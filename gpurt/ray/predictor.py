"""One session, as a callable for `map_batches`."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import gpurt
from gpurt import dtypes
from gpurt.dtypes import NDArray
from gpurt.ray.errors import BadRow, BatchError


class Predictor:
    """Adds a model's outputs to a batch of columns. The first axis of each input and output is the row."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        sess_options: gpurt.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        *,
        plugins: Sequence[str | os.PathLike[str]] = (),
        columns: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """`plugins` go to `load_plugin`. `columns` names the column of each input with none of its name."""
        for plugin in plugins:
            gpurt.load_plugin(plugin)
        if not (providers or (sess_options and sess_options.has_providers())) and _is_worker_without_gpu():
            providers = ["CPUExecutionProvider"]
        self.session = gpurt.InferenceSession(model, sess_options, providers)
        self._inputs = self.session.get_inputs()
        declared = {each.name: each for each in self.session.get_outputs()}
        self.columns = {each.name: each.name for each in self._inputs}
        for kind, given, known in (("input", columns, self.columns), ("output", outputs, declared)):
            if unknown := [name for name in given or () if name not in known]:
                raise BatchError(f"the model has no {kind} {unknown[0]!r}; it has {list(known)}")
        self.columns.update(columns or {})
        self.outputs = [declared[name] for name in dict.fromkeys(outputs or declared)]
        if not self._inputs:
            raise BatchError("the model has no inputs")
        for each in (*self._inputs, *self.outputs):
            if not each.type.startswith("tensor"):
                raise BatchError(f"{each.name!r} is a {each.type}, and a column holds only tensors")
        self._takes_one_row = any(each.shape[:1] == [1] for each in self._inputs)

    def __call__(self, batch: Mapping[str, NDArray]) -> dict[str, NDArray]:
        self.check_columns(list(batch), kept=list(batch))
        return {**batch, **self.predict(batch)}

    def check_columns(self, present: Sequence[str], kept: Sequence[str]) -> None:
        """Raises if an input has no column, or an output would replace a kept one."""
        for name, column in self.columns.items():
            if column not in present:
                raise BatchError(f"no column {column!r} for the input {name!r}; the columns are {present}")
        for each in self.outputs:
            if each.name in kept:
                raise BatchError(f"the output {each.name!r} would replace the column of that name")

    def predict(self, batch: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """Returns the model's outputs for a batch. Ragged columns are object arrays, in and out."""
        columns = [batch[self.columns[each.name]] for each in self._inputs]
        count = len(columns[0])
        groups = [[row] for row in range(count)] if self._takes_one_row else _group_rows_by_shape(columns)
        if len(groups) == 1:
            results = self._run(columns, range(count))
        else:
            results = [np.empty(count, object) for _ in self.outputs]
            for rows in groups:
                for result, part in zip(
                    results, self._run([each[rows] for each in columns], rows), strict=True
                ):
                    for row, value in zip(rows, part, strict=True):
                        result[row] = value
            results = [
                _stack_nested(each) if len(_group_rows_by_shape([each])) == 1 else each for each in results
            ]
        return {each.name: result for each, result in zip(self.outputs, results, strict=True)}

    def _run(self, columns: Sequence[NDArray], rows: Sequence[int]) -> list[NDArray]:
        """Runs the model on rows of one shape. On failure it bisects to find the first bad row."""
        try:
            feeds = {
                each.name: _column_to_input(each, column)
                for each, column in zip(self._inputs, columns, strict=True)
            }
            results = self.session.run([each.name for each in self.outputs], feeds)
        except (gpurt.InvalidArgument, ValueError, TypeError, OverflowError) as error:
            if len(rows) == 1:
                raise BadRow(rows[0], str(error)) from None
            for half in (np.s_[: len(rows) // 2], np.s_[len(rows) // 2 :]):
                self._run([column[half] for column in columns], rows[half])
            raise BatchError(f"the model takes fewer rows at a time: {error}") from None
        for each, result in zip(self.outputs, results, strict=True):
            if result.shape[:1] != (len(rows),):
                raise BatchError(
                    f"the output {each.name!r} has shape {list(result.shape)} for {len(rows)} rows"
                )
        return results


def _group_rows_by_shape(columns: Sequence[NDArray]) -> list[list[int]]:
    """Groups the row indices by their shapes, since padding could change the results."""
    ragged = [column for column in columns if column.dtype == object and column.ndim == 1]
    if not ragged:
        return [list(range(len(columns[0])))] if len(columns[0]) else []
    groups = defaultdict(list)
    for row, values in enumerate(zip(*ragged, strict=True)):
        groups[tuple(len(each) if isinstance(each, list) else np.shape(each) for each in values)].append(row)
    return list(groups.values())


def _stack_nested(column: NDArray) -> NDArray:
    """Converts an object array of equally shaped rows, at any depth, to a dense array."""
    is_nested = column.dtype == object and column.size and not isinstance(column.flat[0], str | bytes | None)
    return _stack_one_level(column) if is_nested else column


def _stack_one_level(column: NDArray) -> NDArray:
    stacked = np.array(column.tolist())
    has_more_levels = stacked.dtype == object and stacked.ndim > column.ndim
    return _stack_nested(stacked) if has_more_levels else stacked


def _is_worker_without_gpu() -> bool:
    """Returns whether this is a Ray worker with no GPU assigned. All such would crowd onto GPU 0."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    context = ray.get_runtime_context()
    return context.worker.mode == ray.WORKER_MODE and not context.get_accelerator_ids().get("GPU")


def _column_to_input(declared: gpurt.NodeArg, column: NDArray) -> NDArray:
    """Casts and reshapes a column for an input. It raises if more than a float's last digits are lost."""
    array, dtype = _stack_nested(column), dtypes.from_type_name(declared.type)
    if array.dtype == object and any(each is None for each in array.flat):
        raise ValueError(f"the input {declared.name!r} holds a null")
    if dtype != array.dtype and dtype != dtypes.STRING:
        if array.dtype.kind in "OUSMmc":
            raise TypeError(
                f"the input {declared.name!r} is a {declared.type}, and the column holds no numbers"
            )
        if (fitted := dtypes.try_cast(array, dtype)) is None:
            raise ValueError(f"a value does not fit the input {declared.name!r}, which is a {declared.type}")
        array = fitted
    sizes = [size for size in declared.shape[1:] if isinstance(size, int)]
    is_flat = array.ndim <= 2 and len(sizes) == len(declared.shape) - 1
    fits = is_flat and array.size == len(array) * math.prod(sizes)
    return array.reshape(len(array), *sizes) if fits else array
