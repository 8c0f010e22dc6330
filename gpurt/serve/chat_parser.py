"""Splits a reply's text, as it streams, into reasoning, content and tool calls."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpurt.llm.tools import Tool, ToolCall, ToolFormat

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"


class Reasoning(enum.Enum):
    """Where a prompt leaves the model's `<think>` block."""

    OFF = "the model has none, or the prompt has closed it"
    OPTIONAL = "the reply may open it"
    OPEN = "the prompt has opened it"


@dataclass
class MessageDelta:
    """The parts of an assistant's message that some text has completed."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ChatParser:
    """A state machine over one reply. Its results do not depend on how the text is cut into pieces.

    It holds back what may yet become a marker, the whitespace before that, and a call until it is whole.
    What looks like a call but does not parse is content.
    """

    def __init__(self, reasoning: Reasoning, tool_format: ToolFormat | None, tools: Sequence[Tool]) -> None:
        self._format = tool_format
        self._tools = {tool.name: tool for tool in tools}
        self._held = ""
        self._skips_whitespace = reasoning is Reasoning.OPEN
        self._searched = 0  # how much of a held call is known to have no usable closer
        self._delta = MessageDelta()
        self._is_final = False
        # A state consumes what it can of the held text, and returns whether it moved to another state.
        self._state: Callable[[], bool] = {
            Reasoning.OFF: self._before_answer,
            Reasoning.OPTIONAL: self._before_reasoning,
            Reasoning.OPEN: self._in_reasoning,
        }[reasoning]

    def push(self, text: str, *, is_final: bool) -> MessageDelta:
        self._held += text
        self._delta, self._is_final = MessageDelta(), is_final
        while True:
            if self._skips_whitespace:
                self._held = self._held.lstrip()
                self._skips_whitespace = not self._held
            if not self._state():
                return self._delta

    def _before_reasoning(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK_OPENER):
            return self._enter(self._in_reasoning, after=THINK_OPENER)
        if THINK_OPENER.startswith(start) and not self._is_final:
            return False
        return self._enter(self._before_answer)

    def _in_reasoning(self) -> bool:
        text, is_closed = self._take_until(THINK_CLOSER)
        self._delta.reasoning += text
        return is_closed and self._enter(self._before_answer, after=THINK_CLOSER)

    def _before_answer(self) -> bool:
        if self._format is None or self._format.opener:
            return self._enter(self._in_content)
        start = self._held.lstrip()  # without markers, a call is a JSON object that makes up the whole answer
        if not start and not self._is_final:
            return False
        return self._enter(self._in_call if start.startswith("{") else self._in_content)

    def _in_content(self) -> bool:
        text, is_opened = self._take_until(self._format.opener if self._format else "")
        self._delta.content += text
        return is_opened and self._enter(self._in_call)

    def _in_call(self) -> bool:
        assert self._format is not None
        opener, closer = self._format.opener, self._format.closer
        start = self._held.index(opener) + len(opener)
        # A string argument may spell the closer, so each one is tried.
        while closer and (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if calls := self._format.parse(self._held[start:end], self._tools):
                self._delta.calls += calls
                self._held, self._searched = self._held[end:], 0
                return self._enter(self._in_content, after=closer)
        if self._is_final:
            calls = self._format.parse(self._held[start:], self._tools)
            self._delta.calls += calls
            self._delta.content += "" if calls else self._held
        return False

    def _enter(self, state: Callable[[], bool], after: str = "") -> bool:
        """Moves to `state`, past the marker `after` and the whitespace around it."""
        if after:
            self._held, self._skips_whitespace = self._held.lstrip().removeprefix(after), True
        self._state = state
        return True

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """Removes and returns the held text that surely precedes `marker`, and whether that is there."""
        held = self._held
        is_found = bool(marker) and marker in held
        if is_found:
            text = held[: held.index(marker)].rstrip()
        elif self._is_final or not marker:
            text = held
        else:
            start = held.rfind(marker[0], -len(marker))  # a marker's first character occurs in it once
            text = (held[:start] if start >= 0 and marker.startswith(held[start:]) else held).rstrip()
        self._held = held[len(text) :]
        return text, is_found
