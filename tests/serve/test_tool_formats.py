"""The parsers and grammars of tool calls, with no model."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from gpurt.llm.lark import LarkBuilder
from gpurt.llm.tools import HermesFormat, LlamaFormat, PythonicFormat, Tool, XmlFormat, detect_tool_format
from gpurt.serve.chat_parser import ChatParser, Reasoning
from tests.llm.checkpoints import END, TEMPLATE, byte_tokenizer
from tests.serve.scripted import FAMILIES, chat_template

FORMATS = {"hermes": HermesFormat(), "llama": LlamaFormat(), "xml": XmlFormat(), "pythonic": PythonicFormat()}
SCHEMA = {
    "type": "object",
    "properties": {
        "flag": {"type": "boolean"},
        "text": {"type": "string"},
        "from": {"$ref": "#/$defs/Point"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "unit": {"type": "string", "enum": ["1", "c"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    },
    "required": ["text", "code"],
    "additionalProperties": False,
    "$defs": {"Point": {"type": "array", "items": {"enum": [1, 2.5, None]}, "maxItems": 2}},
}
TOOLS = [Tool("do-it", SCHEMA, strict=True), Tool("f", {"type": "object", "additionalProperties": False})]


def parse(form, pieces, reasoning=Reasoning.OFF):
    parser = ChatParser(reasoning, FORMATS.get(form), TOOLS)
    deltas = [parser.push(piece, is_final=i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls],
    )


def parse_at_every_cut(form, text, reasoning=Reasoning.OFF):
    whole = parse(form, [text], reasoning)
    assert parse(form, [*text, ""], reasoning) == whole
    assert all(parse(form, [text[:cut], text[cut:]], reasoning) == whole for cut in range(len(text)))
    return whole


def test_the_template_decides_the_format():
    for name, family in FAMILIES.items():
        assert type(detect_tool_format(chat_template(family))) is type(FORMATS[name])
    assert detect_tool_format(TEMPLATE) is None
    assert detect_tool_format("{{ tools }}<tool_call>{{ name }}<arg_key>{{ call.arguments }}") is None


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", 'a < b \n<tool_call>\n{"name": "f", "arguments": {"x": "</tool_call>"}}\n</tool_call>\n'
         '<tool_call>{"arguments": {}, "name": "f"}', "a < b", [("f", {"x": "</tool_call>"}), ("f", {})]),
        ("llama", ' {"name": "f", "parameters": {"x": [1]}}', "", [("f", {"x": [1]})]),
        ("xml", "<tool_call>\n<function=do-it>\n<parameter=text>\n 12\n\n</parameter>\n<parameter=flag>\nTrue"
         "\n</parameter>\n<parameter=code>\n123\n</parameter>\n<parameter=note>\nit's\n</parameter>\n"
         "</function>\n</tool_call>", "",
         [("do-it", {"text": " 12\n", "flag": True, "code": "123", "note": "it's"})]),
        ("pythonic", r"""<|tool_call_start|>[do-it(from=[-1e3, None], text='it\'s "f(x=1)"\n\d'), """
         r"""f(x={"a": true, 'b': "\ud83d\ude00"})]<|tool_call_end|> Done.""", "Done.",
         [("do-it", {"from": [-1000, None], "text": "it's \"f(x=1)\"\n\\d"}),
          ("f", {"x": {"a": True, "b": "😀"}})]),
    ],
)  # fmt: skip
def test_calls_are_parsed_however_the_text_is_cut(form, text, content, calls):
    assert parse_at_every_cut(form, text) == ("", content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", 'So \n<tool_call>{"name": "f", "argu'),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        ("hermes", "<tool_call>[1]</tool_call> <tool_"),
        ("llama", '{"name": "Ada", "age": 36}'),
        ("llama", 'Try {"name": "f", "parameters": {}}'),
        ("xml", "<tool_call><function=f>stray</function></tool_call>"),
        ("pythonic", "<|tool_call_start|>[f(x=open('a'))(]<|tool_call_end|>"),
        ("pythonic", "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
    ],
)
def test_what_is_not_a_call_is_content(form, text):
    assert parse_at_every_cut(form, text) == ("", text, [])


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        (Reasoning.OPTIONAL, "\n<think>\na <tool_call>\n</think>\n\nb ", ("a <tool_call>", "b ")),
        (Reasoning.OPTIONAL, " <thin air> <think>", ("", " <thin air> <think>")),
        (Reasoning.OPTIONAL, "<think>cut sh", ("cut sh", "")),
        (Reasoning.OPEN, "\na</think>b</think>", ("a", "b</think>")),
        (Reasoning.OFF, "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_reasoning_is_split_from_content(reasoning, text, expected):
    assert parse_at_every_cut("hermes", text, reasoning) == (*expected, [])


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_whatever_the_grammar_allows_parses_to_valid_calls(form, markers_are_tokens):
    tool_format, tokenizer = FORMATS[form], byte_tokenizer()
    markers = [tool_format.opener, tool_format.closer] if markers_are_tokens and tool_format.opener else []
    tokenizer.add_tokens(markers)
    lark = LarkBuilder({marker: tokenizer.token_to_id(marker) for marker in markers})
    grammar = lark.build(f"{lark.marker(tool_format.opener)} {tool_format.grammar(lark, TOOLS, True)}")
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=END)
    draw, seen = random.Random(0), set()
    for _ in range(30):
        matcher, tokens = llguidance.LLMatcher(vocabulary, grammar), []
        while END not in tokens:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            ending = tokenizer.encode("\n</parameter>" if form == "xml" else '"').ids
            ends_text = (
                len(allowed) > 90 and draw.random() < 0.2 and matcher.validate_tokens(ending) == len(ending)
            )
            step = ending if ends_text else [draw.choice(allowed)]
            assert step == [END] or matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        _, content, calls = parse(form, [tokenizer.decode(tokens)])
        assert calls and not content
        for name, arguments in calls:
            jsonschema.validate(arguments, next(tool.parameters for tool in TOOLS if tool.name == name))
            seen |= {name, *arguments}
    assert seen == {"do-it", "f", *SCHEMA["properties"]}
