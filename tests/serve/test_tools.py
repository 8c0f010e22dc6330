"""Tool calls and reasoning through the `openai` package, from models that recite each family's form."""

import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.llm.checkpoints import END
from tests.serve.process import HELLO, serving
from tests.serve.scripted import CLOCK, FAMILIES, WEATHER, scripted_tokenizer, write_scripted_model

OSLO = ("get_weather", {"city": "Oslo", "days": 2})
ROME = ("get_weather", {"city": "Rome"})
ONLY_HERMES = pytest.mark.parametrize("family", ["hermes"], indirect=True)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    with serving(write_scripted_model(tmp_path_factory.mktemp("tools") / "model", FAMILIES[family])) as s:
        yield s


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def streamed(server, **params):
    """Returns the choice as the client's own accumulator builds it from chunks."""
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **params) as stream:
        return stream.get_final_completion().choices[0]


def test_a_call_and_its_result(server, family):
    reply = server.chat(tools=[CLOCK, WEATHER], temperature=0)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    expected = [OSLO, ROME] if family == "pythonic" else [OSLO]
    for choice in (reply.choices[0], streamed(server, tools=[CLOCK, WEATHER], temperature=0)):
        assert (calls_of(choice), choice.finish_reason) == (expected, "tool_calls")
        assert (choice.message.content or "") in ("", "Let me look.")

        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "<|end|>"}
        usage = server.chat([*HELLO, choice.message, result], tools=[CLOCK, WEATHER], max_tokens=1).usage
        # The template writes each call's city. Four special tokens frame the two new turns.
        cities = "".join(arguments["city"] for _, arguments in expected)
        added = (
            scripted_tokenizer(FAMILIES[family])
            .encode(f"assistant:{choice.message.content or ''}{cities}")
            .ids
        )
        assert usage.prompt_tokens - reply.usage.prompt_tokens == len(added) + len("tool:<|end|>") + 4


def test_a_required_or_named_tool_is_enforced(server):
    params = {"tools": [WEATHER, CLOCK], "n": 4, "seed": 0, "max_tokens": 500, "logit_bias": {str(END): 100}}
    params["extra_body"] = {"chat_template_kwargs": {"prefill": "</think>"}}  # which leaves the script
    schemas = {"get_weather": WEATHER["function"]["parameters"], "clock": {"const": {}}}
    for choice in server.chat(**params, tool_choice="required", parallel_tool_calls=False).choices:
        ((name, arguments),) = calls_of(choice)
        jsonschema.validate(arguments, schemas[name])
    for choice in server.chat(**params, tool_choice=CLOCK).choices:
        assert (calls_of(choice), choice.finish_reason) == ([("clock", {})], "tool_calls")


def test_a_strict_tool_gets_only_arguments_that_fit(server, family):
    only_rome = {"type": "object", "properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    function = {
        "name": "get_weather",
        "strict": True,
        "parameters": only_rome | {"additionalProperties": False},
    }
    bias = {str(END): 5, "90": 20}  # "{", with which a call without markers starts
    reply = server.chat(
        tools=[{"type": "function", "function": function}],
        temperature=0,
        logit_bias=bias,
        parallel_tool_calls=family != "pythonic",
        max_tokens=300,
    )
    assert calls_of(reply.choices[0]) == [ROME]


def test_a_call_that_is_not_allowed_or_is_cut_short_is_content(server):
    (choice,) = server.chat(tools=[WEATHER], tool_choice="none", temperature=0).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert "get_weather" in choice.message.content
    length = server.chat(tools=[WEATHER], temperature=0).usage.completion_tokens
    (choice,) = server.chat(tools=[WEATHER], temperature=0, stop="Oslo", max_tokens=length).choices
    assert choice.message.tool_calls is None and "get_weather" in choice.message.content


@ONLY_HERMES
def test_messages_on_which_the_template_fails_are_a_bad_request(server):
    with pytest.raises(openai.BadRequestError, match="the chat template failed"):
        server.chat(extra_body={"chat_template_kwargs": {"prefill": 1}})


@ONLY_HERMES
def test_reasoning(server):
    for prefill in ("", "<think>"):
        params = {
            "tools": [WEATHER],
            "temperature": 0,
            "extra_body": {"chat_template_kwargs": {"prefill": prefill}},
        }
        for message in (server.chat(**params).choices[0].message, streamed(server, **params).message):
            assert (message.reasoning_content, message.content) == ("It may rain.", "Let me look.")


@ONLY_HERMES
def test_a_constraint_starts_after_the_reasoning(server):
    for prefill in ("", "<think>"):
        extra = {"guided_choice": ["yes", "no"], "chat_template_kwargs": {"prefill": prefill}}
        message = server.chat(temperature=0, extra_body=extra).choices[0].message
        assert message.reasoning_content == "It may rain." and message.content in ("yes", "no")


@ONLY_HERMES
def test_a_response_format_leaves_the_tools_callable(server):
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": 1}}}
    params = {"tools": [WEATHER], "response_format": schema, "temperature": 0, "parallel_tool_calls": False}
    opener = str(END + 1 + FAMILIES["hermes"].script.index("<tool_call>"))
    assert calls_of(server.chat(**params, logit_bias={opener: 20}).choices[0])[0][0] == "get_weather"
    assert server.chat(**params, logit_bias={opener: -20}).choices[0].message.content == "1"
