"""Operators on strings. Patterns go to RE2, which never backtracks, so that none can hang a run."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dtypes import BOOL, INT64, STRING, NDArray
from gpurt.forking import delaying_forks
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import data_dependent_step, map_python

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _compile_re2(pattern: str, *, longest_match: bool = False) -> Any:
    try:
        re2 = delaying_forks(importlib.import_module, "re2")  # a child would wait for ever on half an import
    except ImportError:
        raise errors.NotImplemented("patterns need RE2: pip install google-re2") from None

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise errors.InvalidGraph(f"{pattern!r} is not an RE2 pattern: {reason}") from None


def _padded(lists: Sequence[list[str]], shape: tuple[int, ...], padding: str) -> NDArray:
    """Returns an array of `shape` plus one axis, which holds each element's list padded to the longest."""
    width = max(map(len, lists), default=0)
    return np.array([items + [padding] * (width - len(items)) for items in lists], STRING).reshape(
        *shape, width
    )


@operator("StringConcat", since=20, host_only=True)
def string_concat(a: Tensor, b: Tensor) -> Tensor:
    p.expect_type("an operand", a, STRING)
    return map_python(str.__add__, p.common_type([a, b]), a, b)


@operator("RegexFullMatch", since=20, host_only=True)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    p.expect_type("the input", x, STRING)
    regex = _compile_re2(pattern)
    return map_python(lambda text: regex.fullmatch(text) is not None, BOOL, x)


@operator("StringSplit", since=20, host_only=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    def split(text: str) -> list[str]:
        if not delimiter:
            return text.strip().split(None, maxsplit)
        return text.split(delimiter, maxsplit) if text else []

    def split_all(texts: NDArray) -> list[NDArray]:
        parts = list(map(split, texts.flat))
        return [_padded(parts, texts.shape, ""), np.array(list(map(len, parts)), INT64).reshape(texts.shape)]

    p.expect_type("the input", x, STRING)
    return data_dependent_step(split_all, x)


def _by_character(change: Callable[[str], str]) -> Callable[[str], str]:
    """Makes a case conversion work one character to one, as in onnxruntime, so ß does not become SS."""

    def changed(text: str) -> str:
        if text.isascii():
            return change(text)
        return "".join(new if len(new := change(old)) == 1 else old for old in text)

    return changed


_CASES = {"NONE": str, "LOWER": _by_character(str.lower), "UPPER": _by_character(str.upper)}


@operator("StringNormalizer", since=10, host_only=True)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    p.expect_type("the input", x, STRING)
    p.expect(
        x.rank == 1 or (x.rank == 2 and x.shape[0] == 1),
        f"the input has shape {dims.show(x.shape)}, but must be [C] or [1, C]",
    )
    p.expect(case_change_action in _CASES, f"case_change_action is not one of {', '.join(_CASES)}")
    if locale.replace("-", "_").partition("_")[0].lower() in ("tr", "az"):
        raise errors.NotImplemented(f"the locale {locale!r} has case rules of its own")

    change, fold = _CASES[case_change_action], _CASES["NONE" if is_case_sensitive else "LOWER"]
    stopped = set(map(fold, stopwords))

    def normalize(words: NDArray) -> list[NDArray]:
        kept = [change(word) for word in words.flat if fold(word) not in stopped]
        return [np.array(kept or [""], STRING, ndmin=words.ndim)]

    return data_dependent_step(normalize, x)[0]


@operator("Tokenizer", domain=MICROSOFT, host_only=True)
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    p.expect_type("the input", x, STRING)
    p.expect_rank("the input", x, 1, 2)
    p.expect(bool(separators) != bool(tokenexp), "exactly one of separators and tokenexp must be given")
    p.expect(mincharnum > 0, f"mincharnum must be positive, not {mincharnum}")
    is_by_character = tuple(separators) == ("",) or tokenexp == "."
    regexes = [_compile_re2(pattern, longest_match=True) for pattern in separators or [tokenexp]]

    def tokenize(text: str) -> list[str]:
        if is_by_character:
            tokens = list(text)
        elif tokenexp:
            tokens = [match.group() for match in regexes[0].finditer(text)]
        else:
            tokens = [text]
            for regex in regexes:
                tokens = [part for token in tokens for part in regex.split(token)]
        return [token for token in tokens if len(token) >= mincharnum]

    def tokenize_all(texts: NDArray) -> list[NDArray]:
        lists = list(map(tokenize, texts.flat))
        if mark and any(lists):
            lists = [[_START_OF_TEXT, *tokens, _END_OF_TEXT] for tokens in lists]
        return [_padded(lists, texts.shape, pad_value) if lists else texts.copy()]

    return data_dependent_step(tokenize_all, x)[0]
