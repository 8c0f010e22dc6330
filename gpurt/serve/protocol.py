"""The request bodies of OpenAI's API that gpurt supports. Any other parameter is refused."""

from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Json, Tag, field_validator, model_validator

from gpurt.llm.settings import MAX_LOGPROBS, ReplyOptions
from gpurt.serve import limits

Count = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
LogitBias = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]
TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]
JsonObject = dict[str, Any]

# A union picks its member by the value's form, so that an error is about the one that the client meant.
_SINGLE, _LIST, _OBJECT = Tag("[single]"), Tag("[list]"), Tag("[object]")
_IS_LIST = Discriminator(lambda value: (_LIST if isinstance(value, list) else _SINGLE).tag)
_IS_OBJECT = Discriminator(lambda value: (_OBJECT if isinstance(value, dict) else _SINGLE).tag)
_IS_PROMPT_LIST = Discriminator(
    lambda value: (
        (_LIST if isinstance(value, list) and value and not isinstance(value[0], int) else _SINGLE).tag
    )
)
StopList = Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS), _LIST]
Prompt = Annotated[Annotated[str, _SINGLE] | Annotated[TokenIds, _LIST], _IS_LIST]
PromptList = Annotated[list[Prompt], Field(max_length=limits.MAX_CHOICES), _LIST]
ToolMode = Annotated[Literal["none", "auto", "required"], _SINGLE]


class ApiObject(BaseModel):
    """A JSON object of a request, in which null means the default."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        try:
            value = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ValueError(f"the body is not valid JSON: {error}") from None
        return cls.model_validate(value)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class StreamOptions(ApiObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(ApiObject):
    """The `json_schema` of a response format."""

    name: str = ""
    description: str = ""
    definition: JsonObject = Field(alias="schema")
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(ApiObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StructuredOutputs(ApiObject):
    """vLLM's newer spelling of the `guided_` parameters."""

    json_schema: JsonObject | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None


class GenerationParams(ApiObject):
    """The parameters that chat and text completions share."""

    model: str | None = None
    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    stop: Annotated[Annotated[StopString, _SINGLE] | StopList, _IS_LIST] = []
    seed: int | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: LogitBias = Field({}, max_length=limits.MAX_LOGIT_BIASES)
    response_format: ResponseFormat = ResponseFormat()
    user: str | None = None  # a label, with no bearing on the reply

    # vLLM's extensions
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    ignore_eos: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def reply_options(self) -> ReplyOptions:
        """Returns the options of `Model.prepare` that these parameters stand for."""
        top_k = self.top_k if self.top_k > 0 else None
        return ReplyOptions(
            max_tokens=self.max_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            seed=None if self.seed is None else self.seed % 2**63,
            temperature=self.temperature,
            top_k=top_k if self.top_p else 1,  # a top_p of 0 keeps the likeliest token
            top_p=self.top_p or 1.0,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
        )


class CompletionParams(GenerationParams):
    prompt: Annotated[Annotated[Prompt, _SINGLE] | PromptList, _IS_PROMPT_LIST]
    max_tokens: Count | None = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    def reply_options(self) -> ReplyOptions:
        if self.echo and self.logprobs is not None:
            raise ValueError("echo cannot go with logprobs: the prompt's log-probabilities are not computed")
        return super().reply_options() | {"logprobs": self.logprobs}


class FunctionCallParam(ApiObject):
    model_config = ConfigDict(extra="ignore")  # clients send back the fields that they add to a reply

    name: str
    arguments: Json[JsonObject]  # templates take an object, not its text

    @field_validator("arguments", mode="before")
    @classmethod
    def _allow_empty(cls, value: object) -> object:
        return "{}" if value == "" else value


class ToolCallParam(ApiObject):
    """A call in an earlier message of the assistant."""

    model_config = ConfigDict(extra="ignore")

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCallParam


class MessageParam(ApiObject):
    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallParam] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        if not all(
            isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str)
            for p in content
        ):
            raise ValueError("only parts of type text are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> JsonObject:
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        return message | {"role": "system" if self.role == "developer" else self.role}


class FunctionParam(ApiObject):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _check_shape(cls, schema: JsonObject) -> JsonObject:
        required = schema.get("required", [])
        lists_names = isinstance(required, list) and all(isinstance(name, str) for name in required)
        is_object = schema.get("type", "object") == "object" and isinstance(
            schema.get("properties", {}), dict
        )
        if not (is_object and lists_names):
            raise ValueError("this must be the JSON schema of an object")
        return schema


class ToolParam(ApiObject):
    """An entry of `tools`, or the `tool_choice` that names one."""

    type: Literal["function"]
    function: FunctionParam

    def for_template(self) -> JsonObject:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


class ChatParams(GenerationParams):
    messages: list[MessageParam] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[ToolParam] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[ToolMode | Annotated[ToolParam, _OBJECT], _IS_OBJECT] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}

    # Labels, and settings at the one value that describes this server.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] = False
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    service_tier: Literal["auto", "default"] = "auto"

    def reply_options(self) -> ReplyOptions:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return super().reply_options() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "template_args": self.chat_template_kwargs,
        }
