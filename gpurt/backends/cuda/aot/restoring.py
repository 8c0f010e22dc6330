"""Opens the CUDA provider's payloads. It needs neither CuPy nor NVRTC."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpurt import errors
from gpurt.backends.cuda import architectures
from gpurt.backends.cuda.aot import payload
from gpurt.backends.cuda.target import CudaTarget, TuningResult
from gpurt.ep.compiled import OrtCompiledModelCompatibility, Restored, StoredContext
from gpurt.ep.devices import OrtEpDevice
from gpurt.graph.stored_subgraph import open_subgraph


class PayloadKernels(NamedTuple):
    """A payload's cubins and tuned choices, and the architecture and precision that they are for."""

    architecture: int
    precision: tuple[str, ...]
    tuned_choices: dict[str, str]
    cubins: dict[str, bytes] | None  # by source


def checksum_note(checksum: str) -> str:
    """Returns the text for an EPContext node's `notes`, which ties a model to its own payload."""
    return f"sha256:{checksum}"


def checked_payload(stored: StoredContext, devices: Sequence[OrtEpDevice]) -> payload.Payload:
    """Reads a payload, and checks that it fits the device and belongs to this model."""
    opened = payload.read(stored.read(), stored.label)
    for device in devices[:1]:
        compatibility, reason = opened.needs.judge(device)
        if compatibility == OrtCompiledModelCompatibility.EP_UNSUPPORTED:
            raise errors.Fail(f"{stored.label} cannot run on {device!r}: {reason}")
    if stored.attributes.get("notes") != checksum_note(opened.checksum):
        raise errors.InvalidGraph(
            f"{stored.label}, which is for sm_{opened.needs.architecture}, belongs to another compiled model"
        )
    return opened


def restore(stored: StoredContext, devices: Sequence[OrtEpDevice]) -> Restored:
    """Returns the subgraph and the precompiled kernels that a payload holds."""
    opened = checked_payload(stored, devices)
    subgraph = open_subgraph(opened.skeleton, opened.weights, stored.surroundings, stored.label)
    stale = "was made by another build of gpurt" if opened.cubins is None and devices else None
    kernels = PayloadKernels(opened.needs.architecture, opened.precision, opened.tuned_choices, opened.cubins)
    return Restored(subgraph, kernels, stale)


def as_compiled_for(present: CudaTarget, restored: Sequence[PayloadKernels]) -> CudaTarget:
    """Returns the target that the payloads were compiled for, so that plans pick their kernels."""
    runnable = (each for each in restored if architectures.can_run(present.architecture, each.architecture))
    found = [each for each in runnable if each.cubins is not None]
    if len(found) < len(restored) or len({each.architecture for each in found}) != 1:
        return present
    cubins = {source: cubin for each in found for source, cubin in (each.cubins or {}).items()}
    tuned_choices = {key: name for each in found for key, name in each.tuned_choices.items()}
    least = architectures.most_limited_target(found[0].architecture, present.multiprocessors)
    return replace(
        least,
        name=present.name,
        l2_bytes=present.l2_bytes,
        precompiled=cubins,
        tuned={key: TuningResult(name) for key, name in tuned_choices.items()},
    )
