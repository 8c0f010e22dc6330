"""The bounds on what clients can make the server hold or do."""

from dataclasses import asdict, dataclass

MAX_CHOICES = 128  # n times the prompts of one request
MAX_TOOLS = 128
MAX_LOGIT_BIASES = 1024
MAX_LOGPROBS_KEPT = 1 << 20  # for one request, with alternatives. Each takes some 500 bytes until it is sent
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """The limits that an operator may change."""

    max_pending: int = 512
    """The most replies in progress, from the first byte of the request to the last of the response."""
    max_body_bytes: int = 2 << 20
    client_timeout: float = 60.0
    """The seconds that a client may take to send its body, or to read the next part of its response."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
