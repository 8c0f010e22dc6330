"""What text generation raises, beyond `ValueError` for a bad argument and the runtime's own errors."""


class ModelError(Exception):
    """A model's files are missing, damaged or of a kind that gpurt cannot run."""


class UnsupportedModelError(ModelError):
    """A sound checkpoint whose architecture or settings the graph writer cannot express."""


class ContextLengthError(ValueError):
    """A prompt leaves no room in the context for a reply."""


class GrammarError(ValueError):
    """A constraint that cannot be compiled. `reason` says why, without naming the option or a line of it."""

    reason = ""
