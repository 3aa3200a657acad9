"""OpenAI's request bodies, and the Engine calls that they stand for."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mlx_engine.engine import Engine
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.request import OPTION_NAMES
from mlx_engine.response import Response
from mlx_engine.server.errors import ApiError

MAX_CHOICES = 16
Start = Callable[[], Response]
_gbnf = lru_cache(maxsize=32)(Grammar.gbnf)


class Body(BaseModel):
    """An unknown parameter is refused by name, since it might have changed the output."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_the_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # -1 is how other servers' clients say "no limit".
        lifted = {"top_k": 0, "max_tokens": None}
        given = given | {key: value for key, value in lifted.items() if given.get(key) == -1}
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class TemplateOptions(Body):
    enable_thinking: bool | None = None


class Generating(Body):
    """The engine checks the options' ranges."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    grammar: str = ""
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These change no output.
    user: str = ""
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    cache_prompt: bool = True

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in OPTION_NAMES}
        form = self.response_format
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise _refusal("response_format", 'json_schema goes with the type "json_schema", and only with it.')
        if form.type != "text":
            options["schema"] = form.json_schema.schema_ if form.json_schema else {"type": "object"}
        return options | {"grammar": _gbnf(self.grammar) if self.grammar else None}

    def _choices(self, call: Callable[..., Response], prompt: Any, options: dict[str, Any]) -> list[Start]:
        seeds = [self.seed if self.seed is None or n == 0 else (self.seed + n) % 2**64 for n in range(self.n)]
        return [partial(call, prompt, **options | {"seed": seed}) for seed in seeds]


class ChatRequest(Generating):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    modalities: list[Literal["text"]] = []
    prediction: dict[str, Any] = {}  # a hint for speed

    def starts(self, engine: Engine) -> list[Start]:
        if self.top_logprobs and not self.logprobs:
            raise _refusal("top_logprobs", "It needs logprobs to be true.")
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise _refusal("max_completion_tokens", "It differs from max_tokens. Send one of the two.")
        thinking = self.chat_template_kwargs.enable_thinking
        if self.reasoning_effort and thinking:
            raise _refusal("reasoning_effort", "It contradicts enable_thinking. Send one of the two.")
        options = self._options() | {
            "max_tokens": next(iter(limits), None),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "thinking": False if self.reasoning_effort else thinking,
        }
        return self._choices(engine.chat, self.messages, options)


class CompletionRequest(Generating):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def starts(self, engine: Engine) -> list[Start]:
        is_many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = self.prompt if is_many else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise _refusal("prompt", f"Prompts times n is over the limit of {MAX_CHOICES}.")
        options = self._options()
        return [start for prompt in prompts for start in self._choices(engine.complete, prompt, options)]


class TokenizeRequest(Body):
    model: str = ""
    content: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None

    def tokens(self, engine: Engine) -> list[int]:
        if [self.content, self.prompt, self.messages].count(None) != 2:
            raise _refusal("content", "Send one of content (plain text), prompt (a raw prompt) or messages.")
        if self.content is not None:
            return engine.tokenizer.encode(self.content)
        if self.prompt is not None:
            return engine.tokenizer.encode_raw(self.prompt)
        return engine.tokenizer.encode_chat(self.messages or [])


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Annotated[list[int], Field(max_length=2**20)]


def _refusal(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param)
