"""A test kit for the authors of plugin providers. It needs pytest.

from gpurt.testing import ProviderTests

class TestMyProvider(ProviderTests):
    library = "my_package.provider"
"""

import contextlib
import gc
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import onnx

import gpurt
from gpurt.dtypes import NDArray
from gpurt.extras import needing

with needing("test", "the plugin test kit"):
    import pytest

_CPU = "CPUExecutionProvider"
_BODIES = {
    "float": [
        "z = Add(x, y)", "z = Sub(x, y)", "z = Mul(x, y)", "z = Relu(x)", "z = Neg(x)", "z = Softmax(x)",
        "z = Add(x, row)", "t = Mul(x, y)  u = Add(t, x)  z = Relu(u)",
        "t = Add(x, y)  u = Erf(t)  z = Mul(t, u)", "t = Transpose(y)  u = MatMul(x, t)  z = MatMul(u, x)",
    ],
    "int32": ["z = Add(x, y)", "z = Mul(x, y)"],
    "int64": ["z = Add(x, y)", "z = Mul(x, row)"],
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    """A model and the inputs to test a provider with."""

    name: str
    model: bytes
    feeds: Sequence[Mapping[str, NDArray]]  # for one session, in turn
    # What each feed should give. By default, what the CPU provider gives.
    expected: Sequence[Sequence[NDArray]] | None = None


def standard_cases() -> list[Case]:
    """Small graphs of common operators, each fed several sizes."""
    rng, cases = np.random.default_rng(0), []
    for kind, bodies in _BODIES.items():
        dtype = np.dtype("float32" if kind == "float" else kind)
        for body in bodies:
            tensor = f"{kind}[n, 4]"
            graph = (
                f"g ({tensor} x, {tensor} y) => ({tensor} z) <{kind}[4] row = {{1, -2, 3, 4}}> {{ {body} }}"
            )
            model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
            feeds = [
                {name: (rng.standard_normal((rows, 4)) * 3).astype(dtype) for name in "xy"}
                for rows in (3, 3, 7, 1, 0, 3)
            ]
            cases.append(Case(f"{kind}: {body}", model.SerializeToString(), feeds))
    return cases


def _cpu_results(case: Case) -> list[Sequence[NDArray]]:
    session = gpurt.InferenceSession(case.model, providers=[_CPU])
    return [session.run(None, feeds) for feeds in case.feeds]


class ProviderTests:
    """Conformance tests for a provider. Subclass it under a name that pytest collects."""

    library: ClassVar[Any]  # as `register_execution_provider_library` takes it
    options: ClassVar[Mapping[str, str]] = {}
    tolerance: ClassVar[float] = 1e-4

    def cases(self) -> list[Case]:
        """Returns the test cases. Override it to add your own; those that are declined are skipped."""
        return standard_cases()

    @pytest.fixture
    def devices(self) -> Iterator[list[gpurt.OrtEpDevice]]:
        """Registers the library. A warning fails the test, and so does anything that blocks unregistering."""
        known = gpurt.get_ep_devices()
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            gpurt.register_execution_provider_library("under test", type(self).library)
            yield [device for device in gpurt.get_ep_devices() if device not in known]
            error = getattr(sys, "last_value", None)  # pytest keeps a failure, whose frames hold sessions
            while error is not None:
                traceback.clear_frames(error.__traceback__)
                error = error.__cause__ or error.__context__
            gpurt.unregister_execution_provider_library("under test")

    def test_it_offers_a_device(self, devices: list[gpurt.OrtEpDevice]) -> None:
        assert devices, "the library offers no device on this machine"
        for device in devices:
            assert device.ep_name in gpurt.get_available_providers()
            entries = (device.ep_metadata | device.ep_options).items()
            assert all(isinstance(text, str) for pair in entries for text in pair)

    def test_results_are_right_and_inputs_untouched(self, devices: list[gpurt.OrtEpDevice]) -> None:
        for case, session, expected in self._claimed_cases(devices):
            feeds = [{name: array.copy() for name, array in each.items()} for each in case.feeds]
            results = [session.run(None, each) for each in feeds]  # no run may change an earlier result
            for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
                self._compare(case, actual, wanted)
                self._compare(case, list(feeds[index].values()), list(case.feeds[index].values()))

    def test_threads_share_a_session(self, devices: list[gpurt.OrtEpDevice]) -> None:
        for case, session, expected in self._claimed_cases(devices):
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(session.run, [None] * 4 * len(expected), list(case.feeds) * 4))
            for actual, wanted in zip(results, list(expected) * 4, strict=True):
                self._compare(case, actual, wanted)

    def test_64_bit_integers_are_exact_or_refused(self, devices: list[gpurt.OrtEpDevice]) -> None:
        """Both with inputs past 32 bits and with results past them. A refusal must not spoil the next run."""
        for case, session, expected in self._claimed_cases(devices):
            if case.expected is None and case.name.startswith("int64"):
                reference = gpurt.InferenceSession(case.model, providers=[_CPU])
                for value in (2**30 + 1, 2**32 + 1):
                    feeds = {name: np.full_like(array, value) for name, array in case.feeds[0].items()}
                    with contextlib.suppress(gpurt.InvalidArgument, gpurt.Fail):
                        self._compare(case, session.run(None, feeds), reference.run(None, feeds))
            self._compare(case, session.run(None, case.feeds[0]), expected[0])

    def test_outputs_outlive_their_session(self, devices: list[gpurt.OrtEpDevice]) -> None:
        kept = []
        for case, session, expected in self._claimed_cases(devices):
            binding = session.io_binding()
            for name, array in case.feeds[0].items():
                binding.bind_cpu_input(name, array)
            memory = devices[0].memory_info()
            for output in session.get_outputs():
                binding.bind_output(output.name, *((memory.name, memory.device_id) if memory else ()))
            session.run_with_iobinding(binding)
            kept.append((case, binding.get_outputs(), expected[0]))
            del binding, session
        gc.collect()
        for case, values, wanted in kept:
            self._compare(case, [value.numpy() for value in values], wanted)

    def test_it_registers_again(self, devices: list[gpurt.OrtEpDevice]) -> None:
        names = {device.ep_name for device in devices}
        gpurt.unregister_execution_provider_library("under test")
        gpurt.register_execution_provider_library("under test", type(self).library)
        self.test_results_are_right_and_inputs_untouched(
            [d for d in gpurt.get_ep_devices() if d.ep_name in names]
        )

    def _claimed_cases(
        self, devices: list[gpurt.OrtEpDevice]
    ) -> Iterator[tuple[Case, gpurt.InferenceSession, Sequence[Sequence[NDArray]]]]:
        """Yields each case that the provider takes a node of, with its session and expected outputs."""
        options, count = gpurt.SessionOptions(), 0
        options.add_provider_for_devices(devices[:1], self.options)
        for case in self.cases():
            session = gpurt.InferenceSession(case.model, options)
            if any(each.provider == devices[0].ep_name for each in session.explain().placements):
                count += 1
                yield case, session, case.expected or _cpu_results(case)
        assert count, "the provider claims no node of any case; override `cases` with models that it takes"

    def _compare(self, case: Case, actual: Sequence[NDArray], expected: Sequence[NDArray]) -> None:
        for got, wanted in zip(actual, expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
            if "float" in wanted.dtype.name:
                got, wanted = got.astype(float), wanted.astype(float)
                np.testing.assert_allclose(got, wanted, self.tolerance, self.tolerance, err_msg=case.name)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=case.name)
