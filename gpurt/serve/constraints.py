"""Turns a request's response format, guided decoding and tool choice into one grammar."""

from collections.abc import Sequence

from gpurt.llm.lark import LarkBuilder
from gpurt.llm.tools import Tool, ToolFormat
from gpurt.serve.chat_parser import THINK_CLOSER, THINK_OPENER, Reasoning
from gpurt.serve.protocol import ChatParams, GenerationParams

_BLANK_LINES = r"/\n{1,2}/?"


def content_grammar(lark: LarkBuilder, params: GenerationParams) -> str | None:
    """Returns the expression for the text that the request allows, or None if it allows any."""
    form, structured = params.response_format, params.structured_outputs
    schemas = [
        {"type": "object"} if form.type == "json_object" else None,
        form.json_schema.definition if form.json_schema else None,
        structured.json_schema,
        params.guided_json,
    ]
    constraints = [lark.json(schema) for schema in schemas if schema is not None]
    constraints += [lark.regex(each) for each in (structured.regex, params.guided_regex) if each is not None]
    constraints += [
        lark.choices(each) for each in (structured.choice, params.guided_choice) if each is not None
    ]
    if len(constraints) > 1:
        raise ValueError("a request takes only one response format, schema, regex or list of choices")
    return constraints[0] if constraints else None


def tools_grammar(
    lark: LarkBuilder, params: ChatParams, tool_format: ToolFormat, tools: Sequence[Tool], content: str | None
) -> str | None:
    """Returns the expression for a reply that may or must call `tools`, or None if nothing is enforced."""
    is_optional = params.tool_choice == "auto"
    if is_optional and not content and params.parallel_tool_calls and not any(tool.strict for tool in tools):
        return None
    is_parallel = params.parallel_tool_calls and isinstance(params.tool_choice, str)
    opener, calls = tool_format.opener, tool_format.grammar(lark, tools, is_parallel)
    only_calls = f"{lark.marker(opener)} {calls}"
    if not is_optional:
        return only_calls
    if content:
        return lark.any_of([content, only_calls])
    if not opener:
        return lark.any_of([lark.regex(r"(?s)[^{\s].*"), calls])
    return lark.any_of([lark.text_without(opener), f"{lark.text_through(opener)} {calls}"])


def after_reasoning(lark: LarkBuilder, answer: str, reasoning: Reasoning) -> str:
    """Returns the expression for `answer`, after the free thoughts that the prompt allows."""
    if reasoning is Reasoning.OFF:
        return answer
    thoughts = f"{lark.text_through(THINK_CLOSER)} {_BLANK_LINES}"
    if reasoning is Reasoning.OPEN:
        return f"{thoughts} {answer}"
    return f"({lark.marker(THINK_OPENER)} {thoughts})? {answer}"
