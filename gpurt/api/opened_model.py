"""Reads a model and starts its providers: the steps that sessions and `ModelCompiler` share."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gpurt.api.options import SessionOptions
from gpurt.api.plugin_loader import plugin_registries
from gpurt.api.provider_choice import ProviderList, ProviderOptions, choose_providers
from gpurt.ep.devices import CPU
from gpurt.ep.provider import EpInfo
from gpurt.graph import ModelSource, PreparedGraph, describe_node, files, prepare_model, weightless_sources
from gpurt.graph.decoding import apply_decoding
from gpurt.graph.paging import apply_paging
from gpurt.options import COMPILE_ONLY, WEIGHTLESS_SWITCH, WeightlessMode
from gpurt.providers import registry, weightless
from gpurt.providers.instance import SessionProvider
from gpurt.providers.selection import ProviderChoice, options_in
from gpurt.runtime.custom.catalog import CustomOpCatalog
from gpurt.session import restoring
from gpurt.session.inference import complete_types
from gpurt.trace import unknown_attributes

# How to get a model from an object that has this method.
_TO_BYTES = {
    "SerializeToString": "; pass what its `.SerializeToString()` returns",
    "read": "; pass what its `.read()` returns",
    "state_dict": "; export it with `torch.onnx.export`",
}


@dataclass(frozen=True)
class OpenedModel:
    """A model that has been read and cleaned up, with what its EPContext nodes restored."""

    model: PreparedGraph
    restoration: restoring.Restoration
    label: str  # names the model in a message


def as_path_or_bytes(given: ModelSource) -> Path | bytes:
    if not isinstance(given, str | bytes | os.PathLike):
        cure = next((text for method, text in _TO_BYTES.items() if hasattr(given, method)), "")
        raise TypeError(f"a model is a path or bytes, not {type(given).__name__}{cure}")
    return given if isinstance(given, bytes) else Path(given)


def open_model(
    source: Path | bytes,
    options: SessionOptions,
    providers: ProviderList | None = None,
    provider_options: ProviderOptions | None = None,
    chosen: list[ProviderChoice] | None = None,
) -> tuple[OpenedModel, list[ProviderChoice]]:
    """Reads a model, chooses its providers unless `chosen`, restores its compiled nodes, and cleans it up."""
    options.refuse_unsupported()
    model = files.read_model(source, options)
    label = str(source) if isinstance(source, Path) else "the model"
    choices = chosen or choose_providers(providers, provider_options, options, model)
    if options.config.get(COMPILE_ONLY) == "1":
        weightless_sources.name_weights(model)
    else:
        restoring.check_compatibility(model, label, choices, options)
    restoration = restoring.restore(model, source, choices, options, options.ep_context_config)
    apply_paging(model, options)
    apply_decoding(model, options.config)
    return OpenedModel(prepare_model(model, options), restoration, label), choices


def start_providers(
    opened: OpenedModel, choices: Sequence[ProviderChoice], options: SessionOptions, releases: ExitStack
) -> tuple[list[SessionProvider], CustomOpCatalog]:
    """Creates the providers and the custom operator catalog, with their cleanup on `releases`."""
    config = dict(options.config)
    for choice in choices:
        config |= choice.config_entries()
    if mode := WeightlessMode.in_config(config):
        config[WEIGHTLESS_SWITCH] = "1"
    logger, providers = options.make_logger(), []
    with registry.lock:
        for choice in choices:
            is_weightless = mode and choice.name != CPU
            if is_weightless:
                weightless.check_devices(choice.devices, mode)
            restored = opened.restoration.caches.get(choice.name, ())
            own = options_in(config, choice.name)
            threads = options.intra_op_num_threads
            callbacks, is_deterministic = options.ep_context_config, options.use_deterministic_compute
            info = EpInfo(own, dict(config), logger, callbacks, restored, threads, is_deterministic)
            providers.append(SessionProvider(choice, info, releases))
            if is_weightless:
                weightless.check_provider(providers[-1], choice.devices[0], mode)
    from_plugins = (each for provider in providers for each in provider.operator_registries)
    catalog = CustomOpCatalog([*plugin_registries(), *options.custom_registries, *from_plugins])
    complete_types(opened.model, catalog)
    _warn_of_unknown_attributes(opened.model, options)
    return providers, catalog


def _warn_of_unknown_attributes(model: PreparedGraph, options: SessionOptions) -> None:
    """Warns once for each operator and attribute, since exporters repeat a mistake in every layer."""
    first: dict[tuple[str, str], str] = {}
    for node in model.onnx.graph.all_nodes():
        for name in unknown_attributes(node, model.onnx.opset_imports):
            first.setdefault((node.op_type, name), describe_node(node))
    for (op_type, name), label in first.items():
        options.warn(f"{op_type} has no attribute {name!r}, so it is ignored, first in the {label}")
