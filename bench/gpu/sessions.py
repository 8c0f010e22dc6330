"""Runs a workload through onnxruntime's API, which serves gpurt and onnxruntime-gpu alike."""

import itertools
from typing import Any

import numpy as np

import gpurt
from bench.decoding import open_session, to_layout
from bench.gpu.harness import Figures
from bench.gpu.workloads import Workload
from gpurt.llm.writer.precision import Array
from tests.support import import_onnxruntime

_latest_session: dict[object, Any] = {}


class SessionRunner:
    """Runs on gpurt with IOBinding and in-place KV caches. A step rebinds only its host inputs."""

    follows_default_stream = True

    def __init__(self, workload: Workload, layout: str = "BNSH", device: str = "cuda") -> None:
        self.dtype = workload.dtype
        self.notes: Figures = {}
        self._workload = workload
        self._runtime, self._session = self._open(layout, device)
        self._binding = self._session.io_binding()
        self._steps = itertools.cycle(workload.steps)
        upload = self._runtime.OrtValue.ortvalue_from_numpy

        self._inputs = {}
        arranged: dict[int, Array] = {}  # many inputs have one host array, which is slow to transpose
        for name, array in workload.device_inputs.items():
            if id(array) not in arranged:
                arranged[id(array)] = to_layout(name, array, layout)
            self._inputs[name] = upload(arranged[id(array)].copy(), device, 0)
            self._binding.bind_ortvalue_input(name, self._inputs[name])
        for past, present in workload.caches.items():
            self._binding.bind_ortvalue_output(present, self._inputs[past])

        self._poison = np.full(workload.output_shape, np.nan, self.dtype)
        home = "cpu" if workload.returns_to_host else device
        self._outputs = {name: upload(self._poison.copy(), home, 0) for name in workload.outputs}
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def step(self) -> None:
        for name, array in next(self._steps).items():
            self._binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(self._binding)

    def first_step_results(self) -> list[Array]:
        checked = [self._outputs[name] for name in self._workload.checked_outputs]
        for value in checked:
            value.update_inplace(self._poison)
        self._steps = itertools.cycle(self._workload.steps)
        self.step()
        return [value.numpy() for value in checked]

    def _open(self, layout: str, device: str) -> tuple[Any, Any]:
        """Returns the runtime's module and a session.

        Loading 16 GB is slow, so a model's prompts and steps share a session, as they do in use.
        """
        workload = self._workload
        key = (workload.path, workload.tf32, layout, device)
        if key not in _latest_session:
            _latest_session.clear()
            _latest_session[key] = open_session(gpurt, workload.path, device, layout, **self._options(device))
        return gpurt, _latest_session[key]

    def _options(self, device: str) -> dict[str, str]:
        """The provider options. TF32 is always stated, since onnxruntime uses it by default."""
        return {"use_tf32": str(int(self._workload.tf32))} if device == "cuda" else {}


class NumpyRunner(SessionRunner):
    """Runs on gpurt with plain `run()`, so inputs and outputs cross PCIe."""

    follows_default_stream = False

    def step(self) -> None:
        self.first_step_results()

    def first_step_results(self) -> list[Array]:
        workload = self._workload
        return list(self._session.run(workload.checked_outputs, workload.device_inputs | workload.steps[0]))


class OnnxruntimeRunner(SessionRunner):
    follows_default_stream = False

    def _open(self, layout: str, device: str, **provider_options: str) -> tuple[Any, Any]:
        runtime = import_onnxruntime()
        options = self._options(device) | provider_options
        return runtime, open_session(runtime, self._workload.path, device, layout, **options)


class OnnxruntimeGraphRunner(OnnxruntimeRunner):
    """Runs on onnxruntime-gpu with `enable_cuda_graph`.

    Its CUDA graphs need every tensor on the device and of one shape, so this repeats the first step.
    """

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        super().__init__(workload, device=device)
        upload = self._runtime.OrtValue.ortvalue_from_numpy
        for name, array in workload.steps[0].items():
            self._inputs[name] = upload(array, device, 0)
            self._binding.bind_ortvalue_input(name, self._inputs[name])
        for name in workload.outputs:
            self._outputs[name] = upload(self._poison.copy(), device, 0)
            self._binding.bind_ortvalue_output(name, self._outputs[name])

    def step(self) -> None:
        self._session.run_with_iobinding(self._binding)
        if self._workload.returns_to_host:
            for value in self._outputs.values():
                value.numpy()

    def _open(self, layout: str, device: str, **provider_options: str) -> tuple[Any, Any]:
        return super()._open(layout, device, enable_cuda_graph="1", **provider_options)
