"""Writes and reads the CUDA provider's payload. Format: `docs/reference/compiled-models.md`."""

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpurt import errors
from gpurt.backends.cuda.architectures import FORMAT_VERSION, PayloadRequirements, newer_format_message
from gpurt.backends.cuda.versions import build_digest
from gpurt.ep.compiled import Bytes
from gpurt.graph.stored_subgraph import WEIGHT_ALIGNMENT

_MAGIC = b"GPURTCTX"
_PREFIX = struct.Struct("<8sI32s")  # the magic, the format version, and the SHA-256 of all that follows
_SIZES = struct.Struct("<QQQ")  # of the header, the subgraph and the cubins
_MALFORMED = (struct.error, zlib.error, ArithmeticError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Payload:
    """A parsed payload: a subgraph with its weights, precompiled kernels and tuned choices."""

    needs: PayloadRequirements
    precision: tuple[str, ...]  # the options that were on
    tuned_choices: dict[str, str]  # candidates by tuning key
    checksum: str
    skeleton: bytes
    weights: memoryview
    cubins: dict[str, bytes] | None  # by source; None if another build of gpurt made them


def write(
    needs: PayloadRequirements,
    precision: Sequence[str],
    tuned_choices: Mapping[str, str],
    skeleton: bytes,
    weights: Sequence[memoryview],
    cubins: Mapping[str, bytes],
) -> tuple[list[Bytes], str]:
    """Serializes a payload. Returns it in pieces, so that no weight is copied, and its checksum."""
    kernels = [[source, len(cubin)] for source, cubin in sorted(cubins.items())]
    fields = {"architecture": needs.architecture, "cuda": needs.cuda_version, "build": build_digest()}
    header = json.dumps(fields | {"precision": precision, "winners": dict(tuned_choices)}).encode()
    index = json.dumps(kernels).encode()
    cache = zlib.compress(b"".join([index, b"\0", *(cubins[source] for source in sorted(cubins))]))
    pieces: list[Bytes] = [_SIZES.pack(len(header), len(skeleton), len(cache)), header, skeleton, cache]
    pieces += [bytes(-(_PREFIX.size + sum(map(len, pieces))) % WEIGHT_ALIGNMENT), *weights]
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, digest.digest()), *pieces], digest.hexdigest()


def read(data: memoryview, label: str) -> Payload:
    """Parses a payload and verifies its checksum. `label` names it in errors."""
    if len(data) < _PREFIX.size or data[: len(_MAGIC)] != _MAGIC:
        raise errors.InvalidGraph(f"{label} is truncated, or is not a payload of gpurt's CUDA provider")
    _, version, checksum = _PREFIX.unpack_from(data)
    if version > FORMAT_VERSION:
        raise errors.Fail(f"{label} cannot be read: {newer_format_message(version)}")
    if not version or hashlib.sha256(data[_PREFIX.size :]).digest() != checksum:
        raise errors.InvalidGraph(f"{label} is damaged: its checksum does not match")
    try:
        position, sections = _PREFIX.size + _SIZES.size, []
        for size in _SIZES.unpack_from(data, _PREFIX.size):
            sections.append(bytes(data[position : position + size]))
            position += size
        header, skeleton, cache = sections
        fields = json.loads(header)
        return Payload(
            PayloadRequirements(int(fields["architecture"]), int(fields["cuda"]), version),
            tuple(fields.get("precision", ())),
            {str(key): str(name) for key, name in dict(fields.get("winners", {})).items()},
            checksum.hex(),
            skeleton,
            data[position + -position % WEIGHT_ALIGNMENT :],
            _unpack_cubins(cache) if fields["build"] == build_digest() else None,
        )
    except _MALFORMED as error:
        raise errors.InvalidGraph(f"{label} is malformed: {error!r}") from None


def _unpack_cubins(cache: bytes) -> dict[str, bytes]:
    """Decompresses a payload's kernel cache into each kernel's cubin, by its source."""
    index, _, joined = zlib.decompress(cache).partition(b"\0")
    cubins, position = {}, 0
    for source, size in json.loads(index):
        cubins[source] = joined[position : position + size]
        position += size
    return cubins
