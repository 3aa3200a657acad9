"""The commands and their flags. Each imports its work when it runs, so that `--help` is quick."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mlx_engine.cli.flags import (
    ConstraintFlags,
    Json,
    Model,
    Raw,
    Revision,
    SamplingFlags,
    StrictCommand,
    System,
    TokenizerSource,
    with_flag_groups,
)
from mlx_engine.cli.ranks import leading
from mlx_engine.cli.terminal import note
from mlx_engine.errors import EngineError, InvalidRequestError
from mlx_engine.settings import Settings

_GEMMA_3 = "mlx-community/gemma-3-1b-it-qat-4bit"

app = typer.Typer(
    help="Run quantised Gemma and Llama models on Apple Silicon.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.command(cls=StrictCommand)
@with_flag_groups
def chat(*, loading: Settings, system: System = None, sampling: SamplingFlags, constraint: ConstraintFlags) -> None:
    """Talk with a model. From a pipe, each line is a turn."""
    from mlx_engine.cli.chat import run

    with leading():
        run(loading, system, sampling.options() | constraint.options())


@app.command(cls=StrictCommand)
@with_flag_groups
def generate(
    *,
    prompt: Annotated[str | None, Argument(help="Piped text is read too, and comes before it.")] = None,
    loading: Settings,
    image: Annotated[list[str] | None, Option(metavar="FILE", help="An image to ask about. May be repeated.")] = None,
    system: System = None,
    raw: Raw = False,
    as_json: Json = False,
    logprobs: Annotated[int | None, Option(help="With --json: log-probabilities, and N alternatives.")] = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
) -> None:
    """Print one reply."""
    from mlx_engine.cli.generate import run

    with leading():
        options = sampling.options() | constraint.options() | {"logprobs": logprobs}
        run(loading, prompt, system, raw, as_json, options | ({"images": image} if image else {}))


@app.command(cls=StrictCommand)
@with_flag_groups
def batch(
    *,
    source: Annotated[Path, Argument(metavar="IN", help='JSONL: "prompt" or "messages", with "id" and options.')],
    output: Annotated[Path, Option("--output", "-o", help="JSONL results. A second run resumes from it.")],
    template: Annotated[str | None, Option(help='Builds prompts from fields: "Passage: {passage}".')] = None,
    option_field: Annotated[
        list[str] | None, Option(metavar="NAME", help="With --template: a field that is an option. May be repeated.")
    ] = None,
    loading: Settings,
    system: System = None,
    raw: Raw = False,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
) -> None:
    """Run a file of requests as one batch."""
    from mlx_engine.cli.batch import run

    with leading():
        run(source, output, template, option_field or [], system, raw, loading, sampling, constraint)


@app.command(cls=StrictCommand)
@with_flag_groups
def serve(
    *,
    loading: Settings,
    host: Annotated[str, Option(help="Any but a loopback address needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="MLX_ENGINE_API_KEY", help="Callers must send it.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web origin that may call. May be repeated.")] = None,
    max_queue: Annotated[int, Option(min=1, help="Replies in flight before callers get 429.")] = 256,
    pin: Annotated[bool, Option("--pin", help="Answer every request with this model, and load no other.")] = False,
    sampling: SamplingFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. The sampling flags are defaults for requests that leave them out."""
    from mlx_engine.cli.serve import run

    with leading():
        run(loading, sampling.options(), host, port, api_key, allow_origin or [], max_queue, pin)


@app.command(cls=StrictCommand)
def inspect(
    model: Model = None,
    revision: Revision = None,
    tokenizer: TokenizerSource = None,
    kv_bits: Annotated[int | None, Option(help="Count the KV at 8 or 4 bits.")] = None,
    text: Annotated[str | None, Option(help="Show this text's tokens.")] = None,
    ids: Annotated[str | None, Option(help='Show these ids\' tokens: "1, 2, 3".')] = None,
    as_json: Json = False,
) -> None:
    """Describe a model and audit its tokenizer, without its weights."""
    from mlx_engine.cli.inspect import inspect_model

    inspect_model(model, revision, tokenizer, kv_bits, text, ids, as_json)


@app.command(cls=StrictCommand)
def models(as_json: Json = False) -> None:
    """List the supported models in the local Hub cache."""
    from mlx_engine.cli.inspect import list_models

    list_models(as_json)


@app.command(cls=StrictCommand)
def bench(
    model: Model = None,
    draft_model: Annotated[str | None, Option(help="A smaller model, for the rows about a draft model.")] = None,
    shape: Annotated[
        str | None, Option(metavar="NAME", help="llama-3.2-3b or gemma-3-1b, with random weights and no download.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Run every row. It downloads a larger model, and is slow.")] = False,
    mask_tokenizer: Annotated[str, Option(help="The vocabulary to time grammar masks on.")] = _GEMMA_3,
    only: Annotated[list[str] | None, Option(metavar="GROUP", help="Run one group of rows. May be repeated.")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each row on each side.")] = 3,
    url: Annotated[str | None, Option(help="Load this OpenAI-compatible server instead.")] = None,
    requests: Annotated[int, Option(min=1, help="With --url: how many to send.")] = 32,
    api_key: Annotated[str | None, Option(help="With --url: the server's key.")] = None,
    as_json: Json = False,
) -> None:
    """Measure this engine beside mlx-lm on the same weights, or load a server."""
    from mlx_engine.cli.bench import run, run_against

    if url and (only or full or shape or draft_model):
        raise InvalidRequestError("--only, --full, --shape and --draft-model are for the local rows, not for --url.")
    if url:
        run_against(url, model or "default", api_key, requests, as_json)
    else:
        models = {"model": model, "draft_model": draft_model, "mask_tokenizer": mask_tokenizer}
        run(only or [], full, as_json, shape=shape, repeats=repeats, **models)


grammar_app = typer.Typer(help="Work with grammars. Needs no model.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(grammar_app, name="grammar")


@grammar_app.command(cls=StrictCommand)
def check(
    file: Annotated[Path, Argument(help="GBNF, or a JSON Schema if it ends in .json.")],
    text: Annotated[str | None, Argument(help="Text to match against it; - reads it from stdin.")] = None,
) -> None:
    """Check a grammar, and whether a text matches it."""
    from mlx_engine.cli.grammar import check_file

    check_file(file, text)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="strict")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(newline=None)  # CRLF reads as LF
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except UnicodeDecodeError as error:
        note(f"error: The input is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.")
        sys.exit(1)
    except (EngineError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
