"""`load`, and the public Engine: it checks a request, queues it and returns its Response."""

import logging
import reprlib
import secrets
import weakref
from array import array
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, Self, Unpack

from mlx_engine.chat.messages import Messages, check_messages, text_size
from mlx_engine.chat.prompt import Conversation
from mlx_engine.chat.tokenizer import Tokenizer
from mlx_engine.chat.tools import Toolbox, ToolChoice, Tools
from mlx_engine.chat.turn import ReplyForm
from mlx_engine.distributed.link import Link
from mlx_engine.errors import (
    ContextLengthError,
    InvalidRequestError,
    MemoryBudgetError,
    ModelLoadError,
    UnmappedTokenError,
    VocabularyMismatchError,
)
from mlx_engine.grammar.grammar import Grammar, Schema
from mlx_engine.grammar.matcher import TokenTable
from mlx_engine.hub import ModelFiles
from mlx_engine.model.checkpoint import Checkpoint
from mlx_engine.model.device import Device
from mlx_engine.request import OPTION_NAMES, Asked, Options, Prompt, Request, check_number, check_text_size
from mlx_engine.response.response import Response
from mlx_engine.settings import Settings, Source
from mlx_engine.stats import Stats, format_size
from mlx_engine.worker.build import Blueprint
from mlx_engine.worker.generation import Generation
from mlx_engine.worker.thread import WorkerThread

_log = logging.getLogger("mlx_engine")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    family: str
    rows: int  # of the embedding, which need not equal the tokenizer's size
    context_length: int
    eos_ids: frozenset[int]
    defaults: Mapping[str, Any]  # the sampling options that the model declares
    suppressed_ids: frozenset[int]  # tokens that it never writes
    is_borrowed: bool  # whether mlx-lm's own model runs it, in place of our decoder
    lacks: tuple[str, ...]  # of "a shared pass", "drafts" and "ranks"


