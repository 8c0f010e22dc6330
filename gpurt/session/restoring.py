"""Loads a compiled model's EPContext nodes: checks them, finds their payloads, and restores subgraphs."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from gpurt import errors
from gpurt.ep.callbacks import EpContextConfig
from gpurt.ep.compiled import (
    COMPATIBILITY_KEY,
    STORED_CONTEXT,
    OrtCompiledModelCompatibility,
    Restored,
    StoredContext,
    is_ep_context,
)
from gpurt.graph import attribute_values, describe_node, files, stored_subgraph
from gpurt.graph.weightless_sources import EpContextFiles
from gpurt.options import COMPILE_ONLY, SessionSettings
from gpurt.providers import registry
from gpurt.providers.selection import ProviderChoice

FAIL_ON_SUBOPTIMAL = "session.fail_on_suboptimal_compiled_model"
DISABLE_COMPILE = "session.disable_model_compile"


@dataclass
class Restoration:
    """The kernel caches and the nodes that were restored from a model's payloads."""

    caches: dict[str, list[Any]] = field(default_factory=dict)  # by provider
    nodes: set[ir.Node] = field(default_factory=set)


def check_compatibility(
    model: ir.Model, label: str, choices: Sequence[ProviderChoice], options: SessionSettings
) -> None:
    """Raises or warns if a provider finds the compiled model unsupported or suboptimal here."""
    for choice in choices:
        info = model.metadata_props.get(COMPATIBILITY_KEY + choice.name)
        if not info:
            continue
        factory = registry.factory_of(choice.devices[0])
        compatibility, reason = factory.check_compatibility(choice.devices, info)
        if compatibility == OrtCompiledModelCompatibility.EP_UNSUPPORTED:
            raise errors.Fail(f"{label} cannot run on {choice.devices[0]!r}: {reason}")
        if compatibility == OrtCompiledModelCompatibility.EP_SUPPORTED_PREFER_RECOMPILATION:
            message = f"{label} would be better compiled again for {choice.devices[0]!r}: {reason}"
            if options.config.get(FAIL_ON_SUBOPTIMAL) == "1":
                raise errors.Fail(f"{message} ({FAIL_ON_SUBOPTIMAL} is set)")
            options.warn(message)


def restore(
    model: ir.Model,
    source: Path | bytes,
    choices: Sequence[ProviderChoice],
    options: SessionSettings,
    callbacks: EpContextConfig,
) -> Restoration:
    """Replaces each EPContext node with its subgraph, where its provider can restore that."""
    restoration, stale = Restoration(), {}
    by_name = {choice.name: choice for choice in choices}
    for node, stored in stored_contexts(model, source, options, callbacks).items():
        node.meta[STORED_CONTEXT] = stored
        choice = by_name.get(stored.attributes.get("source", ""))
        if choice is None:
            continue
        devices = [] if options.config.get(COMPILE_ONLY) == "1" else list(choice.devices)
        hooks = registry.factory_of(choice.devices[0]).hooks
        restored = hooks.call_for("restore_subgraph", Restored | None, devices, stored)
        if restored is not None:
            del node.meta[STORED_CONTEXT]  # it holds weights, and the node lives until the collector runs
            restoration.nodes.update(stored_subgraph.splice(model, node, restored.subgraph))
            restoration.caches.setdefault(choice.name, []).append(restored.cache)
            files.origin_of(model).weight_files.update(stored.surroundings.needed)
            if restored.stale:
                stale[restored.stale] = stored.label
    for reason, label in stale.items():
        if options.config.get(DISABLE_COMPILE) == "1":
            raise errors.ModelRequiresCompilation(f"{label} {reason}, and {DISABLE_COMPILE} is set")
        options.warn(f"{label} {reason}, so its kernels are rebuilt; compile the model again to save that")
    return restoration


def stored_contexts(
    model: ir.Model, source: Path | bytes, options: SessionSettings, callbacks: EpContextConfig
) -> dict[ir.Node, StoredContext]:
    """Returns the attributes and a payload reader for each EPContext node."""
    found = {}
    surroundings_for = functools.cache(lambda filename: EpContextFiles.of(source, filename, options))
    for node in filter(is_ep_context, model.graph):
        attributes = {"embed_mode": 1, "main_context": 1, **attribute_values(node)}
        content, filename = node.meta.get(files.PAYLOAD, b""), attributes.get("onnx_model_filename", "")
        if not isinstance(filename, str) or not isinstance(attributes.get("source", ""), str):
            raise errors.InvalidGraph(f"the {describe_node(node)} has a name that is not text")
        surroundings = surroundings_for(filename)
        if attributes["embed_mode"]:
            where = f"{source}" if isinstance(source, Path) else "the model"
            label = f"the payload inside {where}"
            read = functools.partial(_read_embedded, content)
        else:
            name = attributes[files.PAYLOAD] = content.decode(errors="replace")
            node.attributes[files.PAYLOAD] = ir.AttrString(files.PAYLOAD, name)
            folder = surroundings.model_path and not callbacks.read and surroundings.model_path.parent
            label = f"the payload {str(folder / name) if folder else name!r}"
            if folder:  # a plugin may read it much later, and must not get another version
                with contextlib.suppress(errors.Fail, errors.NoSuchFile, OSError):  # that read will raise it
                    surroundings.beside_model(name, "the payload")
            read = functools.partial(_read_external, name, surroundings, callbacks)
        found[node] = StoredContext(attributes, label, read, surroundings)
    return found


def _read_embedded(content: bytes) -> memoryview:
    return memoryview(content)


def _read_external(name: str, surroundings: EpContextFiles, callbacks: EpContextConfig) -> memoryview:
    if callbacks.read is not None:
        return callbacks.read_payload(name)
    try:
        file = surroundings.beside_model(name, "the payload")
        return file.read(0, file.size).data
    except OSError as error:
        raise errors.Fail(f"cannot read the payload {name!r}: {error}") from None
