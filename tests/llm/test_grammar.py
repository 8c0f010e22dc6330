"""Constrained decoding on random logits, checked by `re` and jsonschema."""

import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers

from gpurt.llm.files import ModelFiles
from gpurt.llm.grammar import MAX_GRAMMAR_BYTES, GrammarCompiler
from gpurt.llm.sampler import SamplingState
from gpurt.llm.settings import ReplySettings
from gpurt.llm.tokenizer import Tokenizer
from tests.llm.checkpoints import END, START, byte_tokenizer, write_tokenizer
from tests.llm.test_sampler import Steps
from tests.support import CPU

VOCAB_SIZE, TOOL_CALL = 300, 258
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "size": {"$ref": "#/$defs/size"}},
    "required": ["name", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 40}},
}


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path)
    extended = byte_tokenizer()
    extended.add_tokens(["<tool_call>"])
    extended.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [START, END]}))
    return Tokenizer(ModelFiles(tmp_path))


def start(tokenizer, vocab_size=VOCAB_SIZE, **options):
    """Returns a sampling state and the list that it follows."""
    settings, tokens = ReplySettings(temperature=1, seed=0, **options), []
    return SamplingState(settings, tokens, GrammarCompiler(tokenizer, vocab_size).compile(settings)), tokens


def replies(tokenizer, count=12, vocab_size=VOCAB_SIZE, **options):
    """Yields replies whose tokens are drawn evenly from those that are allowed, without their EOS."""
    grammar = start(tokenizer, vocab_size, **options)[0].grammar
    steps = Steps(CPU, np.zeros((1, vocab_size), np.float32))
    for seed in range(count):
        tokens = []
        state = SamplingState(ReplySettings(temperature=1, seed=seed), tokens, grammar.copy())
        while (token := steps.run([state])[0]) not in (START, END):
            assert token >= 0, state.failure()
            tokens.append(token)
        yield tokens


def test_replies_follow_a_schema(tokenizer):
    for reply in replies(tokenizer, 4, json_schema=SCHEMA):
        jsonschema.validate(json.loads(tokenizer.decode(reply)), SCHEMA)


@pytest.mark.parametrize("pattern", [r"\d{2}/[a-cé]+\n", "^(yes|no)$", ""])
@pytest.mark.parametrize("vocab_size", [END + 1, VOCAB_SIZE])
def test_replies_match_a_regex(tokenizer, pattern, vocab_size):
    for reply in replies(tokenizer, 4, vocab_size, regex=pattern):
        assert re.fullmatch(pattern, tokenizer.decode(reply), re.ASCII)


def test_choices_are_plain_text(tokenizer):
    choices = ['"a" | "b"', "\\é😀\n\x7f", "<|end|>", "x<tool_call>", ""]
    assert {tokenizer.decode(reply) for reply in replies(tokenizer, 30, choices=choices)} == set(choices)


@pytest.mark.parametrize("spelling", ["<tool_call>", f"<[{TOOL_CALL}]>"])
def test_a_lark_grammar_names_added_tokens(tokenizer, spelling):
    (reply,) = replies(tokenizer, 1, grammar=f'start: {spelling} body\nbody: %json {{"const": 12}}')
    assert reply == [TOOL_CALL, *tokenizer.encode("12")]


def test_drafts_are_checked_and_leave_no_trace(tokenizer):
    state, tokens = start(tokenizer, regex="abcd")
    a, b, c, d, x = tokenizer.encode("abcdx")
    steps = Steps(CPU, np.zeros((4, VOCAB_SIZE), np.float32))
    assert state.allowed_drafts([a, b, x, d]) == [a, b]
    assert steps.run([state], [0, 1, 2, 3], [[a, x, c]])[:2] == [a, b]
    tokens.append(a)
    *chosen, last = steps.run([state], [0, 1, 2, 3], [[b, c, d]])
    assert chosen == [b, c, d]
    assert last in (START, END)


def test_a_matcher_that_fails_takes_only_its_request(tokenizer):
    (failing, tokens), (other, _) = start(tokenizer, regex="ab"), start(tokenizer, regex="ab")
    tokens += tokenizer.encode("x")
    steps = Steps(CPU, np.zeros((2, VOCAB_SIZE), np.float32))
    assert steps.run([failing, other]) == [-1, *tokenizer.encode("a")]
    with pytest.raises(ValueError, match="grammar cannot continue"):
        raise failing.failure()


def test_a_grammar_that_needs_a_token_beyond_the_logits_fails_its_request(tokenizer):
    state, _ = start(tokenizer, END + 1, grammar="start: <tool_call>")
    assert Steps(CPU, np.zeros((1, END + 1), np.float32)).run([state]) == [-1]
    assert isinstance(state.failure(), ValueError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema cannot be compiled: failed .*text$"),
        ({"json_schema": {"$ref": "#"}}, "no text can match it"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"const": {1}}}, "not a JSON object"),
        ({"json_schema": {"const": "x" * MAX_GRAMMAR_BYTES}}, f"the limit is {MAX_GRAMMAR_BYTES}"),
        ({"regex": "(a"}, "(?s)regex cannot be compiled.*unclosed group"),
        ({"choices": ["\ud800"]}, "Unicode"),
        ({"grammar": "start: missing"}, r"at 1\(8\).*missing"),
        ({"grammar": "start: start"}, "grammar cannot be compiled"),
    ],
)
def test_a_bad_constraint_names_its_cause(tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        start(tokenizer, **options)


def test_a_tokenizer_without_bytes_is_refused(tmp_path):
    bare = byte_tokenizer()
    bare.decoder = tokenizers.decoders.Metaspace()
    bare.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": END}))
    with pytest.raises(ValueError, match="this model's tokenizer"):
        start(Tokenizer(ModelFiles(tmp_path)), regex="a")


def test_a_reference_outside_the_schema_is_not_followed(tokenizer, tmp_path):
    (tmp_path / "other.json").write_text('{"type": "null"}')
    with pytest.raises(ValueError, match="does not fetch"):
        start(tokenizer, json_schema={"$ref": (tmp_path / "other.json").as_uri()})


def test_a_long_chain_of_rules_does_not_overflow_the_stack(tokenizer):
    names = [f"r{np.base_repr(index, 36).lower()}" for index in range(13_000)]
    rules = "".join(f"{a}:{b}\n" for a, b in zip(["start", *names], [*names, '"a"'], strict=True))
    assert list(replies(tokenizer, 1, grammar=rules)) == [tokenizer.encode("a")]
