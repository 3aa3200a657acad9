"""The one place where messages become a prompt. Each message's text gets there exactly once, or it is refused."""

import json
import reprlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

from mlx_engine.chat.dialect import Dialect
from mlx_engine.chat.formats.calling import Declarations
from mlx_engine.chat.history import present
from mlx_engine.chat.messages import IMAGE_MARK, Message, check_messages
from mlx_engine.chat.repairs import arrangements
from mlx_engine.chat.template import ChatTemplate
from mlx_engine.chat.tools import Toolbox
from mlx_engine.errors import InvalidRequestError, LossyEncodingError
from mlx_engine.request import Prompt, check_flag, shared_length
from mlx_engine.text.tokenizer import TextTokenizer

EFFORTS = ("low", "medium", "high")
MAX_VARIABLES = 100_000
# Whether a reply may start with reasoning, is already within it, or is past it. "off" was asked not to reason.
Reasoning = Literal["optional", "begun", "none", "off"]


@dataclass(frozen=True)
class Conversation:
    """What a prompt is made from, checked."""

    messages: list[Message]
    tools: Declarations = field(default_factory=list)
    thinking: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continues: bool = False  # the reply continues the last message

    @property
    def pictures(self) -> dict[str, Any]:
        """By their marks."""
        return {mark: each for message in self.messages for mark, each in message.get("pictures", {}).items()}

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in each or each["role"] == "tool" for each in self.messages)

    @classmethod
    def checked(
        cls, messages: Any, images: Any, toolbox: Toolbox, thinking: Any, effort: Any, variables: Any, continues: Any
    ) -> Self:
        messages = check_messages(messages, images)
        try:
            text = json.dumps(dict(variables or {}), allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            text = None
        if text is None or len(text) > MAX_VARIABLES:
            raise InvalidRequestError(
                f"chat_template_kwargs must map names to JSON values, of up to {MAX_VARIABLES:,} characters in all."
            )
        variables = json.loads(text)
        if effort is not None and (effort not in EFFORTS or variables.setdefault("reasoning_effort", effort) != effort):
            raise InvalidRequestError(f"reasoning_effort must be given once, as one of {', '.join(EFFORTS)}.")
        switch = check_flag("enable_thinking", variables.pop("enable_thinking", None))
        if len(switches := {check_flag("thinking", thinking), switch} - {None}) > 1:
            raise InvalidRequestError("thinking contradicts enable_thinking. Pass one of the two.")
        tools = [tool.declaration for tool in toolbox.shown]
        continues = bool(check_flag("continue_final_message", continues))
        return cls(messages, tools, next(iter(switches), None), variables, continues)


class Rendered(NamedTuple):
    text: str  # with aliases for control tokens
    reasoning: Reasoning
    messages: list[Message]  # as the template got them
    variables: dict[str, Any]
    is_within_answer: bool = False

    @property
    def image_marks(self) -> list[str]:
        return IMAGE_MARK.findall(self.text)


class _Outline(NamedTuple):
    """As much of a message as decides where a template puts it."""

    role: str
    has_text: bool
    calls: int


class Prompter:
    def __init__(self, tokenizer: TextTokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self.dialect = Dialect.of(template, tokenizer.vocabulary.controls)
        self.template = ChatTemplate(template, tokenizer.named_tokens, tokenizer.aliases)
        self._secret = secrets.token_hex(12)
        self._left_out = lru_cache(maxsize=64)(self._probe)

    @property
    def can_switch_thinking(self) -> bool:
        return "enable_thinking" in self.template.variables

    @cached_property
    def has_system_role(self) -> bool:
        return self._left_out((_Outline("system", True, 0), _Outline("user", True, 0)), "{}") is None

    def render(self, conversation: Conversation, trims_at_images: bool = False) -> Rendered:
        """The template gets each image as a mark in plain text. What it would do around an image part is done here."""
        if not conversation.pictures:
            return self._render(conversation)
        messages = [{key: value for key, value in each.items() if key != "pictures"} for each in conversation.messages]
        for message in (each for each in messages if trims_at_images and IMAGE_MARK.search(each["content"])):
            message["content"] = "".join(map(str.strip, IMAGE_MARK.split(message["content"])))
        rendered = self._render(replace(conversation, messages=messages))
        for message in () if trims_at_images else messages:
            if first := IMAGE_MARK.match(message["content"]):
                rendered = rendered._replace(text=rendered.text.replace(f": {first[0]}", f":{first[0]}", 1))
        if len(rendered.image_marks) != sum(len(IMAGE_MARK.findall(message["content"])) for message in messages):
            raise InvalidRequestError("This model's template would leave out an image. Put it in a user message.")
        return rendered

    def _render(self, conversation: Conversation) -> Rendered:
        if conversation.continues and (before_answer := self._continued_before_its_answer(conversation)):
            return before_answer
        messages, variables = conversation.messages, self.template.checked_variables(conversation.variables)
        if conversation.thinking is not None and self.can_switch_thinking:
            variables["enable_thinking"] = conversation.thinking
        elif conversation.thinking and not self.dialect.can_think:
            raise InvalidRequestError("This model has no thinking to switch on. Leave the option out.")
        elif conversation.thinking is False and "reasoning_effort" in self.template.variables:
            if not self.dialect.calling.has_channels:
                raise InvalidRequestError("This model's thinking cannot be switched off. Ask for a low effort.")
            variables.setdefault("reasoning_effort", "low")
        if conversation.continues:
            messages, variables["add_generation_prompt"] = self._to_continue(conversation), False
        messages, tools = present(self.dialect, messages, conversation.tools)
        variables["tools"] = tools or None
        messages = self._arranged(messages, variables)
        text = self._with_every_text(messages, variables)
        if conversation.continues:
            before, found, _ = text.partition(self._mark("end"))
            if not found:
                raise InvalidRequestError("This model's template cannot continue the last message. Ask it anew.")
            return Rendered(before, "none", messages, variables, is_within_answer=True)
        return Rendered(*self._with_thinking(text, conversation.thinking), messages, variables)

    def encode(
        self, rendered: Rendered, messages: list[Message], finds_branches: bool, images: Mapping[str, str]
    ) -> Prompt:
        """`messages` are the caller's own, and `images` each mark's text. A later prompt may differ at a branch."""

        def encoded(text: str) -> list[int]:
            return self._tokenizer.encode_aliased(
                IMAGE_MARK.sub(lambda mark: images[mark[0]], text) if images else text
            )

        try:
            ids = encoded(rendered.text)
        except LossyEncodingError:
            for index, message in enumerate(messages):  # an offset in the rendered prompt helps nobody
                try:
                    self._tokenizer.encode(message["content"])
                except LossyEncodingError as error:
                    raise LossyEncodingError(f"messages[{index}]: {error}") from None
            raise
        if not finds_branches:
            return Prompt(ids)

        def shared_with(other: list[Message]) -> int | None:
            try:
                text = self.template.render(other, rendered.variables | {"add_generation_prompt": False})
            except InvalidRequestError:
                return None  # only a hint: the real conversation was accepted
            return shared_length(ids, encoded(text))

        first, empty = rendered.messages[0], {"role": "user", "content": ""}
        if first["role"] == "system" or rendered.variables["tools"]:
            system_end = shared_with([first, empty] if first["role"] == "system" else [empty])
        elif messages[0]["role"] == "system":  # it was folded into the user's turn
            system_end = shared_with([{**empty, "content": messages[0]["content"]}])
        else:
            system_end = None
        return Prompt(ids, system_end, shared_with(rendered.messages))

    def around_answer(self, rendered: Rendered) -> tuple[str, str]:
        """What the template writes between this prompt and the text of an answer, and after that text."""
        answered = [*rendered.messages, {"role": "assistant", "content": self._mark("answer")}]
        text = self.template.render(answered, rendered.variables | {"add_generation_prompt": False})
        before, _, after = text.partition(self._mark("answer"))
        return before.removeprefix(rendered.text) if before.startswith(rendered.text) else "", after

    def _continued_before_its_answer(self, conversation: Conversation) -> Rendered | None:
        """A last message that is empty, or that stops within its reasoning, is the start of an ordinary turn."""
        (*earlier, last), markers = conversation.messages, self.dialect.thinking
        if last["role"] != "assistant" or "tool_calls" in last:
            raise InvalidRequestError("To be continued, the last message must be the assistant's, with no tool calls.")
        opening, said = markers.opening + markers.label, last["content"]
        turn = replace(conversation, messages=earlier, continues=False)
        if earlier and not said and "reasoning_content" not in last:
            return self._render(turn)
        if not (earlier and self.dialect.can_think and said.startswith(opening) and markers.closing not in said):
            return None
        if conversation.thinking is False:
            raise InvalidRequestError("The message to continue stops within its reasoning. Leave thinking on.")
        start, opened = self._render(replace(turn, thinking=True)), self._tokenizer.aliases.apply(opening)
        text = start.text.rstrip() if start.reasoning == "begun" else start.text + opened
        return start._replace(text=text + said.removeprefix(opening), reasoning="begun")

    def _to_continue(self, conversation: Conversation) -> list[Message]:
        """A mark ends the last message. The prompt is cut there, and the template cannot trim what comes before it."""
        *earlier, last = conversation.messages
        if conversation.thinking:
            raise InvalidRequestError("A message that is continued is past its reasoning. Leave thinking out.")
        return [*earlier, {**last, "content": last["content"] + self._mark("end")}]

    def _arranged(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """The least rearranged conversation of which the template shows every part."""
        settings = json.dumps({**variables, "tools": bool(variables["tools"])})
        for arrangement in arrangements(messages):
            outlines = (_Outline(m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in arrangement)
            if (problem := self._left_out(tuple(outlines), settings)) is None:
                return arrangement
        if all(message["role"] == "system" for message in messages):
            raise InvalidRequestError("This model takes a system message only before a user message. Add one.")
        if not isinstance(problem, int):
            raise InvalidRequestError(problem)
        lost = arrangement[problem]
        raise InvalidRequestError(
            f"This model's template would leave out or repeat the {lost['role']} message "
            f"{reprlib.repr(lost['content'])}. Remove it, or move its text into a user message."
        )

    def _probe(self, outlines: tuple[_Outline, ...], settings: str) -> int | str | None:
        """Renders marks in place of the texts. Gives the first message that is not shown once, or another fault."""
        variables = json.loads(settings)
        tool = {"name": "f", "description": self._mark("tool"), "parameters": {"type": "object", "properties": {}}}
        variables["tools"] = [{"type": "function", "function": tool}] if variables.get("tools") else None
        probes = [self._stand_in(index, outline) for index, outline in enumerate(outlines)]
        try:
            text = self.template.render(probes, variables)
        except InvalidRequestError as error:
            return str(error)
        shown: dict[str, int] = {}
        for name in text.split(self._secret)[1::2]:
            shown[name] = shown.get(name, 0) + 1
        if variables["tools"] and "tool" not in shown:
            return "This model's template does not show the tools in such a conversation. Add a user message."
        for index, outline in enumerate(outlines):
            if (shown.get(f"text{index}", 0), shown.get(f"call{index}", 0)) != (outline.has_text, outline.calls):
                return index
        first = int(outlines[0].role == "system")
        if (
            outlines[first:]
            and outlines[first].role == "assistant"
            and self._is_shown_as_user(probes, first, variables)
        ):
            return first
        return None

    def _stand_in(self, index: int, outline: _Outline) -> Message:
        message = {"role": outline.role, "content": self._mark(f"text{index}") * outline.has_text}
        function = {"name": "f", "arguments": {"a": self._mark(f"call{index}")}}
        calls = {"tool_calls": [{"id": "0" * 9, "type": "function", "function": function}] * outline.calls}
        return message | (calls if outline.calls else {"tool_call_id": "0" * 9} if outline.role == "tool" else {})

    def _is_shown_as_user(self, probes: list[Message], index: int, variables: dict[str, Any]) -> bool:
        """Llama's template takes the first message for the user's, whatever its role."""
        swapped = [*probes[:index], {**probes[index], "role": "user"}, *probes[index + 1 :]]
        try:
            return bool(variables["tools"]) and len({self.template.render(m, variables) for m in (probes, swapped)}) < 2
        except InvalidRequestError:
            return False

    def _with_every_text(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Some templates cut a text at a marker in it. Such a text is put in after the template has run."""
        text = self.template.render(messages, variables)
        cut, place = {}, 0
        for index, message in enumerate(messages):
            said = self._without_reasoning(message)
            spellings = (said.strip(), json.dumps(said, ensure_ascii=False)[1:-1])
            found = (text.find(spelling, start) for start in (place, 0) for spelling in spellings)
            place = next((at for at in found if at >= 0), -1)
            if place < 0 or any(marker in said for marker in self.template.cut_markers):
                cut[index], place = said, 0
        if not cut:
            return text
        marked = [{**m, "content": self._mark(str(i))} if i in cut else m for i, m in enumerate(messages)]
        pieces = self.template.render(marked, variables).split(self._secret)
        names = pieces[1::2]
        pieces[1::2] = (cut[int(name)] if name.isdecimal() else self._mark(name) for name in names)
        if lost := [index for index in cut if names.count(str(index)) != 1]:
            raise InvalidRequestError(f"This model's template would leave out {reprlib.repr(cut[lost[0]])}.")
        return "".join(pieces)

    def _without_reasoning(self, message: Message) -> str:
        """A template may leave out the reasoning with which an earlier reply starts."""
        markers, content = self.dialect.thinking, str(message["content"])
        if message["role"] == "assistant" and content.lstrip().startswith(markers.opening):
            return content.split(markers.closing, 1)[-1]
        return content

    def _with_thinking(self, text: str, wanted: bool | None) -> tuple[str, Reasoning]:
        """Where the template has no switch, or ignored it, the prompt itself opens or closes the reasoning."""
        if self.dialect.calling.has_channels:  # its grammar does that
            return text, "off" if wanted is False else "optional"
        markers, as_tokens = self.dialect.thinking, self._tokenizer.aliases.apply
        opening, closing = as_tokens(markers.opening + markers.label), as_tokens(markers.closing)
        is_open = self.dialect.can_think and text.rstrip().endswith(opening)
        is_closed = self.dialect.can_think and text.rstrip().endswith(closing)
        is_switched = self.can_switch_thinking and not is_open
        if wanted is False:
            if self.dialect.can_think and not (is_closed or is_switched):
                text += f"{'' if is_open else opening + chr(10)}\n{closing}{markers.gap}"
            return text, "off"
        if wanted and is_closed:
            raise InvalidRequestError("This model's template cannot switch thinking on. Leave the option out.")
        if wanted and not is_open and not (is_switched and markers.opening in self.dialect.tokens):
            return f"{text}{opening}\n", "begun"
        return text, "begun" if is_open else "none" if is_closed else "optional"

    def _mark(self, name: str) -> str:
        return f"{self._secret}{name}{self._secret}"
