"""ModelCompiler, and the config entries through which a session does the same."""

import enum
import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from gpurt import errors
from gpurt.api.compiler_output import CompiledModelFiles
from gpurt.api.opened_model import OpenedModel, as_path_or_bytes, open_model, start_providers
from gpurt.api.options import SessionOptions, require_session_options
from gpurt.api.provider_choice import ProviderList, ProviderOptions
from gpurt.api.value import OrtValue
from gpurt.dtypes import NDArray
from gpurt.ep.callbacks import OrtEpContextData, wrap_ort_write_callback
from gpurt.ep.devices import CPU
from gpurt.graph import ModelSource, files, paging, serialization, value_layout, weights
from gpurt.graph.weightless_sources import CONTEXT_FILE
from gpurt.options import (
    COMPILE_ONLY,
    WEIGHTLESS_MODE,
    WEIGHTLESS_SWITCH,
    GraphOptimizationLevel,
    WeightlessMode,
)
from gpurt.providers.selection import ProviderChoice
from gpurt.session.partition import Partition
from gpurt.session.restoring import DISABLE_COMPILE
from gpurt.session.saving import CompiledModelWriter

CONTEXT_ENABLE = "ep.context_enable"
_EMBED_MODE = "ep.context_embed_mode"
_STREAM_CHUNK = 1 << 24
_ADD_TARGET = "`add_provider_for_devices([gpurt.get_virtual_device('sm_90')], {})`"


class OrtCompileApiFlags(enum.IntFlag):
    NONE = 0
    ERROR_IF_NO_NODES_COMPILED = 1
    ERROR_IF_OUTPUT_FILE_EXISTS = 2


@dataclass(frozen=True)
class OrtExternalInitializerInfo:
    filepath: str | os.PathLike[str]
    file_offset: int
    byte_size: int


LocateWeight = Callable[[str, OrtValue, OrtExternalInitializerInfo | None], OrtExternalInitializerInfo | None]
_Deliver = Callable[[CompiledModelFiles, bytes], None]


