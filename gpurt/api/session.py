"""InferenceSession: loads a model and runs it."""

import contextlib
import functools
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpurt import errors, profiling
from gpurt.api import feed_advice
from gpurt.api.async_runner import AsyncRunner, RunCallback
from gpurt.api.binding import IOBinding
from gpurt.api.compiler import CONTEXT_ENABLE, compile_for_session
from gpurt.api.fingerprint import Fingerprint
from gpurt.api.loaded_model import LoadedModel
from gpurt.api.metadata import ModelMetadata, NodeArg
from gpurt.api.opened_model import OpenedModel, as_path_or_bytes, open_model
from gpurt.api.options import SessionOptions, as_strings, require_session_options
from gpurt.api.package_variant import PackagedModel, select_only_component
from gpurt.api.provider_choice import ProviderList, ProviderOptions, choose_providers
from gpurt.api.session_arguments import SessionArguments
from gpurt.api.value import OrtValue
from gpurt.api.warm_up import warm_up
from gpurt.ep import HOST, OutputTarget
from gpurt.ep.devices import OrtEpDevice, OrtMemoryInfo
from gpurt.finalizers import ReleaseStage, when_dropped
from gpurt.graph import ModelSource
from gpurt.options import COMPILE_ONLY, DRY_RUN, RunOptions
from gpurt.providers.selection import ProviderChoice
from gpurt.runtime.warm_up import DimName, WarmUpIncomplete
from gpurt.session import Explanation, OrtEpAssignedSubgraph
from gpurt.session.restoring import check_compatibility
from gpurt.wording import did_you_mean

_RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"


