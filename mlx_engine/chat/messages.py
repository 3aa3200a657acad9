"""Checks OpenAI-shaped messages and brings them to the one form that templates are given."""

import json
import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_engine.errors import ContextLengthError, InvalidRequestError
from mlx_engine.images import DATA_URL
from mlx_engine.text import strict_json

# A role and text content; tool_calls, tool_call_id, name or reasoning_content too. An image is a mark in the text,
# which `pictures` then maps to the image.
Message = dict[str, Any]
Messages = str | Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_EXTRA_KEYS = {"assistant": ("tool_calls", "reasoning_content", "reasoning"), "tool": ("tool_call_id",)}
# What frameworks add for their own use. "parsed" is the openai client's copy of the content.
_BOOKKEEPING = ("id", "status", "parsed", "annotations", "provider_specific_fields", "cache_control")
MAX_MESSAGES = 10_000
MAX_IMAGES = 32
_SECRET = secrets.token_hex(12)
IMAGE_MARK = re.compile(f"(<{_SECRET}[0-9a-f]+>)")


def check_messages(messages: Messages, images: Sequence[Any] | None = None) -> list[Message]:
    """Each message as a role and a string. One string is the user's turn. `images` go before the user's last text."""
    if isinstance(messages, str):
        if not (messages or images):
            raise InvalidRequestError("The message is empty. Give some text.")
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError(
            'messages must be a string or a list such as [{"role": "user", "content": "Hi"}], '
            f"not {reprlib.repr(messages)}."
        )
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequestError(f"There are {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}.")
    if not isinstance(images, list | tuple | None):
        raise InvalidRequestError(f'images must be a list, such as ["photo.jpg"], not {reprlib.repr(images)}.')
    lists = (
        each["content"]
        for each in messages
        if isinstance(each, Mapping) and isinstance(each.get("content"), list | tuple)
    )
    if (count := len(images or ()) + sum(_is_image(part) for parts in lists for part in parts)) > MAX_IMAGES:
        raise ContextLengthError(f"There are {count:,} images, over the limit of {MAX_IMAGES}.")
    checked = [_check_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    if images:
        if (last := next((each for each in reversed(checked) if each["role"] == "user"), None)) is None:
            raise InvalidRequestError("images go with a user message. Add one.")
        last["content"] = (
            "".join(_marked(last, each, f"images[{n}]") for n, each in enumerate(images)) + last["content"]
        )
    return checked


def as_given(message: Message) -> Message:
    """A checked message in OpenAI's shape again, with each image as a data: URL."""
    if "pictures" not in message:
        return message
    pictures, pieces = message["pictures"], filter(None, IMAGE_MARK.split(message["content"]))
    parts = [
        {"type": "image_url", "image_url": {"url": pictures[each].as_url()}}
        if each in pictures
        else {"type": "text", "text": each}
        for each in pieces
    ]
    return {key: value for key, value in message.items() if key != "pictures"} | {"content": parts}


def _check_message(where: str, message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{where} must have a role and content, not {reprlib.repr(message)}.")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequestError(f"{where} has the role {reprlib.repr(role)}. Use {', '.join(_ROLES)}.")
    for key, value in message.items():
        if key not in ("role", "content", "name", *_BOOKKEEPING, *_EXTRA_KEYS.get(role, ())) and value:
            raise InvalidRequestError(f"{where} has {key!r}, which the model would not see. Remove it.")
    content = "" if role == "assistant" and message.get("content") is None else message.get("content")
    checked: Message = {"role": _ROLES[role]}
    checked["content"] = _content_text(where, content, checked)
    for key in ("reasoning", "reasoning_content", "tool_call_id", "name"):
        if message.get(key):
            checked["reasoning_content" if key == "reasoning" else key] = _content_text(f"{where}.{key}", message[key])
    if calls := message.get("tool_calls"):
        checked["tool_calls"] = [
            _check_call(where, call) for call in (calls if isinstance(calls, list | tuple) else [None])
        ]
    return checked


def _check_call(where: str, call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI has them as JSON text. Other text stays as it is."""
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        name = None
    if not isinstance(name, str):
        raise InvalidRequestError(f"Each of {where}.tool_calls needs a function with a name, and JSON as arguments.")
    try:
        arguments = value if isinstance(value := strict_json.loads(text), dict) else text
    except ValueError:
        arguments = text  # such as a call that was cut short
    return {"id": call.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _content_text(where: str, content: Any, message: Message | None = None) -> str:
    """Images are added to `message`, and allowed only with one."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where} must have text as its content, not {reprlib.repr(content)}.")
    pieces, follows_text = [], False
    for index, part in enumerate(content):
        if message is not None and _is_image(part):
            pieces.append(_marked(message, _source(f"{where}.content[{index}]", part), f"{where}.content[{index}]"))
        elif isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
            pieces.append("\n" * follows_text + part["text"])
        else:
            raise InvalidRequestError(
                f"{where} has the part {reprlib.repr(part)}. Only text and images are supported: "
                'use {"type": "text", "text": "..."} or an image_url.'
            )
        follows_text = not _is_image(part)
    return "".join(pieces)


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def _source(where: str, part: Mapping[str, Any]) -> Any:
    """Text is never taken for a path or fetched, since a server's client may have written it."""
    source = part.get(part["type"])
    source = source.get("url") if isinstance(source, Mapping) else source
    if isinstance(source, str) and not DATA_URL.match(source):
        raise InvalidRequestError(f"{where} must be a base64 data: URL. No URL is fetched, and no path is opened.")
    return source


def _marked(message: Message, source: Any, where: str) -> str:
    from mlx_engine.images.picture import Picture  # it brings in Pillow

    picture = Picture(source, where)
    message.setdefault("pictures", {})[mark := f"<{_SECRET}{picture.digest}>"] = picture
    return mark
