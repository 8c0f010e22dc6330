"""`/v1/chat/completions`: from its parameters to engine requests, and from their text to its choices."""

import secrets
from typing import Any

from gpurt.llm import Model, Request, TokenLogprobs
from gpurt.llm.lark import LarkBuilder
from gpurt.llm.tools import Tool, ToolCall, detect_tool_format
from gpurt.serve import constraints
from gpurt.serve.chat_parser import THINK_CLOSER, THINK_OPENER, ChatParser, Reasoning
from gpurt.serve.choices import Choice, finite_logprob, token_text
from gpurt.serve.errors import ApiError
from gpurt.serve.protocol import ChatParams, ToolParam

_TAIL_TOKENS = 16  # enough to hold a marker and the whitespace after it, at a byte a token


class ChatApi:
    """The chat route's side of `GenerationEndpoint`."""

    params_type = ChatParams
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: Model) -> None:
        self._model = model
        template, tool_template = model.tokenizer.template, model.tokenizer.tool_template
        self._tool_format = detect_tool_format(tool_template.source) if tool_template else None
        self._can_reason = template is not None and "think>" in template.source

    def count_choices(self, params: ChatParams) -> int:
        return params.n

    def prepare(self, params: ChatParams) -> list[Choice]:
        """Renders and tokenizes the chat, and compiles its grammar. It runs in a worker thread."""
        tools = self._callable_tools(params)
        tool_format = self._tool_format if tools else None
        markers = [THINK_OPENER, THINK_CLOSER] if self._can_reason else []
        markers += [tool_format.opener, tool_format.closer] if tool_format else []
        messages = [message.for_template() for message in params.messages]
        options = params.reply_options()
        options["tools"] = [tool.for_template() for tool in params.tools] if tools else None
        options["keep_special_tokens"] = [marker for marker in markers if marker]

        lark = LarkBuilder(self._model.tokenizer.added_tokens)
        answer = constraints.content_grammar(lark, params)
        if tool_format:
            answer = constraints.tools_grammar(lark, params, tool_format, tools, answer)
        if answer and self._can_reason:  # the grammar depends on how the prompt ends
            prompt = self._model.tokenizer.encode_chat(messages, options["tools"], options["template_args"])
            answer = constraints.after_reasoning(lark, answer, self._reasoning_after(prompt))
        options["grammar"] = answer and lark.build(answer)
        first = self._model.prepare(messages, **options)
        reasoning = self._reasoning_after(first.reply.prompt_tokens) if self._can_reason else Reasoning.OFF
        return [
            ChatChoice(index, request, self._model, ChatParser(reasoning, tool_format, tools))
            for index, request in enumerate([first, *map(first.fork, range(1, params.n))])
        ]

    def _callable_tools(self, params: ChatParams) -> list[Tool]:
        """Returns the tools that `tool_choice` leaves the model."""
        functions = [tool.function for tool in params.tools]
        tools = {each.name: Tool(each.name, each.parameters, each.strict) for each in functions}
        if len(tools) < len(functions):
            raise ApiError(400, "two tools have the same name", param="tools")
        choice = params.tool_choice
        if choice == "none" or (choice == "auto" and not tools):
            return []
        if not tools or (isinstance(choice, ToolParam) and choice.function.name not in tools):
            raise ApiError(400, "tool_choice asks for a tool that is not in tools", param="tool_choice")
        if self._tool_format is None:
            message = (
                "this model's chat template takes no tools, or calls them in a form that gpurt cannot parse"
            )
            raise ApiError(400, message, code="unsupported_parameter", param="tools")
        return [tools[choice.function.name]] if isinstance(choice, ToolParam) else list(tools.values())

    def _reasoning_after(self, prompt: list[int]) -> Reasoning:
        """Returns whether the prompt ends by opening or closing the `<think>` block."""
        tail = b"".join(map(self._model.token_bytes, prompt[-_TAIL_TOKENS:])).rstrip()
        if tail.endswith(THINK_OPENER.encode()):
            return Reasoning.OPEN
        return Reasoning.OFF if tail.endswith(THINK_CLOSER.encode()) else Reasoning.OPTIONAL


class ChatChoice(Choice):
    """A choice whose text is parsed into an assistant's message."""

    def __init__(self, index: int, request: Request, model: Model, parser: ChatParser) -> None:
        super().__init__(index, request)
        self._model = model
        self._parser = parser
        self._has_begun = False
        self._call_count = 0

    def _format(self, text: str, logprobs: list[TokenLogprobs], as_chunk: bool) -> dict[str, Any] | None:
        parts = self._parser.push(text, is_final=self.finish_reason is not None)
        message: dict[str, Any] = {}
        if not self._has_begun:
            self._has_begun = True
            message = {"role": "assistant", "content": None if parts.calls else ""}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.content:
            message["content"] = parts.content
        if parts.calls:
            message["tool_calls"] = [self._format_call(call, as_chunk) for call in parts.calls]
        if not (message or logprobs or self.finish_reason):
            return None
        ended_with_calls = self._call_count and self.finish_reason == "stop"
        return {
            "index": self.index,
            "delta" if as_chunk else "message": message,
            "logprobs": {"content": list(map(self._format_logprobs, logprobs))} if logprobs else None,
            "finish_reason": "tool_calls" if ended_with_calls else self.finish_reason,
        }

    def _format_call(self, call: ToolCall, as_chunk: bool) -> dict[str, Any]:
        position = {"index": self._call_count} if as_chunk else {}
        self._call_count += 1
        function = {"name": call.name, "arguments": call.arguments}
        return {**position, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def _format_logprobs(self, chosen: TokenLogprobs) -> dict[str, Any]:
        top = [self._format_token(token, logprob) for token, logprob in chosen.top]
        return self._format_token(chosen.token, chosen.logprob) | {"top_logprobs": top}

    def _format_token(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._model.token_bytes(token)
        return {"token": token_text(spelling), "logprob": finite_logprob(logprob), "bytes": list(spelling)}