class InferenceSession:
    """A model, or the best variant of a package. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: ProviderList | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        disabled_optimizers: Sequence[str] | None = None,  # gpurt has none of onnxruntime's optimizers
        enable_fallback: bool = True,  # a failing provider is an error here, never a silent move to the CPU
        read_config_from_model: bool = False,  # what a model can set there changes no result
        **unknown: Any,  # onnxruntime ignores these, and some clients pass their own through
    ) -> None:
        of_subclass = set(vars(self))
        given = sess_options or SessionOptions()
        require_session_options(given, "providers go in providers=[...]")
        source, options = as_path_or_bytes(path_or_bytes), given.snapshot()
        self._packaged = path_or_bytes if isinstance(path_or_bytes, PackagedModel) else None
        arguments = SessionArguments.of(self._packaged or source, options)
        self._arguments = arguments.with_providers(providers, provider_options)
        # Private in onnxruntime too, but its clients read them.
        self._model_bytes = source if isinstance(source, bytes) else None
        self._model_path = None if isinstance(source, bytes) else os.fspath(path_or_bytes)
        self._background = AsyncRunner()
        if unknown:
            hint = did_you_mean(next(iter(unknown)), ("sess_options", "providers", "provider_options"))
            options.warn(f"InferenceSession ignores the arguments {', '.join(unknown)}{hint}")
        _stop_if_cancelled(given)
        folder = source if path_or_bytes and isinstance(source, Path) and os.path.isdir(source) else None
        if folder:
            self._packaged = select_only_component(folder, options, providers, provider_options)
        if self._packaged:
            source, options = self._packaged.path, self._packaged.options
            providers = provider_options = None
        self._options = options
        self._profile = profiling.Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._is_profiling = options.enable_profiling
        if self._profile:
            self._write_profile = when_dropped(self, ReleaseStage.USERS, self._profile.write)
        chosen = None
        if options.config.get(CONTEXT_ENABLE) == "1":
            chosen = compile_for_session(source, options, providers, provider_options)
        phase = "model_loading_array" if isinstance(source, bytes) else "model_loading_uri"
        with self._profiled_phase(phase):
            opened, choices = open_model(source, options, providers, provider_options, chosen)
        if self._packaged:  # again, since an asset may have changed before it was read
            self._packaged.variant.verify_assets()
        self._fingerprint = Fingerprint(opened, self._packaged, folder)
        _stop_if_cancelled(given)
        self._model = self._load_on_providers(opened, choices)
        _stop_if_cancelled(given)
        self._own_attributes = {*vars(self), "_own_attributes"} - of_subclass

    def __getstate__(self) -> dict[str, Any]:
        added = {name: value for name, value in vars(self).items() if name not in self._own_attributes}
        try:
            return added | {"_arguments": self._arguments, "_digests": self.fingerprint()}
        except errors.Fail as error:
            raise pickle.PicklingError(f"{error}; make it from bytes to pickle it without them") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = state["_arguments"]
        InferenceSession.__init__(self, arguments.source, arguments.options, arguments.providers)
        expected = state.pop("_digests", {})
        if any(expected.get(part, found) != found for part, found in self.fingerprint().items()):
            raise errors.Fail(f"the files of {self._model.opened.label} are not those of the pickled session")
        vars(self).update(state)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model, and returns the named outputs or all. The arrays belong to the caller."""
        model = self._model
        feeds = {}
        try:
            for name, feed in input_feed.items():
                declaration = model.all_inputs.get(name)
                if declaration is None:
                    model.require_inputs(input_feed)  # a misspelt name is a ValueError in onnxruntime
                    raise errors.InvalidArgument(model.unknown_input_message(name))
                feeds[name] = array = declaration.convert(feed._array if isinstance(feed, OrtValue) else feed)
                declaration.check(array)
            try:
                indices = [model.output_index[name] for name in output_names or model.output_names]
            except KeyError as error:
                raise errors.InvalidArgument(model.unknown_output_message(error.args[0])) from None
            targets: list[OutputTarget] = [None] * len(model.outputs)
            for index in indices:
                targets[index] = HOST
            results: list[Any] = model.execute(*model.executor_and_inputs(feeds), targets, run_options)
        except (AttributeError, TypeError, errors.InvalidArgument) as error:
            feed_advice.check_run_arguments(output_names, input_feed, run_options)
            if advice := feed_advice.for_failed_node(str(error), model.model, feeds):
                raise type(error)(f"{error}. {advice}") from error.__cause__
            raise
        for index, declaration in model.containers.items():
            if results[index] is not None:
                results[index] = declaration.export(results[index])
        return [results[index] for index in indices]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Runs on OrtValues from any device. The outputs are on the host; a binding can avoid that."""
        results = self.run(output_names, input_dict_ort_values, run_options)
        for name, result in zip(output_names or self._model.output_names, results, strict=True):
            if not isinstance(result, np.ndarray):
                raise errors.NotImplemented(f"the output {name!r} is no tensor, so only `run` can return it")
        return list(map(OrtValue, results))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: RunCallback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Queues a run and returns. Leave the inputs unchanged until `callback` has been called."""
        feed_advice.check_run_arguments(output_names, input_feed, run_options)
        self._model.require_inputs(input_feed)
        run = functools.partial(self.run, list(output_names or ()), dict(input_feed), run_options)
        self._background.submit(run, callback, user_data)

    def warm_up(
        self,
        sizes: Mapping[DimName, int | tuple[int, int] | range],
        output_names: Sequence[str] | None = None,
        *,
        threads: int = 1,
    ) -> None:
        """Plans, compiles and captures what `run` will need at these sizes, and runs nothing."""
        try:
            warm_up(self._model, sizes, output_names or self._model.output_names, threads)
        except WarmUpIncomplete as reason:
            self._options.warn(
                f"the model is not fully warmed up, because {reason}; run it on samples instead"
            )

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise TypeError(f"expected what `io_binding()` returns, not {type(iobinding).__name__}")
        if iobinding._model is not self._model:
            raise errors.InvalidArgument(
                "the binding belongs to another session, or to this one's former providers; make a new one"
            )
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_inputs(self) -> list[NodeArg]:
        return [each.node_arg() for each in self._model.inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        model = self._model
        return [model.outputs[model.output_index[name]].node_arg() for name in model.output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [each.node_arg() for each in self._model.overridable.values()]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [provider.resources.memory.info for provider in self._model.input_providers()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [provider.resources.memory.info for provider in self._model.output_providers()]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [provider.device for provider in self._model.input_providers()]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._model.model.onnx)

    def get_session_options(self) -> SessionOptions:
        return (self._packaged.shown_options if self._packaged else self._options).snapshot()

    def get_providers(self) -> list[str]:
        return [provider.name for provider in self._model.providers]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider.name: dict(provider.options) for provider in self._model.providers}

    def set_providers(
        self,
        providers: ProviderList | None = None,
        provider_options: ProviderOptions | None = None,
    ) -> None:
        if self._packaged:
            raise NotImplementedError("a package's variant is selected for its provider; make a new session")
        opened = self._model.opened
        choices = choose_providers(providers, provider_options, self._options, opened.model.onnx)
        check_compatibility(opened.model.onnx, opened.label, choices, self._options)
        self._model = self._load_on_providers(opened, choices)
        self._arguments = self._arguments.with_providers(providers, provider_options)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """The groups of nodes, in the order in which they run."""
        if self._options.config.get(_RECORD_ASSIGNMENT) != "1":
            raise errors.Fail(f"the config entry {_RECORD_ASSIGNMENT} must be '1'; explain() needs none")
        return [piece for piece in self._model.executor.assigned_subgraphs if piece.nodes]

    def set_ep_dynamic_options(self, options: Mapping[str, Any]) -> None:
        for provider in self._model.providers:
            provider.ep.call("set_dynamic_options", as_strings(options))

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, or "" if none is being recorded."""
        if not self._is_profiling:
            return ""
        self._is_profiling = False
        self._model.set_profile(None)
        return self._write_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_time_ns if self._profile else 0

    def enable_fallback(self) -> None:
        """Does nothing: a failing provider is an error here, never a silent move to the CPU."""

    def disable_fallback(self) -> None:
        """Does nothing; see `enable_fallback`."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Does nothing: a captured graph ties a run to no shape or address."""

    def get_tuning_results(self) -> list[Any]:
        """Returns []: these are for onnxruntime's tunable operators."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise errors.NotImplemented("onnxruntime's tuning results do not apply to gpurt's kernels")

    def explain(self) -> Explanation:
        """Returns where each node runs and why, and the plans that runs have made so far."""
        return self._model.executor.explain()

    def fingerprint(self) -> dict[str, list[str]]:
        """Returns hashes of the files read. Sessions of one model agree on each key that both have."""
        return self._fingerprint.digests()

    def _load_on_providers(self, opened: OpenedModel, choices: Sequence[ProviderChoice]) -> LoadedModel:
        is_for_compiling = "1" in map(self._options.config.get, (CONTEXT_ENABLE, COMPILE_ONLY, DRY_RUN))
        for device in (choice.devices[0] for choice in choices):
            if device.device.is_virtual and not is_for_compiling:
                raise errors.InvalidArgument(f"{device!r} is virtual: it compiles models, and runs none")
        with self._profiled_phase("session_initialization"):
            model = LoadedModel(opened, choices, self._options)
        model.set_profile(self._profile if self._is_profiling else None)
        return model

    def _profiled_phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._profile.span(name) if self._profile else contextlib.nullcontext()


def _stop_if_cancelled(options: SessionOptions) -> None:
    if options.is_load_cancelled:
        raise errors.ModelLoadCanceled("the options' load cancellation flag is set")
