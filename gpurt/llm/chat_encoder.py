"""Tokenizes a chat so that only its template can write control tokens, such as the end of a turn."""

import contextlib
import copy
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from gpurt.llm.errors import ModelError
from gpurt.llm.messages import Message, map_strings
from gpurt.llm.template import ChatTemplate

# Rare ideographs: no normalizer, case filter or `repr` changes them.
_MASKS = range(0x20000, 0x2A6D7)
_ANCHOR = "\U0010fffe"  # a noncharacter, which no vocabulary holds


class ChatEncoder:
    """Renders and tokenizes chat messages, treating control tokens inside them as plain text.

    While the template runs, a mask replaces the first character of each control token in a message. The text
    between two real control tokens is then unmasked, and tokenized with those tokens turned off.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, template: ChatTemplate, other_controls: Collection[str] | None
    ) -> None:
        """Control tokens are the special ones, and the added tokens that `other_controls` spells.

        A model that lists those asks for transformers' sanitizing, which tokenizes each spelling on its own.
        """
        self._tokenizer = tokenizer
        self._template = template
        self._controls = {
            index: token
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or token.content in (other_controls or ())
        }
        spellings = [token.content for token in self._controls.values()]
        any_control = _any_of(spellings)
        self._starts = re.compile(f"(?={any_control})")
        self._breaks = re.compile("(?!)" if other_controls is None else f"({any_control})")
        self._prefixes = {text[:end] for text in spellings for end in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        arguments: Mapping[str, Any],
    ) -> list[int]:
        render = partial(self._render_masked, messages, tools, arguments)
        text, originals = render(self._control_starts)
        unmasked = text.translate(originals)
        # A template that deletes text can join two fragments into a control token. Masking those too prevents
        # that, and is used unless it changes what the template writes.
        with contextlib.suppress(ValueError, ModelError):
            strict, strict_originals = render(self._fragment_starts)
            if self._count(strict) < self._count(text) and strict.translate(strict_originals) == unmasked:
                text, originals = strict, strict_originals
        if self._count(unmasked) == self._count(text):  # no mask was needed
            return list(self._tokenizer.encode_batch([unmasked], add_special_tokens=False)[0].ids)
        return self._encode_masked(text, originals)

    def _render_masked(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        arguments: Mapping[str, Any],
        positions_to_mask: Callable[[str], set[int]],
    ) -> tuple[str, dict[int, str]]:
        """Returns the chat with some characters of its strings masked, and the table that unmasks them."""
        used = set(json.dumps([messages, tools, arguments, self._template.source], ensure_ascii=False))
        unused = (character for character in map(chr, _MASKS) if character not in used)
        masks: dict[str, str] = {}

        def mask(text: str) -> str:
            characters = list(text)
            for index in positions_to_mask(text):
                if text[index] not in masks:
                    masks[text[index]] = _next_mask(unused)
                characters[index] = masks[text[index]]
            return "".join(characters)

        masked_arguments = {name: map_strings(value, mask) for name, value in arguments.items()}
        text = self._template.render(map_strings(messages, mask), map_strings(tools, mask), masked_arguments)
        for each in masks.values():  # `tojson` may have escaped it
            text = text.replace(json.dumps(each)[1:-1], each)
        return text, {ord(each): original for original, each in masks.items()}

    def _count(self, text: str) -> int:
        """Returns how many control tokens `text` spells."""
        return len(self._starts.findall(text))

    def _control_starts(self, text: str) -> set[int]:
        """Returns where control tokens start in `text`, counting one that its end cuts short."""
        end = len(text.rstrip())
        cut_short = (i for i in range(max(end - self._longest, 0), end) if text[i:end] in self._prefixes)
        return {*(found.start() for found in self._starts.finditer(text)), *cut_short}

    def _fragment_starts(self, text: str) -> set[int]:
        """Returns where `text` has a control token's first character, outside what the template looks for."""
        fragments = (found.start() for found in self._literal_or_fragment.finditer(text) if found[1])
        return {*self._control_starts(text), *fragments}

    @cached_property
    def _literal_or_fragment(self) -> re.Pattern[str]:
        firsts = {token.content[0] for token in self._controls.values()}
        literals = (
            text
            for text in self._template.string_literals
            if firsts & set(text) and not text.endswith(tuple(self._prefixes))
        )
        return re.compile(f"{_any_of(literals)}|({_any_of(firsts)})")

    def _encode_masked(self, text: str, originals: dict[int, str]) -> list[int]:
        """Tokenizes a rendered chat, and tokenizes again as plain text each span that holds a mask."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        ids: list[int] = []
        stretch: list[int] = []
        stretch_start = 0
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        for token, (start, end) in [*tokens, (None, (len(text), len(text)))]:
            # The second test tells a written control token from `<unk>` standing for a mask.
            if token is not None and not (
                token in self._controls and self._controls[token].content in text[start:end]
            ):
                stretch.append(token)
                continue
            masked = text[stretch_start:start]
            if (unmasked := masked.translate(originals)) != masked:
                stretch = self._encode_as_plain_text(unmasked, is_start=stretch_start == 0)
            ids += stretch if token is None else [*stretch, token]
            stretch, stretch_start = [], end
        return ids

    def _encode_as_plain_text(self, text: str, is_start: bool) -> list[int]:
        ids: list[int] = []
        for piece in filter(None, self._breaks.split(text)):
            # SentencePiece adds a space only at the very start, so any later piece must follow a token.
            anchor = "" if is_start and not ids else _ANCHOR
            (encoding,) = self._plain_text_tokenizer.encode_batch([anchor + piece], add_special_tokens=False)
            ids += encoding.ids[len(anchor) :]
        return ids

    @cached_property
    def _plain_text_tokenizer(self) -> tokenizers.Tokenizer:
        literal = copy.deepcopy(self._tokenizer)
        literal.add_special_tokens([token.content for token in self._controls.values() if not token.special])
        literal.add_tokens([tokenizers.AddedToken(_ANCHOR, normalized=False)])
        literal.encode_special_tokens = True
        return literal


def _any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches the longest of these texts."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _next_mask(unused: Iterator[str]) -> str:
    if (mask := next(unused, None)) is None:
        raise ValueError("the messages hold every CJK ideograph of Extension B; gpurt needs a few unused")
    return mask
