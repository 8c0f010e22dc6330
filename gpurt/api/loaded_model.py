"""A model on its providers: the part of a session that runs and bindings share."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import copy_context

import onnx_ir as ir

from gpurt import errors, profiling
from gpurt.api.containers import ContainerDeclaration, declare
from gpurt.api.opened_model import OpenedModel, start_providers
from gpurt.api.options import SessionOptions
from gpurt.api.run_hooks import RunHooks
from gpurt.ep import Array, MemorySpace, OutputTarget
from gpurt.ep.devices import CPU
from gpurt.finalizers import ReleaseStage, when_dropped
from gpurt.forking import fork_safe_lock
from gpurt.graph import describe_node
from gpurt.options import RunOptions
from gpurt.providers import registry
from gpurt.providers.instance import SessionProvider
from gpurt.providers.selection import ProviderChoice
from gpurt.runtime.host import run_options
from gpurt.session import SessionExecutor
from gpurt.session.partition import Partition
from gpurt.wording import closest, did_you_mean, quoted


class MissingInput(errors.InvalidArgument, ValueError):
    """A required input was not fed. It is a `ValueError` too, as in onnxruntime."""


class LoadedModel:
    """A model compiled for its providers, with its input and output declarations.

    The providers are released when the session and its bindings are gone, or at once if loading fails.
    """

    def __init__(
        self, opened: OpenedModel, choices: Sequence[ProviderChoice], options: SessionOptions
    ) -> None:
        self.opened, self.model = opened, opened.model
        self._options = options
        self.profile: profiling.Profile | None = None
        releases = ExitStack()
        release = when_dropped(self, ReleaseStage.USERS, releases.close)
        try:
            self.providers, self._catalog = start_providers(opened, choices, options, releases)
            self._declare_inputs_and_outputs()
            self.executor = self._compile(self.inputs)
            self._hooks = RunHooks(self.providers)
            for provider in self.providers:
                provider.ep.call("on_session_initialization_end")
        except BaseException:
            release()
            raise
        # A weight that a run overrides is no constant, so each set of overrides is compiled apart.
        self._lock = fork_safe_lock()
        self._overriding: dict[tuple[str, ...], SessionExecutor] = {}

    def _declare_inputs_and_outputs(self) -> None:
        model, graph = self.model, self.model.onnx.graph
        declared = [declare(value) for value in graph.inputs]
        self.inputs = {each.name: each for each in declared if each.value not in model.constants}
        # Before IR version 4 every weight had to be listed as an input, and none could be overridden.
        listed_weights = declared if model.onnx.ir_version >= 4 else []
        self.overridable = {each.name: each for each in listed_weights if each.name not in self.inputs}
        self.input_index = {name: index for index, name in enumerate(self.inputs)}
        self.all_inputs = self.inputs | self.overridable
        self.outputs = [declare(value) for value in dict.fromkeys(graph.outputs)]
        self.output_names = [value.name or "" for value in graph.outputs]  # one may be listed twice
        self.output_index = {each.name: index for index, each in enumerate(self.outputs)}
        self.containers = {
            index: each for index, each in enumerate(self.outputs) if isinstance(each, ContainerDeclaration)
        }

    def executor_and_inputs(self, feeds: Mapping[str, Array]) -> tuple[SessionExecutor, list[Array]]:
        """Returns the executor for checked feeds, and its inputs in order, then any overridden weights."""
        try:
            arrays = [feeds[name] for name in self.inputs]
        except KeyError:
            self.require_inputs(feeds)
            omitted = {name: each.convert(None) for name, each in self.inputs.items() if name not in feeds}
            return self.executor_and_inputs({**feeds, **omitted})
        if len(feeds) == len(arrays):
            return self.executor, arrays
        overrides = tuple(name for name in self.overridable if name in feeds)
        with self._lock:
            if overrides not in self._overriding:
                self._overriding[overrides] = self._compile([*self.inputs, *overrides])
            return self._overriding[overrides], [*arrays, *(feeds[name] for name in overrides)]

    def execute(
        self,
        executor: SessionExecutor,
        arrays: Sequence[Array],
        targets: Sequence[OutputTarget],
        options: RunOptions | None,
    ) -> list[Array | None]:
        """Runs an executor on ordered inputs, and returns the outputs that `targets` asks for."""
        # What a run sets in context variables, numpy's error state included, ends with it however it ends.
        return copy_context().run(self._execute, executor, arrays, targets, options)

    def _execute(
        self,
        executor: SessionExecutor,
        arrays: Sequence[Array],
        targets: Sequence[OutputTarget],
        options: RunOptions | None,
    ) -> list[Array | None]:
        if (profile := self.profile) is not None and profiling.current.get() is not profile:
            with profile.recording("model_run"):
                return self._execute(executor, arrays, targets, options)
        if options is not None:
            if options.terminate:
                raise errors.Fail("the run is refused, because its terminate flag is set")
            run_options.set(options)
        try:
            if not self._hooks.are_needed:
                return executor.compute(arrays, targets)
            return self._hooks.around(lambda: executor.compute(arrays, targets), options or RunOptions())
        except MemoryError as error:
            raise errors.Fail(f"out of host memory: {error}") from None

    def set_profile(self, profile: profiling.Profile | None) -> None:
        """Sets the profile that runs are recorded in, or None to stop recording."""
        self.profile = profile
        if profile is not None:
            for node in self.model.onnx.graph.all_nodes():
                name = node.name or next((value.name for value in node.outputs if value.name), "")
                profile.names[describe_node(node)] = profiling.NodeName(name, node.op_type)

    def require_inputs(self, feeds: Mapping[str, object]) -> None:
        missing = [name for name, each in self.inputs.items() if name not in feeds and not each.is_optional]
        if not missing:
            return
        declared = self.inputs[missing[0]].node_arg()
        advice = f"Add {declared.name!r}, a {declared.type} of the shape {declared.shape}"
        if unknown := [name for name in feeds if name not in self.all_inputs]:
            meant = closest(unknown[0], missing) or missing[0]
            advice = f"The model has no input {unknown[0]!r} (did you mean {meant!r}?)"
        raise MissingInput(
            f"Required inputs ({quoted(missing)}) are missing from the feed ({quoted(feeds)}). {advice}"
        )

    def memory_of(self, device_type: str, device_id: int) -> MemorySpace:
        """Returns a device's memory, preferring a provider's own, which is freed with the session."""
        for provider in self.providers:
            if provider.resources.memory.location == f"{device_type}:{device_id}":
                return provider.resources.memory
        return registry.memory_of(device_type, device_id)

    def input_providers(self) -> list[SessionProvider]:
        """Returns for each input the most preferred provider that reads it."""
        return [self._preferred_provider(each.value.consumers()) for each in self.inputs.values()]

    def output_providers(self) -> list[SessionProvider]:
        """Returns for each output the provider that writes it."""
        values = (self.outputs[self.output_index[name]].value for name in self.output_names)
        return [self._preferred_provider([value.producer()]) for value in values]

    def _preferred_provider(self, nodes: Iterable[ir.Node | None]) -> SessionProvider:
        """Returns the first provider that runs one of the nodes, or else the CPU."""
        placements = self.executor.placements
        names = {placements[node].provider for node in nodes if node in placements} or {CPU}
        return next(provider for provider in self.providers if provider.name in names)

    def unknown_input_message(self, name: str) -> str:
        return (
            f"Invalid input name: {name!r}{did_you_mean(name, self.inputs)}. The model's inputs are "
            f"{quoted(self.inputs)}; leave out any other"
        )

    def unknown_output_message(self, name: str) -> str:
        hint = did_you_mean(name, self.output_index)
        return f"Invalid output name: {name!r}{hint}. The model's outputs are {quoted(self.output_index)}"

    def _compile(self, names: Iterable[str]) -> SessionExecutor:
        """Partitions the graph among the providers and builds an executor for these inputs."""
        inputs = [self.all_inputs[name].value for name in names]
        outputs = [each.value for each in self.outputs]
        partition = Partition(self.model, inputs, outputs, self.providers, self._catalog, self._options)
        restored = self.opened.restoration.nodes
        return SessionExecutor(self.model, partition, self.providers, restored, self._options)
