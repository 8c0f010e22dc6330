"""Checks of a compiled model's compatibility and integrity that need no session."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpurt import errors
from gpurt.api.options import SessionOptions
from gpurt.ep.compiled import COMPATIBILITY_KEY, OrtCompiledModelCompatibility
from gpurt.ep.devices import OrtEpDevice
from gpurt.graph import files
from gpurt.providers import registry
from gpurt.session.restoring import stored_contexts


def get_compatibility_info_from_model(model_path: str | os.PathLike[str], ep_type: str) -> str | None:
    return _read_compatibility_info(Path(model_path), ep_type)


def get_compatibility_info_from_model_bytes(model_data: bytes, ep_type: str) -> str | None:
    return _read_compatibility_info(bytes(model_data), ep_type)


def get_model_compatibility_for_ep_devices(
    ep_devices: Sequence[OrtEpDevice], compatibility_info: str
) -> OrtCompiledModelCompatibility:
    if len({device.ep_name for device in ep_devices}) != 1:
        raise RuntimeError("give one or more devices, all of the same provider")
    try:
        verdict = registry.factory_of(ep_devices[0]).check_compatibility(ep_devices, compatibility_info)
        return verdict.compatibility
    except (errors.Fail, errors.InvalidArgument, errors.EPFail) as error:
        raise RuntimeError(str(error)) from error


def verify_compiled_model(
    model_path: str | os.PathLike[str], sess_options: SessionOptions | None = None
) -> int:
    """Reads every payload, has its provider check it where that can, and counts them. It needs no GPU."""
    options, path = sess_options or SessionOptions(), Path(model_path)
    contexts = stored_contexts(files.read_graph(path), path, options, options.ep_context_config).values()
    payloads = [stored for stored in contexts if stored.attributes["main_context"]]
    for stored in payloads:
        factory = registry.find(stored.attributes.get("source", ""))
        if factory is None or not factory.hooks.offers("verify_payload"):
            stored.read()
        else:
            factory.hooks.call("verify_payload", stored)
    return len(payloads)


def _read_compatibility_info(source: Path | bytes, provider: str) -> str | None:
    try:
        return files.read_graph(source).metadata_props.get(COMPATIBILITY_KEY + provider)
    except (errors.NoSuchFile, errors.InvalidProtobuf, errors.InvalidGraph) as error:
        raise RuntimeError(str(error)) from error
