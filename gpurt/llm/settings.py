"""The settings of one reply."""

import reprlib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self, TypedDict

MAX_LOGPROBS = 20
_FLOAT32_MAX: Any = 3.4e38
_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


class ReplyOptions(TypedDict, total=False):
    """`ReplySettings`, as the keyword arguments that the generating methods take."""

    max_tokens: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    n: int
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    template_args: Mapping[str, Any] | None
    keep_special_tokens: Collection[str]


@dataclass(frozen=True, kw_only=True)
class ReplySettings:
    """The validated settings of one reply. docs/reference/generation.md describes each."""

    max_tokens: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    n: int = 1
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    template_args: Mapping[str, Any] | None = None
    keep_special_tokens: Collection[str] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        known = ReplyOptions.__annotations__
        if unknown := [name for name in options if name not in known]:
            raise ValueError(f"there is no reply option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_constraint()
        require_count("max_tokens", self.max_tokens, least=1)
        self._require("n", isinstance(self.n, Integral) and self.n >= 1, "a whole number of 1 or more")
        self._require("stop", isinstance(self.stop, Collection), "a string or a list of strings")
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ValueError(f"stop strings must be text and not empty, unlike {self.stop!r}")
        self._require("ignore_eos", isinstance(self.ignore_eos, bool), "True or False")
        self._require("keep_special_tokens", _is_list_of(str, self.keep_special_tokens), "a list of strings")
        self._require("tools", self.tools is None or _is_list_of(Mapping, self.tools), "a list of objects")
        names = self.template_args
        is_named = names is None or (isinstance(names, Mapping) and _is_list_of(str, list(names)))
        self._require("template_args", is_named, "a mapping of names to values")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in _CONSTRAINTS)

    def _check_sampling(self) -> None:
        require_count("top_k", self.top_k, least=1)
        require_count("seed", self.seed, least=0)
        require_count("logprobs", self.logprobs, least=0)
        self._require("logprobs", (self.logprobs or 0) <= MAX_LOGPROBS, f"at most {MAX_LOGPROBS}")
        is_temperature = isinstance(self.temperature, Real) and 0 <= self.temperature <= sys.float_info.max
        self._require("temperature", is_temperature, "0 or more")
        self._require("top_p", _is_finite(self.top_p) and 0 < self.top_p <= 1, "above 0 and at most 1")
        self._require("min_p", _is_finite(self.min_p) and 0 <= self.min_p <= 1, "from 0 to 1")
        is_positive = _is_finite(self.repetition_penalty) and self.repetition_penalty > 0
        self._require("repetition_penalty", is_positive, "above 0")
        for name in ("presence_penalty", "frequency_penalty"):
            self._require(name, _is_finite(getattr(self, name)), "a finite number")
        bias = {} if self.logit_bias is None else self.logit_bias
        is_bias = isinstance(bias, Mapping) and _is_list_of(Integral, list(bias))
        self._require("logit_bias", is_bias and all(map(_is_finite, bias.values())), "{token id: number}")

    def _check_constraint(self) -> None:
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1 or (given and self.ignore_eos):
            raise ValueError(f"{given[0]} cannot be combined with {[*given, 'ignore_eos'][1]}")
        self._require("json_schema", isinstance(self.json_schema, Mapping | None), "a mapping")
        self._require("regex", isinstance(self.regex, str | None), "a string")
        self._require("grammar", isinstance(self.grammar, str | None), "a string")
        are_choices = self.choices is None or (_is_list_of(str, self.choices) and len(self.choices) > 0)
        self._require("choices", are_choices, "a list of one or more strings")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, not {reprlib.repr(getattr(self, name))}")


def require_count(name: str, value: object, *, least: int) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")


def _is_finite(value: object) -> bool:
    """Returns whether `value` is a number that float32 can hold."""
    return isinstance(value, Real) and -_FLOAT32_MAX <= value <= _FLOAT32_MAX


def _is_list_of(kind: Any, items: object) -> bool:
    """Returns whether `items` is a list, tuple or set of `kind`. Checking an iterator would use it up."""
    return isinstance(items, list | tuple | set | frozenset) and all(isinstance(item, kind) for item in items)
