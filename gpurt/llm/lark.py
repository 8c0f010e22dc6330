"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import llguidance

MAX_GRAMMAR_BYTES = 128 * 1024

_ANY_TEXT = "/(?s:.*)/"
# Without a limit, a small model may write whitespace until its tokens run out.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,32}"}


class LarkBuilder:
    """Collects the rules of one grammar. Its methods return expressions to use in further rules."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._length = 0
        self._definitions: list[str] = []

    def build(self, start: str) -> str:
        return "\n".join([f"start: {self.rule(start)}", *self._definitions])

    def rule(self, body: str) -> str:
        """Defines a rule, and returns its name."""
        return self._define("rule_{}", body)

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def regex(self, pattern: str) -> str:
        if pattern.replace("\\\\", "").endswith("\\"):  # the library would drop it
            raise ValueError("the regex ends with a lone backslash")
        return self.rule(f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""')

    def choices(self, texts: Sequence[str]) -> str:
        if not texts:
            raise ValueError("the list of choices is empty")
        return self._define("CHOICE_{}", " | ".join(map(literal, texts)))

    def json(self, schema: Mapping[str, Any], *, strict: bool = True) -> str:
        """Matches JSON that fits `schema`. Unless `strict`, keywords that llguidance lacks are skipped."""
        options = _JSON_OPTIONS | {"lenient": not strict, "coerce_one_of": not strict}
        try:
            text = json.dumps({"x-guidance": options, **schema}, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the schema is not a JSON object: {error}") from None
        return self.rule(f"%json {text}")

    def marker(self, spelling: str) -> str:
        """Matches a marker such as `<tool_call>`: as one token if the vocabulary has it, or else as text."""
        token = self._added_tokens.get(spelling)
        return literal(spelling) if token is None else f"<[{token}]>"

    def text_without(self, spelling: str) -> str:
        return self._define("TEXT_{}", f"{_ANY_TEXT} & ~({_ANY_TEXT} {literal(spelling)} {_ANY_TEXT})")

    def text_through(self, spelling: str) -> str:
        """Matches any text up to and including the first `marker(spelling)`."""
        if spelling in self._added_tokens:
            return self.rule(f"{self.text_without(spelling)}? {self.marker(spelling)}")
        return self._define("lazy_{}", f"{_ANY_TEXT} {literal(spelling)}", attributes="[lazy]")

    def _define(self, name_pattern: str, body: str, attributes: str = "") -> str:
        self._length += len(body)
        if self._length > MAX_GRAMMAR_BYTES:
            raise ValueError(
                f"the grammar takes {self._length} bytes or more, and the limit is {MAX_GRAMMAR_BYTES}"
            )
        name = name_pattern.format(len(self._definitions))
        self._definitions.append(f"{name}{attributes}: {body}")
        return name


def literal(text: str) -> str:
    """Returns the expression that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