class ModelCompiler:
    """Compiles a model ahead of time for the providers of `sess_options`. It may be used again."""

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: ModelSource,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_DISABLE_ALL,
        get_initializer_location_func: LocateWeight | None = None,
    ) -> None:
        require_session_options(sess_options, "write ModelCompiler(SessionOptions(), model)")
        self._source = as_path_or_bytes(input_model_path_or_bytes)
        if not input_model_path_or_bytes:
            raise ValueError("the input model is empty")
        if external_initializers_file_path and get_initializer_location_func is not None:
            raise ValueError(
                "give external_initializers_file_path or get_initializer_location_func, not both"
            )
        self.options = sess_options.snapshot()
        self.options.graph_optimization_level = graph_optimization_level
        self.options.optimized_model_filepath = ""
        self.options.config |= {CONTEXT_ENABLE: "1", COMPILE_ONLY: "1", DISABLE_COMPILE: "0"}
        self.options.config[_EMBED_MODE] = str(int(bool(embed_compiled_data_into_model)))
        for key in (value_layout.KEY, paging.KEY):  # each session chooses its own
            self.options.config.pop(key, None)
        self._weights_file = os.fspath(external_initializers_file_path or "")
        self._threshold = external_initializers_size_threshold
        self._flags = flags
        self._locate_weight = get_initializer_location_func
        self._payload_path: Path | None = None
        self._writes_plain_models = True
        self._providers: ProviderList | None = None
        self._provider_options: ProviderOptions | None = None
        self._last_choices: list[ProviderChoice] = []

    def set_ep_context_binary_information(
        self, output_directory: str | os.PathLike[str], model_name: str
    ) -> None:
        """Sets the folder and name for payload files when the model goes to bytes or a stream."""
        if not os.fspath(output_directory) or not os.path.isdir(output_directory):
            raise errors.InvalidArgument(f"{os.fspath(output_directory)!r} is not a folder")
        if not Path(model_name).name:
            raise errors.InvalidArgument("the model's name is empty")
        self._payload_path = Path(output_directory, Path(model_name).name)

    def set_ep_context_data_write_func(self, write_func: Callable[[str, OrtEpContextData], None]) -> None:
        options = self.options
        options.ep_context_config = replace(
            options.ep_context_config, write=wrap_ort_write_callback(write_func)
        )

    def clear_ep_context_data_write_func(self) -> None:
        self.options.ep_context_config = replace(self.options.ep_context_config, write=None)

    def set_weightless_mode(self, mode: str | int) -> None:
        """Sets which weights payloads leave out: `none`, `external_only` or `all`, or 0 to 2."""
        modes = {
            key: each for each in WeightlessMode for key in (each.name.lower(), each.value, str(each.value))
        }
        if mode not in modes:
            raise errors.InvalidArgument(f"a weightless mode is none, external_only or all, not {mode!r}")
        self.options.config[WEIGHTLESS_MODE] = str(modes[mode].value)

    def set_weightless_enabled(self, enabled: bool = True) -> None:
        """Sets the on/off switch that names no mode. CUDA then leaves out every weight."""
        self.options.config[WEIGHTLESS_SWITCH] = str(int(bool(enabled)))

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """Writes the compiled model, by default to `ep.context_file_path` or `<stem>_ctx.onnx`."""
        path = self._default_output() if output_model_path is None else _checked_output(output_model_path)
        if self._flags & OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS and os.path.lexists(path):
            raise errors.Fail(f"{path} exists already")
        self._compile(path, lambda destination, model: destination.file(path).writelines([model]))

    def compile_to_bytes(self) -> bytes:
        results: list[bytes] = []
        self._compile_to_memory(lambda _, model: results.append(model))
        return results[0]

    def compile_to_stream(self, write_function: Callable[[bytes], None]) -> None:
        def deliver(_: CompiledModelFiles, model: bytes) -> None:
            try:
                for start in range(0, len(model), _STREAM_CHUNK):
                    write_function(model[start : start + _STREAM_CHUNK])
            except Exception as error:
                raise errors.Fail(f"the stream's write function failed: {error}") from error

        self._compile_to_memory(deliver)

    def _default_output(self) -> Path:
        if given := self.options.config.get(CONTEXT_FILE):
            return _checked_output(given)
        if isinstance(self._source, bytes):
            raise errors.InvalidArgument(f"a model given as bytes needs an output path, or {CONTEXT_FILE}")
        return self._source.with_name(f"{self._source.stem}_ctx.onnx")

    def _compile_to_memory(self, deliver: _Deliver) -> None:
        """Compiles for bytes or a stream, choosing where the payload files go."""
        if self._payload_path or self.options.config.get(CONTEXT_FILE):
            self._compile(self._payload_path or self._default_output(), deliver)
        else:  # the default output is not being replaced, so its payloads must stay
            model_path = self._default_output() if isinstance(self._source, Path) else None
            self._compile(model_path, deliver, names_by_content=True)

    def _compile(self, model_path: Path | None, deliver: _Deliver, *, names_by_content: bool = False) -> None:
        """Compiles the model, writes its side files beside `place`, and passes its bytes to `deliver`."""
        source, options = self._source, self.options.snapshot()
        if isinstance(source, Path) and not source.exists():
            raise errors.InvalidArgument(str(files.not_a_file(source)))
        opened, choices = open_model(source, options, self._providers, self._provider_options)
        self._last_choices = choices
        model, graph = opened.model, opened.model.onnx.graph
        if model_path is not None:
            options.config[CONTEXT_FILE] = str(model_path)
        name = model_path.name.removesuffix(".onnx") if model_path else "model"  # m.sm80, m.sm90: one stem
        destination = CompiledModelFiles(
            model_path and model_path.parent,
            name,
            options.ep_context_config,
            self._protected_files(opened),
            names_by_content=names_by_content,
        )
        store_payload = None if options.config[_EMBED_MODE] == "1" else destination.store_payload
        compiled = CompiledModelWriter(
            model, source.name if isinstance(source, Path) else "", options, store_payload
        )
        with destination.writing(), ExitStack() as releases:
            providers, catalog = start_providers(opened, choices, options, releases)
            inputs = [value for value in graph.inputs if value not in model.constants]
            outputs = list(dict.fromkeys(graph.outputs))
            compiled.compile(Partition(model, inputs, outputs, providers, catalog, options), providers)
            if not compiled.saved_groups and self._flags & OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED:
                names = " or ".join(provider.name for provider in providers)
                cure = f"; to compile with no GPU, call {_ADD_TARGET} on the options" if names == CPU else ""
                raise errors.Fail(f"no node of {opened.label} was compiled by {names}{cure}")
            if compiled.saved_groups or self._writes_plain_models:
                deliver(destination, compiled.to_bytes(self._weight_store(destination)))

    def _protected_files(self, opened: OpenedModel) -> list[Path]:
        """Returns the source's files, which the output must not replace unless it is recompiled."""
        origin = files.origin_of(opened.model.onnx)
        sources = [origin.model_file] if origin.model_file and not opened.restoration.caches else []
        return [*sources, *origin.weight_files]

    def _weight_store(self, destination: CompiledModelFiles) -> serialization.WeightStore:
        if self._weights_file:
            return destination.store_weights_in(self._weights_file, self._threshold)
        return self._ask_for_location

    def _ask_for_location(self, value: ir.Value, array: NDArray) -> weights.ExternalLocation | None:
        """Asks the user's callback where a weight is stored. None keeps it in the model."""
        if self._locate_weight is None:
            return None
        before = weights.external_location(value)
        try:
            info = self._locate_weight(
                value.name or "", OrtValue(array), before and OrtExternalInitializerInfo(*before[:3])
            )
        except Exception as error:
            raise errors.Fail(f"get_initializer_location_func failed on {value.name!r}: {error}") from error
        if info is not None and info.byte_size != (size := len(serialization.raw_bytes(array))):
            raise errors.InvalidArgument(f"the weight {value.name!r} has {size} bytes, not {info.byte_size}")
        return (
            None
            if info is None
            else weights.ExternalLocation(os.fspath(info.filepath), info.file_offset, info.byte_size)
        )


