"""`mlx-engine generate`: one prompt, one reply."""

import json
import os
import select
import stat
import sys
from dataclasses import asdict
from typing import Any

from mlx_engine.chat.messages import check_messages
from mlx_engine.cli.display import answer_pieces, await_first_chunk, show_plain
from mlx_engine.cli.flags import CHAT_ONLY, check_raw, load, with_adapter
from mlx_engine.cli.ranks import is_launched
from mlx_engine.cli.terminal import note
from mlx_engine.errors import GrammarError, InvalidRequestError
from mlx_engine.response.response import Response
from mlx_engine.settings import Settings


def run(
    loading: Settings,
    adapter: str | None,
    prompt: str | None,
    system: str | None,
    raw: bool,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    check_raw(raw, system, options)
    if options["logprobs"] is not None and not as_json:
        raise InvalidRequestError("--logprobs are printed only with --json. Add it.")
    text = _read_prompt(prompt)
    check_messages(text or "-", options.get("images"))  # before the model is loaded
    with load(loading) as engine:
        tokenizer, options = engine.tokenizer, options | with_adapter(engine, adapter)
        is_raw = raw or not (tokenizer.chat_template_source or system or options.keys() & CHAT_ONLY)
        if not (text or "images" in options) and (tokenizer.chat_template_source or tokenizer.bos_id is None):
            raise InvalidRequestError("The prompt is empty. Give it as an argument, or pipe it in.")
        if is_raw:
            response = engine.complete(text or tokenizer.encode_raw(""), **options)
        else:
            messages = [{"role": "system", "content": system}] if system else []
            response = engine.chat([*messages, {"role": "user", "content": text}], **options)
        await_first_chunk(response)
        if as_json:
            print(json.dumps({"model": engine.model.name, **describe(response), "timings": asdict(response.timings)}))
        else:
            show_plain(answer_pieces(response), exact=not sys.stdout.isatty())
        check_constraint_met(response)
        if response.finish_reason == "length" and not as_json:
            note(f"[cut short after {response.usage.completion_tokens} tokens]")


def check_constraint_met(response: Response) -> None:
    if response.is_constrained and response.finish_reason == "length":
        raise GrammarError(
            f"The reply was cut short after {response.usage.completion_tokens} tokens, before its constraint "
            "ended. Raise --max-tokens."
        )


def describe(response: Response) -> dict[str, Any]:
    """A finished reply as JSON values."""
    record = {
        "text": response.text,
        "token_ids": response.token_ids,
        "finish_reason": response.finish_reason,
        "usage": asdict(response.usage),
    }
    if response.has_schema and response.finish_reason == "stop":
        record["parsed"] = response.parsed
    if response.reasoning:
        record["reasoning"] = response.reasoning
    if response.tool_calls:
        record["tool_calls"] = [call.as_openai() for call in response.tool_calls]
    if (logprobs := response.logprobs) is not None:
        record["logprobs"] = [asdict(entry, dict_factory=_bytes_as_lists) for entry in logprobs]
    return record


def _bytes_as_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, bytes) else value for name, value in fields}


def _read_prompt(argument: str | None) -> str:
    if is_launched():  # mlx.launch never closes standard input, so it cannot be read to its end
        if argument in (None, "-"):
            raise InvalidRequestError("Under mlx.launch, give the prompt as an argument.")
        return argument
    if argument == "-" or (argument is None and sys.stdin and not sys.stdin.isatty()):
        piped = sys.stdin.read()
    elif sys.stdin and stat.S_IFMT(os.fstat(sys.stdin.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFREG):
        if not select.select([sys.stdin], [], [], 2)[0]:
            note("Waiting for standard input to end. If there is none, add </dev/null.")
        piped = sys.stdin.read()
    else:
        piped = ""
    if argument in (None, "-"):
        return piped
    return "\n\n".join(filter(None, (piped.rstrip("\n"), argument)))
