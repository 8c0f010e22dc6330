"""The forms in which models write tool calls: how to parse each, and the grammar that enforces it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpurt.llm.lark import LarkBuilder, literal

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call, with the JSON schema of its arguments."""

    name: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


class ToolFormat(ABC):
    """One family's syntax for tool calls: a block of them between two markers."""

    signature: str
    """A regular expression that finds the family's chat templates."""
    opener = "<tool_call>"
    closer = "</tool_call>"

    def parse(self, block: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        """Returns the calls in the text between the markers, or none unless all are well formed and known."""
        try:
            calls = list(self._read_calls(block.strip(), tools))
            if not all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
                return []
            return [ToolCall(name, json.dumps(a, ensure_ascii=False, allow_nan=False)) for name, a in calls]
        except (ValueError, LookupError, TypeError, RecursionError):
            return []

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns the expression for what follows the first opener, to the end of the last call."""
        call = lark.any_of(self._call_grammar(lark, tool) for tool in tools)
        block = lark.rule(f'"\\n" {call} "\\n" {lark.marker(self.closer)}')
        return f'{block} ("\\n" {lark.marker(self.opener)} {block})*' if parallel else block

    @abstractmethod
    def _read_calls(self, block: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, Any]]:
        """Yields each call's name and arguments."""

    @abstractmethod
    def _call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        """Returns the expression for one call of `tool`."""


class HermesFormat(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`: Hermes, Qwen2.5, Qwen3 and SmolLM3."""

    signature = r"""(?s)\A(?=.*<tool_call>).*arguments\\?["']:"""
    _arguments_key = "arguments"

    def _read_calls(self, block: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, Any]]:
        call = json.loads(block, strict=False)
        yield call["name"], call[self._arguments_key]

    def _call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        head = literal(f'{{"name": "{tool.name}", "{self._arguments_key}": ')
        return f'{head} {lark.json({**tool.parameters, "type": "object"}, strict=tool.strict)} "}}"'


class LlamaFormat(HermesFormat):
    """`{"name": "f", "parameters": {"x": 1}}` as the whole reply, with no markers: Llama 3.1 to 3.3."""

    signature = r'"name": function name, "parameters":'
    opener = closer = ""
    _arguments_key = "parameters"

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        return lark.any_of(self._call_grammar(lark, tool) for tool in tools)


class XmlFormat(ToolFormat):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`: Qwen3.5 and Qwen3-Coder.

    Strings are written bare, so only the schema tells the string "1" from the number.
    """

    signature = r"(?s)\A(?=.*<tool_call>).*<parameter="
    _FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
    _PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)

    def _read_calls(self, block: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, Any]]:
        if (function := self._FUNCTION.fullmatch(block)) is None:
            return
        name, body = function[1], function[2].strip()
        schemas, arguments = _property_schemas(tools[name]), {}
        while parameter := self._PARAMETER.match(body):
            arguments[parameter[1]] = self._read_value(parameter[2], schemas.get(parameter[1], {}))
            body = body[parameter.end() :]
        if not body:
            yield name, arguments

    def _read_value(self, text: str, schema: Schema) -> Any:
        if self._is_bare_string(schema):
            return text
        try:
            value = json.loads(_python_to_json(text))
        except ValueError:
            return text
        return text if schema.get("type") == "string" and not isinstance(value, str) else value

    def _call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        parts = [literal(f"<function={tool.name}>\n")]
        for name, schema, is_required in _named_parameters(tool):
            head = literal(f"<parameter={name}>\n")
            parameter = lark.rule(f'{head} {self._value_grammar(lark, schema, tool.strict)} "\\n"')
            parts.append(parameter if is_required else f"{parameter}?")
        return " ".join([*parts, literal("</function>")])

    def _value_grammar(self, lark: LarkBuilder, schema: Schema, strict: bool) -> str:
        """Returns the expression for a value and its closing tag."""
        if not self._is_bare_string(schema):
            return f'{lark.json(schema, strict=strict)} "\\n</parameter>"'
        if isinstance(choices := schema.get("enum"), list):
            return lark.choices([f"{choice}\n</parameter>" for choice in choices])
        return lark.text_through("</parameter>")

    @staticmethod
    def _is_bare_string(schema: Schema) -> bool:
        """Whether a value goes without quotes. A grammar can check a pattern or a length only in JSON."""
        needs_json = {"pattern", "format", "minLength", "maxLength", "const"}
        return schema.get("type") == "string" and needs_json.isdisjoint(schema)


class PythonicFormat(ToolFormat):
    """`<|tool_call_start|>[f(x=1), g()]<|tool_call_end|>`: LFM2."""

    signature = r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \["
    opener = "<|tool_call_start|>"
    closer = "<|tool_call_end|>"

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        call = lark.any_of(self._call_grammar(lark, tool) for tool in tools)
        calls = f'{call} ("," " " {call})*' if parallel else call
        return f'"[" {calls} "]" {lark.marker(self.closer)}'

    def _read_calls(self, block: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, Any]]:
        for call in json.loads(_python_to_json(block), strict=False):
            yield call["name"], call["arguments"]

    def _call_grammar(self, lark: LarkBuilder, tool: Tool) -> str:
        # From the last parameter back: the arguments from here on, as the first written and after others.
        as_first = as_later = '""'
        for name, schema, is_required in reversed(_named_parameters(tool)):
            onward = lark.rule(f"{literal(name + '=')} {lark.json(schema, strict=tool.strict)} {as_later}")
            as_first = onward if is_required else lark.any_of([onward, as_first])
            as_later = lark.any_of([f'"," " " {onward}', *([] if is_required else [as_later])])
        return f'{literal(tool.name + "(")} {as_first} ")"'


def detect_tool_format(template: str) -> ToolFormat | None:
    """Returns the form of tool calls that a chat template's source asks for, if it takes tools at all."""
    if not re.search(r"\btools\b", template):
        return None
    formats = (XmlFormat(), HermesFormat(), PythonicFormat(), LlamaFormat())
    return next((each for each in formats if re.search(each.signature, template)), None)


def _property_schemas(tool: Tool) -> dict[str, Schema]:
    properties = tool.parameters.get("properties", {})
    return {name: schema if isinstance(schema, dict) else {} for name, schema in properties.items()}


def _named_parameters(tool: Tool) -> list[tuple[str, Schema, bool]]:
    """Returns each parameter's name, its schema made self-contained, and whether it is required."""
    if combinators := {"$ref", "allOf", "anyOf", "oneOf"} & set(tool.parameters):
        raise ValueError(
            f"this model needs the parameters of {tool.name} as properties, not {min(combinators)}"
        )
    definitions = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    required = dict.fromkeys(tool.parameters.get("required", ()))
    schemas = _property_schemas(tool)
    schemas |= {name: {} for name in required if name not in schemas}
    return [
        (name, {**definitions, **schema} if '"$ref"' in json.dumps(schema) else schema, name in required)
        for name, schema in schemas.items()
    ]


_PYTHON_TOKEN = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|(?P<word>[\w.$-]++)\s*+(?P<sign>[(=])?|\)""",
    re.DOTALL,
)
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _python_to_json(source: str) -> str:
    """Rewrites Python literals as JSON, and `f(x=1)` as `{"name": "f", "arguments": {"x": 1}}`.

    Python's own parser would refuse names such as `get-weather` and `from`, and misread JSON's escapes.
    """

    def escape(found: re.Match[str]) -> str:
        text = found[0]
        return text if text[1:] and text[1] in '"\\/bfnrtu' else json.dumps(text.replace("\\'", "'"))[1:-1]

    def rewrite(token: re.Match[str]) -> str:
        if string := token["string"]:
            return '"' + re.sub(r'\\.|"', escape, string[1:-1]) + '"'
        if (word := token["word"]) is None:
            return "}}"
        if token["sign"] == "(":
            return f'{{"name": "{word}", "arguments": {{'
        return f'"{word}":' if token["sign"] else _JSON_WORDS.get(word, word)

    return _PYTHON_TOKEN.sub(rewrite, source)
