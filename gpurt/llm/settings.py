"""The settings of one reply."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self, TypedDict


class ReplyOptions(TypedDict, total=False):
    """`ReplySettings`, as the keyword arguments that the generating methods take."""

    max_tokens: int | None
    stop: str | Sequence[str]
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None


@dataclass(frozen=True, kw_only=True)
class ReplySettings:
    """The validated sampling and stopping settings of one reply."""

    max_tokens: int | None = None
    stop: str | Sequence[str] = ()
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        known = ReplyOptions.__annotations__
        if unknown := [name for name in options if name not in known]:
            raise ValueError(f"there is no reply option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens, least=1)
        require_count("top_k", self.top_k, least=1)
        require_count("seed", self.seed, least=0)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise ValueError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if not isinstance(self.stop, Collection):  # checking an iterator would use it up
            raise ValueError(f"stop must be a string or a list of strings, not {self.stop!r}")
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ValueError(f"stop strings must be text and not empty, unlike {self.stop!r}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


def require_count(name: str, value: object, *, least: int) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")
