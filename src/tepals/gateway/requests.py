"""The schemas of request bodies. A parameter that is not declared here is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tepals.core.sanitize import one_line
from tepals.gateway import config
from tepals.gateway.errors import ApiError

Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopLogprobs = Annotated[int, Field(strict=True, ge=0, le=config.MAX_TOP_LOGPROBS)]
Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]
Stops = Annotated[
    list[Annotated[str, Field(max_length=config.MAX_STOP_LENGTH)]],
    Field(max_length=config.MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Body(BaseModel):
    """A strict JSON object, in which null means absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def parse(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors()[0]
        param = one_line(
            "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:], 200
        )
        if error["type"] == "extra_forbidden":
            raise ApiError(f"This gateway cannot honour {param}. Leave it out", param, code="unsupported_parameter")
        raise ApiError(f"{param or 'The body'}: {error['msg']}", param or None)


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False
    include_route: bool = False  # a Tepals extension


class GenerationRequest(Body):
    """The parameters that chat completions and completions have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=config.MAX_CHOICES)] = 1
    stop: Stops = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    user: str | None = None  # accepted and ignored


class CompletionRequest(GenerationRequest):
    prompt: Any = ""  # `prompts` checks it, as the errors of a union would name its branches
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Count | None = None
    suffix: Literal[""] = ""

    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) == {int})

        prompts = [self.prompt] if is_one(self.prompt) else self.prompt
        if not (isinstance(prompts, list) and prompts and all(map(is_one, prompts))):
            raise ApiError("prompt must be a text, a list of token ids, or a list of either", "prompt")
        return prompts


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "high"] = "auto"


class Part(Body):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _matches_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has {self.type}, and nothing else")
        return self


class CalledFunction(Body):
    name: str
    arguments: str
    # The openai package adds this, `ToolCall.index` and `Message.parsed` to messages that it sends back.
    parsed_arguments: Any = None


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part],
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ] = []
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: tuple[()] = ()
    parsed: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        return self


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function"]
    function: Function | None = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # it is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    tools: Annotated[list[Tool], Field(max_length=config.MAX_TOOLS)] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")

    # Only the values that describe what the gateway does anyway.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"

    # Labels, which are accepted and ignored.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
