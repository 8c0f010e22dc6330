"""Runs compiled groups one after another, with the home of each value between them planned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from gpurt import errors
from gpurt.dtypes import DType, type_name
from gpurt.ep.arrays import HOST, Array, Memory, Target, deliver, span_of
from gpurt.ep.group import Compute, Group, PlanReport
from gpurt.prims.containers import SEQUENCE, unbox


@dataclass(frozen=True)
class Link:
    group: Group
    compute: Compute
    memory: Memory


class Chain:
    def __init__(self, whole: Group, links: Sequence[Link]) -> None:
        self._whole = whole
        self._links = links
        last_reader = {value: index for index, link in enumerate(links) for value in link.group.inputs}
        self._dead: list[list[ir.Value]] = [[] for _ in links]  # what nothing reads after each link
        for value, index in last_reader.items():
            self._dead[index].append(value)
        self._read = last_reader.keys()
        # A value stays on its device if anything else there reads it. Otherwise it goes straight to the host.
        readers = {(value, link.memory) for link in links for value in link.group.inputs}
        self._homes: dict[ir.Value, Memory] = {}
        for link in links:
            inputs = set(link.group.inputs)
            for value in link.group.outputs:
                if value in last_reader and value not in inputs:
                    self._homes[value] = link.memory if (value, link.memory) in readers else HOST

    def __call__(self, inputs: Sequence[Array], targets: Sequence[Target]) -> list[Array | None]:
        given = zip(self._whole.inputs, inputs, strict=True)
        arrays = {value: array for value, array in given if value in self._read}
        wanted = dict(zip(self._whole.outputs, targets, strict=True))
        results: dict[ir.Value, Array] = {}
        postponed: dict[ir.Value, Array] = {}
        for link, dead in zip(self._links, self._dead, strict=True):
            operands = [arrays[value] for value in link.group.inputs]
            for value in dead:
                del arrays[value]
            link_targets: list[Target] = []
            for value in link.group.outputs:
                target = wanted.get(value)
                if (
                    target is not None
                    and not isinstance(target, Memory)
                    and overlaps(target, arrays.values())
                ):
                    postponed[value], target = target, link.memory  # a later group still reads that buffer
                link_targets.append(self._homes.get(value) if target is None else target)
            for value, array in zip(link.group.outputs, link.compute(operands, link_targets), strict=True):
                if array is not None:
                    if value in self._homes:
                        arrays[value] = array
                    if wanted.get(value) is not None:
                        results[value] = array
        for value, target in postponed.items():
            check_bound_output(value, target, results[value].shape, results[value].dtype)
            results[value] = deliver(results[value], target)
        return [results.get(value) for value in self._whole.outputs]

    def reports(self) -> list[PlanReport]:
        return [report for link in self._links for report in link.compute.reports()]


def check_bound_output(output: ir.Value, target: Array, shape: tuple[int, ...], dtype: DType) -> None:
    buffer = f"the buffer bound to output {output.name!r}"
    if target.shape != shape:
        raise errors.InvalidArgument(f"{buffer} has shape {list(target.shape)}, not {list(shape)}")
    if target.dtype != dtype:
        raise errors.InvalidArgument(f"{buffer} is {type_name(target.dtype)}, not {type_name(dtype)}")


def overlaps(target: Array, arrays: Iterable[Array]) -> bool:
    span = span_of(target)
    return any(
        overlaps(target, unbox(array)) if array.dtype == SEQUENCE else span.overlaps(span_of(array))
        for array in arrays
    )
