"""The notes in which `explain()` says why a plan is slower than it might be."""

import enum


class NoteKind(enum.Enum):
    DECOMPOSED = enum.auto()  # a fused primitive runs as simpler ones
    NOT_FUSED = enum.auto()
    NOT_IN_PLACE = enum.auto()  # an output that shares an input's buffer is copied over it
    NOT_PRECOMPILED = enum.auto()  # a compiled model falls back to a general kernel
    KEPT_IN_FLOAT32 = enum.auto()
    GRAPH_PER_SIZE = enum.auto()  # each size needs a CUDA graph of its own


class Note(str):
    """A sentence for the user, with a `kind` for programs."""

    kind: NoteKind

    @classmethod
    def of(cls, kind: NoteKind, text: str) -> "Note":
        note = cls(text)
        note.kind = kind
        return note
