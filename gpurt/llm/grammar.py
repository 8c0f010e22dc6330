"""Constrained decoding: JSON schemas, regular expressions, choices and Lark grammars, through llguidance."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
from numpy.typing import NDArray

from gpurt.forking import fork_safe_lock
from gpurt.llm.errors import GrammarError
from gpurt.llm.lark import MAX_GRAMMAR_BYTES, LarkBuilder
from gpurt.llm.settings import ReplySettings
from gpurt.llm.tokenizer import Tokenizer

# The library's defaults bound the effort: 500,000 symbols, 250,000 lexer states, and fuel for each step.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# With forcing, text that spells an added token would be forced as that token, which the parser then rejects.
_OPTIONS = '\n%llguidance {"no_forcing": true}'
_COMPILER_STACK_BYTES = 256 << 20
_MAX_ERROR_LENGTH = 500
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_LISTING = re.compile(r"\n +\d+ \| .*", re.DOTALL)  # the lines of Lark around an error
_stack_size_lock = fork_safe_lock()


class Grammar:
    """One reply's position in a grammar. Once `error` is set, it allows no token."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    @property
    def error(self) -> str | None:
        text = _LISTING.sub("", self._matcher.get_error()).removesuffix("<non-verbose/>").strip()
        return text.replace("NoExtensionBias", "no text can match it")[:_MAX_ERROR_LENGTH] or None

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab_size)

    def advance(self, tokens: Sequence[int]) -> None:
        """Moves past tokens of the reply."""
        if tokens:
            self._matcher.consume_tokens(list(tokens))

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """Returns how many of `tokens` could come next, one after another."""
        return self._matcher.validate_tokens(list(tokens)) if tokens else 0

    def masks(self, drafts: Sequence[int] = ()) -> list[NDArray[np.int32]]:
        """Returns a bitmask [1, words] of the tokens allowed next, and one for after each of `drafts`."""
        masks = [self._mask()]
        if drafts:
            ahead = self.copy()
            for token in drafts:
                ahead.advance([token])
                masks.append(ahead._mask())
            # No reply gets past a forbidden draft, so the rows after it need only sample something.
            for row in range(1 + self.count_allowed(drafts), len(masks)):
                masks[row] = masks[0]
        return masks

    def _mask(self) -> NDArray[np.int32]:
        words, padding = -(-self._vocab_size // 32), -self._vocab_size % 32
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, words).copy()
        mask[-1] &= 0xFFFFFFFF >> padding  # the tokenizer may have more tokens than the logits
        if self._matcher.is_error():  # it then allows EOS, which would pass off a broken reply as whole
            mask[:] = 0
        return mask.view(np.int32)[None]


class GrammarCompiler:
    """Compiles the constraints of requests for one model's tokenizer. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = fork_safe_lock()
        self._indexed: llguidance.LLTokenizer | None = None

    def compile(self, settings: ReplySettings) -> Grammar | None:
        """Returns the grammar that `settings` ask for, if any. A bad one raises `ValueError`."""
        name, lark = _as_lark(settings)
        if name is None:
            return None
        try:
            size = len(lark.encode())
        except UnicodeEncodeError as invalid:
            raise ValueError(f"{name} is not valid Unicode: it holds {lark[invalid.start]!r}") from None
        if size > MAX_GRAMMAR_BYTES:
            raise ValueError(f"{name} takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
        tokenizer = self._indexed_tokenizer()
        matcher = _on_deep_stack(
            lambda: llguidance.LLMatcher(tokenizer, lark + _OPTIONS, log_level=0, limits=_LIMITS)
        )
        grammar = Grammar(matcher, self._vocab_size)
        grammar.masks()  # which finds a grammar that allows nothing
        if located := grammar.error:
            reason = _POSITION.sub("", located)  # a position helps only whoever wrote the Lark
            error = GrammarError(f"{name} cannot be compiled: {located if name == 'grammar' else reason}")
            error.reason = reason
            raise error
        return grammar

    def _indexed_tokenizer(self) -> llguidance.LLTokenizer:
        """Returns the library's index of the vocabulary, which takes up to a second to build once."""
        with self._lock:
            if self._indexed is None:
                eos_ids = sorted(token for token in self._tokenizer.eos_ids if 0 <= token < self._vocab_size)
                if not eos_ids:
                    raise ValueError("this model has no end-of-sequence token with which a grammar could end")
                # A tokenizer may have more tokens than the logits, or fewer.
                source = self._tokenizer.to_json()
                try:
                    size = max(self._vocab_size, llguidance.LLTokenizer(source, slices=[]).vocab_size)
                except ValueError as error:
                    raise ValueError(f"constraints do not support this model's tokenizer: {error}") from None
                self._indexed = llguidance.LLTokenizer(source, size, eos_ids)
            return self._indexed


def _as_lark(settings: ReplySettings) -> tuple[str | None, str]:
    """Returns the name of the constraint that is set, and that constraint as a Lark grammar."""
    lark = LarkBuilder({})
    if settings.json_schema is not None:
        return "json_schema", lark.build(lark.json(settings.json_schema))
    if settings.regex is not None:
        return "regex", lark.build(lark.regex(settings.regex))
    if settings.choices is not None:
        return "choices", lark.build(lark.choices(settings.choices))
    return (None, "") if settings.grammar is None else ("grammar", settings.grammar)


def _on_deep_stack(compile_grammar: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """Compiles on a thread with a large stack.

    The library recurses along a chain of rules, and a long chain would overflow a usual stack and end the
    process. With `MAX_GRAMMAR_BYTES` this one has room for the longest.
    """
    with ThreadPoolExecutor(1, "gpurt-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                compiled = pool.submit(compile_grammar)
            finally:
                threading.stack_size(usual)
        return compiled.result()