def compile_for_session(
    source: Path | bytes,
    options: SessionOptions,
    providers: ProviderList | None,
    provider_options: ProviderOptions | None,
) -> list[ProviderChoice] | None:
    """Writes the compiled model that `ep.context_enable` asks for, and returns its choice of providers."""
    if not (os.path.isfile(source) if isinstance(source, Path) else source):
        return None  # the session's own error is the one to raise
    config = options.config
    compiler = ModelCompiler(
        options,
        source,
        config.get(_EMBED_MODE) == "1",
        config.get("ep.context_model_external_initializers_file_name"),
        external_initializers_size_threshold=0,
        flags=OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS,
        graph_optimization_level=options.graph_optimization_level,
    )
    compiler._providers, compiler._provider_options = providers, provider_options
    compiler._writes_plain_models = False
    compiler.compile_to_file()
    gc.collect()  # the graph is full of cycles, which hold the compiler's copy
    return compiler._last_choices


def _checked_output(given: str | os.PathLike[str]) -> Path:
    text, path = os.fspath(given), Path(given)
    if text.endswith(("/", os.sep)) or not path.suffix or path.is_dir():
        raise errors.InvalidArgument(
            f"the output {text!r} must be a file's name, with an extension such as .onnx"
        )
    if not path.parent.is_dir():
        raise errors.InvalidArgument(f"the output's folder {path.parent} does not exist; create it first")
    return path
