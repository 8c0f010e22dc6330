"""`/v1/completions`: from its parameters to engine requests, and from their text to its choices."""

from typing import Any

from gpurt.llm import Model, Request, TokenLogprobs
from gpurt.llm.lark import LarkBuilder
from gpurt.serve import constraints
from gpurt.serve.choices import Choice, finite_logprob, token_text
from gpurt.serve.protocol import CompletionParams


class CompletionApi:
    """The text completion route's side of `GenerationEndpoint`."""

    params_type = CompletionParams
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def __init__(self, model: Model) -> None:
        self._model = model

    def count_choices(self, params: CompletionParams) -> int:
        return params.n * len(params.prompts)

    def prepare(self, params: CompletionParams) -> list[Choice]:
        """Tokenizes the prompts, and compiles their grammar. It runs in a worker thread."""
        options = params.reply_options()
        lark = LarkBuilder(self._model.tokenizer.added_tokens)
        if content := constraints.content_grammar(lark, params):
            options["grammar"] = lark.build(content)
        choices: list[Choice] = []
        for prompt in params.prompts:
            first = self._model.prepare(prompt, **options)
            text = prompt if isinstance(prompt, str) else self._model.tokenizer.decode(prompt)
            for request in [first, *map(first.fork, range(1, params.n))]:
                choices.append(TextChoice(len(choices), request, self._model, text, params.echo))
        return choices


class TextChoice(Choice):
    """A choice whose text continues its prompt."""

    def __init__(self, index: int, request: Request, model: Model, prompt: str, echo: bool) -> None:
        super().__init__(index, request)
        self._model = model
        self._unsent_prompt = prompt if echo else ""
        self._offset = len(prompt)

    def _format(self, text: str, logprobs: list[TokenLogprobs], as_chunk: bool) -> dict[str, Any] | None:
        text, self._unsent_prompt = self._unsent_prompt + text, ""
        if not (text or logprobs or self.finish_reason):
            return None
        return {
            "index": self.index,
            "text": text,
            "logprobs": self._format_logprobs(logprobs) if logprobs else None,
            "finish_reason": self.finish_reason,
        }

    def _format_logprobs(self, logprobs: list[TokenLogprobs]) -> dict[str, Any]:
        token_bytes, offsets = self._model.token_bytes, []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token_bytes(each.token))  # characters begun
        return {
            "tokens": [token_text(token_bytes(each.token)) for each in logprobs],
            "token_logprobs": [finite_logprob(each.logprob) for each in logprobs],
            "top_logprobs": [
                {
                    token_text(token_bytes(token)): finite_logprob(logprob)
                    for token, logprob in [*each.top, (each.token, each.logprob)]
                }
                for each in logprobs
            ],
            "text_offset": offsets,
        }