class Engine:
    """A loaded model. Call it from any thread or from asyncio; requests in flight run as one batch."""

    def __init__(self, model: ModelInfo, tokenizer: Tokenizer, thread: WorkerThread, finds_branches: bool) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._thread = thread
        self._finds_branches = finds_branches
        self._close = weakref.finalize(self, thread.close)
        self._layout = thread.account.needs.layout
        self._longest = lru_cache(maxsize=1)(partial(self._layout.longest, limit=model.context_length - 1))

    @property
    def max_length(self) -> int:
        """Tokens in one prompt and reply: the context, or what the budget holds. The last needs no KV."""
        return 1 + self._longest(self._thread.account.budget)

    def chat(
        self,
        messages: Messages,
        *,
        grammar: Grammar | None = None,
        schema: Schema | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        **asked: Unpack[Asked],
    ) -> Response:
        """Replies to OpenAI-shaped messages, or to one string as the user's turn. Returns at once.

        `asked` are the options for sampling and stopping, such as max_tokens and temperature: see `Asked`.
        """
        options = self._options(asked)
        checked = check_messages(messages)
        check_text_size(text_size(checked), self.model.context_length)
        toolbox, answer = Toolbox.checked(tools, tool_choice, parallel_tool_calls), _grammar(grammar, schema)
        conversation = Conversation.checked(
            checked, toolbox, thinking, reasoning_effort, chat_template_kwargs, continue_final_message
        )
        prompter = self.tokenizer.prompter_for(conversation)
        rendered = prompter.render(conversation)
        self._check_text(rendered.text)
        prompt = prompter.encode(rendered, checked, self._finds_branches)
        self._check_length(len(prompt.ids))  # before the tools' grammar is built
        return self._submit(prompt, options, ReplyForm.of_turn(prompter.dialect, rendered.reasoning, toolbox, answer))

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        grammar: Grammar | None = None,
        schema: Schema | None = None,
        **asked: Unpack[Asked],
    ) -> Response:
        """Continues raw text, in which control tokens count as such, or ids taken as given. Returns at once."""
        options = self._options(asked)
        if isinstance(prompt, str):
            check_text_size(len(prompt.encode(errors="replace")), self.model.context_length)
            self._check_text(self.tokenizer.aliases.apply(prompt))
            ids = self.tokenizer.encode_raw(prompt) if prompt else []
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray | Mapping):
            if isinstance(prompt, Sized):
                self._check_length(len(prompt))
            ids = [self.tokenizer.vocabulary.check(token) for token in prompt]
        else:
            raise InvalidRequestError(f"The prompt must be text or a list of ids, not {reprlib.repr(prompt)}.")
        return self._submit(Prompt(ids), options, ReplyForm.plain(_grammar(grammar, schema)))

    def check_options(self, thinking: bool | None = None, reasoning_effort: str | None = None, **options: Any) -> None:
        """Raises if this model would refuse them, so that a command can say so once and at its start."""
        self._options({name: options.get(name) for name in OPTION_NAMES})
        if (thinking, reasoning_effort) != (None, None):
            hello = Conversation.checked(check_messages("Hi"), Toolbox(), thinking, reasoning_effort, None, None)
            self.tokenizer.prompter.render(hello)

    def stats(self) -> Stats:
        return self._thread.stats()

    def close(self) -> None:
        """Frees the model. Replies that have not ended raise EngineError to their readers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _options(self, asked: Mapping[str, Any]) -> Options:
        if unknown := asked.keys() - OPTION_NAMES:
            raise TypeError(f"There is no option {min(unknown)!r}. The sampling options are {', '.join(OPTION_NAMES)}.")
        options = Options.checked(asked, self.model.defaults)
        self._check_rows([self.tokenizer.vocabulary.check(token) for token in options.logit_bias])
        if raised := [token for token in self.model.suppressed_ids if options.logit_bias.get(token, 0) > 0]:
            raise InvalidRequestError(f"logit_bias raises the id {raised[0]}, which this model never writes.")
        return options

    def _submit(self, prompt: Prompt, options: Options, form: ReplyForm) -> Response:
        length = len(prompt.ids)
        self._check_length(length)
        self._check_rows(prompt.ids)
        max_length = min(self.max_length, length + (options.max_tokens or self.max_length))
        seed = secrets.randbits(64) if options.seed is None else options.seed
        request = Request(replace(prompt, ids=array("i", prompt.ids)), options, max_length, seed)
        matcher = form.grammar.compile(self._token_table) if form.grammar else None
        generation = Generation(request, self.tokenizer, self.model.eos_ids, form, matcher)
        self._thread.submit(generation)
        # Through this bound method, a Response keeps its engine from being collected and closed.
        return Response(
            request, generation.channel, partial(self._cancel, generation), form.answer.parse if form.answer else None
        )

    @cached_property
    def _token_table(self) -> TokenTable:
        return TokenTable.of_model(self.tokenizer, self.model.rows, self.model.eos_ids, self.model.suppressed_ids)

    def _cancel(self, generation: Generation) -> None:
        self._thread.cancel(generation)

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidRequestError("The prompt is empty. Give some text or at least one id.")
        if length >= self.model.context_length:
            raise ContextLengthError(
                f"The prompt has {length} tokens, which leaves no room for a reply in a context of "
                f"{self.model.context_length}. Shorten it."
            )
        if length >= self.max_length:
            needed, budget = self._layout.least_size(length), self.stats().kv_budget
            raise MemoryBudgetError(
                f"The prompt's {length} tokens need {needed} bytes ({format_size(needed)}) of KV, and the "
                f"budget is {budget} bytes ({format_size(budget)}). Shorten it{self._thread.account.advice(needed)}."
            )

    def _check_text(self, text: str) -> None:
        if self.tokenizer.exceeds(text, self.model.context_length):
            raise ContextLengthError(
                f"The prompt has more tokens than a context of {self.model.context_length} holds. Shorten it."
            )

    def _check_rows(self, ids: Sequence[int]) -> None:
        # An embedding look-up out of range gives garbage, not an error.
        if ids and (highest := max(ids)) >= self.model.rows:
            raise UnmappedTokenError(
                f"The id {highest} ({self.tokenizer.id_to_token(highest)}) is past the model's "
                f"{self.model.rows} rows. Leave that token out."
            )


def load(
    model: Source | None = None,
    *,
    revision: str | None = None,
    tokenizer: Source | Tokenizer | None = None,
    chat_template: Source | None = None,
    quantize: int | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    context_length: int | None = None,
    kv_budget: int | str | None = None,
    prefix_budget: int | str | None = None,
    max_running: int = Settings.max_running,
    prefix_cache: bool = Settings.prefix_cache,
    speculate: bool = Settings.speculate,
    draft_model: Source | None = None,
    wire_memory: bool = Settings.wire_memory,
) -> Engine:
    """Loads a model from a Hub id, a folder or a llama2.c file. Close the engine, or use it in a `with`, to free it.

    docs/python.md describes each setting. Sizes are bytes, or text such as "2GB".
    """
    return start_engine(Settings(**locals()), None)


def start_engine(settings: Settings, link: Link | None) -> Engine:
    """Checks what it can from the small files, and then starts a worker on the weights."""
    device, model = Device.detect(), settings.model
    if model is None:
        model = device.default_model
        _log.warning("No model given: using %s, the default on a %s.", model, "GPU" if device.is_gpu else "CPU")
    checkpoint = Checkpoint.open(model, settings.revision)
    name, architecture = checkpoint.files.name, checkpoint.architecture
    context = architecture.context_length
    if settings.context_length is not None:
        context = check_number("context_length", settings.context_length, int, 2, architecture.longest_context)
        checkpoint = checkpoint.with_context(context)
    tokenizer = checkpoint.open_tokenizer(settings.tokenizer, settings.chat_template)
    padding, suppressed = checkpoint.padding_rows(tokenizer), checkpoint.suppressed_ids(tokenizer)
    eos_ids, defaults = checkpoint.eos_ids(tokenizer) - suppressed, checkpoint.sampling_defaults()
    if ignored := checkpoint.ignored_settings():
        _log.warning("Not applied, from the generation_config.json of %s: %s.", name, ", ".join(ignored))
    draft = None if settings.draft_model is None else _open_draft(settings.draft_model, checkpoint, tokenizer)
    blueprint = Blueprint(settings, device, checkpoint, draft, context, sorted({*padding, *suppressed}), link)
    blueprint.fetch_weights()  # on this thread, where Ctrl-C can stop a download
    thread = WorkerThread(blueprint.build)
    if link:
        link.on_loss = thread.fail_all
    abilities = architecture.is_borrowed, architecture.lacks
    info = ModelInfo(name, architecture.family, architecture.rows, context, eos_ids, defaults, suppressed, *abilities)
    return Engine(info, tokenizer, thread, settings.prefix_cache and not thread.account.needs.layout.resumes_anywhere)


def _open_draft(source: Source, main: Checkpoint, tokenizer: Tokenizer) -> Checkpoint:
    draft = Checkpoint.of(ModelFiles.locate(source), may_be_assistant=True)
    for each in (each for each in (main, draft) if "drafts" in each.architecture.lacks):
        raise ModelLoadError(
            f"{each.files.name} is of type {each.architecture.family}, which can neither have a draft model nor be "
            "one. Leave draft_model out."
        )
    if draft.architecture.is_assistant:
        return draft  # it reads the main model's embeddings, and needs no tokenizer
    own = draft.open_tokenizer()
    if own.vocabulary.tokens != tokenizer.vocabulary.tokens:
        raise VocabularyMismatchError(
            f"The draft model {draft.files.name} has another vocabulary ({len(own)} entries) than the model "
            f"({len(tokenizer)}). Choose a smaller model of the same family."
        )
    draft.padding_rows(own)
    return draft


def _grammar(grammar: Grammar | None, schema: Schema | None) -> Grammar | None:
    if grammar is not None and schema is not None:
        raise InvalidRequestError("A reply takes one constraint. Pass grammar or schema, not both.")
    if not isinstance(grammar, Grammar | None):
        raise InvalidRequestError(
            f"grammar must be a Grammar, such as Grammar.gbnf(text), not {reprlib.repr(grammar)}."
        )
    return grammar if schema is None else Grammar.json_schema(schema)
