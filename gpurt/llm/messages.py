"""Chat messages, checked and copied into the plain JSON data that a template may see."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Message = Mapping[str, Any]

_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def plain_messages(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Returns checked deep copies, without the None values that clients send and templates print."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise ValueError(f"expected a list of chat messages, not {messages!r}")
    return [_checked_message(map_strings(message, str.__str__)) for message in messages]


def with_reasoning_aliases(message: Message) -> Message:
    """Returns the message with its reasoning under each key that templates look for."""
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of `value` in built-in types, with `change` applied to every string, keys included.

    Any other object would hand its methods to the template.
    """
    if isinstance(value, str):
        return change(value)
    if isinstance(value, np.generic):
        return map_strings(value.item(), change)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        items = [map_strings(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return map_strings(dataclasses.asdict(value), change)
    if hasattr(value, "model_dump"):  # a pydantic model, as API clients return
        return map_strings(value.model_dump(), change)
    raise ValueError(f"a chat holds only JSON data, not a value of type {type(value).__name__}")


def _checked_message(given: object) -> dict[str, Any]:
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    has_body = any(key.startswith(("content", "tool_", *_REASONING_KEYS)) for key in message)
    if not (isinstance(message.get("role"), str) and has_body):
        raise ValueError(f"a message has 'role' and 'content', or 'role' and 'tool_calls', unlike {given!r}")
    content = message.get("content")
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, dict) and part.get("type") in _MEDIA_PARTS:
            raise ValueError(f"gpurt generates from text alone, and a message has a {part['type']!r} part")
    return message
