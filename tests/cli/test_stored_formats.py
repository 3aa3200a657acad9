"""Files that releases wrote, one of each format version. They must open in every later release."""

import json
import shutil
from pathlib import Path

import pytest

from mlx_engine.cli.chat.transcript import Transcript
from tests.conftest import SMOL

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_chat_opens_whole(tmp_path, version):
    conversation = Transcript(None)
    conversation.load(STORED / f"saved-chat-{version}.json")
    conversation.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (STORED / f"saved-chat-{version}.json").read_bytes()


@pytest.mark.real_model
@pytest.mark.parametrize("version", [1, 2])
def test_batch_results_resume_with_the_same_or_a_higher_limit(cli, smol_folder, tmp_path, version):
    stored = STORED / f"batch-results-{version}.jsonl"
    output = Path(shutil.copy(stored, tmp_path))
    command = ("batch", STORED / "batch-input.jsonl", "-o", output, "-m", SMOL, "--max-tokens")
    assert (cli(*command, 3).returncode, output.read_bytes()) == (0, stored.read_bytes())
    assert "1 of 2 lines" in cli(*command, 9).stderr
    kept, rerun = output.read_text().splitlines()
    assert kept in stored.read_text()
    assert json.loads(rerun)["text"] == "The capital of France is Paris."


@pytest.mark.real_model
@pytest.mark.parametrize(("flags", "reply"), [(["--option-field", "choice"], "Maybe"), ([], "The capital of")])
def test_a_result_whose_column_was_an_option_stands_only_if_it_still_is(cli, smol_folder, tmp_path, flags, reply):
    output = Path(shutil.copy(STORED / "template-results-1.jsonl", tmp_path))
    template = ("--template", "What is the capital of {land}?", "--max-tokens", 3)
    assert cli("batch", STORED / "template-input.jsonl", "-o", output, "-m", SMOL, *template, *flags).returncode == 0
    assert json.loads(output.read_text())["text"] == reply
