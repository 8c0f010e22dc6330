"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance

ANY_TEXT = "/(?s:.*)/"

# Bounded whitespace, since a model that may write it for ever sometimes does.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,24}", "coerce_one_of": True}


class LarkBuilder:
    """Collects the rules of one grammar. Its methods return expressions to use in further rules."""

    def __init__(self, added_tokens: Mapping[str, int], max_length: int) -> None:
        self._added_tokens = added_tokens
        self._max_length = max_length
        self._length = 0
        self._definitions: list[str] = []

    def build(self, start: str) -> str:
        return "\n".join([f"start: {self.rule(start)}", *self._definitions])

    def rule(self, body: str) -> str:
        return self._define("rule_{}", body)

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def regex(self, pattern: str) -> str:
        return self.rule(f"/{llguidance.regex_to_lark(pattern, 'dw')}/")

    def json(self, schema: Mapping[str, Any], *, strict: bool = True) -> str:
        """Matches JSON that fits `schema`. Unless `strict`, keywords that llguidance lacks are skipped."""
        options = _JSON_OPTIONS | {"lenient": not strict}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False))

    def marker(self, spelling: str) -> str:
        """Matches a marker such as `<tool_call>`: as one token if the vocabulary has it, or else as text."""
        token = self._added_tokens.get(spelling)
        return literal(spelling) if token is None else f"<[{token}]>"

    def text_without(self, spelling: str) -> str:
        return self._define("TEXT_{}", f"{ANY_TEXT} & ~({ANY_TEXT} {literal(spelling)} {ANY_TEXT})")

    def text_through(self, spelling: str) -> str:
        """Matches any text up to and including the first `marker(spelling)`."""
        if spelling in self._added_tokens:
            return self.rule(f"{self.text_without(spelling)}? {self.marker(spelling)}")
        return self._define("lazy_{}", f"{ANY_TEXT} {literal(spelling)}", attributes="[lazy]")

    def _define(self, name_pattern: str, body: str, attributes: str = "") -> str:
        self._length += len(body)
        if self._length > self._max_length:
            raise ValueError(f"the schemas and patterns come to more than {self._max_length} characters")
        name = name_pattern.format(len(self._definitions))
        self._definitions.append(f"{name}{attributes}: {body}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
