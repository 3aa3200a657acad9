"""Reads turns and commands, from a terminal or a pipe, and keeps a terminal's conversation."""

import contextlib
import signal
import sys

import typer

from mlx_engine.cli.chat import commands
from mlx_engine.cli.chat.kept import KeptChat, earlier_inputs
from mlx_engine.cli.chat.keyboard import typed_lines
from mlx_engine.cli.chat.setup import Setup
from mlx_engine.cli.chat.talk import Talk
from mlx_engine.cli.chat.transcript import Transcript, excerpt
from mlx_engine.cli.terminal import note, report
from mlx_engine.errors import EngineError


def run(setup: Setup, system: str | None, earlier: KeptChat | None, may_keep: bool) -> None:
    is_interactive, transcript = sys.stdin.isatty(), Transcript(system)
    if earlier and earlier.path:
        transcript.load(earlier.path)
        transcript.system, setup = system or transcript.system, setup.over(earlier.setup)
    with contextlib.closing(Talk(setup, transcript, is_interactive)) as talk:
        if not is_interactive:
            return _read_pipe(talk)
        talk.remark(f"{talk.engine.model.name}. /help lists the commands; Ctrl-D leaves.")
        if earlier:
            _recap(talk)
        return _converse(talk, (earlier or KeptChat()) if may_keep else None)


def _read_pipe(talk: Talk) -> None:
    has_failed = False
    while not talk.has_left and (line := sys.stdin.readline()):
        has_failed |= not _handle(talk, line.rstrip("\n"))
    if has_failed:
        raise typer.Exit(1)


def _converse(talk: Talk, kept: KeptChat | None) -> None:
    for number in (signal.SIGHUP, signal.SIGTERM):  # a terminal that is closed in mid-reply
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    for line in typed_lines(earlier_inputs() if kept else ()):
        transcript = talk.transcript
        try:
            _handle(talk, line)
        except KeyboardInterrupt:
            talk.remark(
                "Stopped." + " What you attached goes with your next message." * bool(talk.texts or talk.images)
            )
        finally:
            if kept and not talk.has_left:
                kept = kept if talk.transcript is transcript else KeptChat()
                kept.inputs += [line] * bool(line.strip())
                _keep(talk, kept)
        if talk.has_left:
            break
    if kept and kept.path and kept.messages == talk.transcript.messages:
        talk.remark(f"Kept as chat {kept.path.stem}. `mlx-engine chat --continue` resumes it.")


def _handle(talk: Talk, line: str) -> bool:
    try:
        commands.handle(talk, line)
    except BrokenPipeError:
        raise
    except (EngineError, OSError) as error:
        report(error)
        return False
    return True


def _keep(talk: Talk, kept: KeptChat) -> None:
    if talk.transcript.turns:
        kept.messages, kept.setup = talk.transcript.messages, talk.setup.as_json()
        try:
            kept.write()
        except OSError as error:
            kept.messages = []
            note(f"error: This chat could not be kept ({error}). /save writes it elsewhere.")


def _recap(talk: Talk) -> None:
    turns = talk.transcript.turns
    talk.remark(f"Continuing after {len(turns)} messages. The last were:")
    for turn in turns[-2:]:
        talk.remark(f"  {'You' if turn['role'] == 'user' else 'Model'}: {excerpt(turn, 200)}")
