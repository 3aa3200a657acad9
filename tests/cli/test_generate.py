import json
from types import SimpleNamespace

import pytest

from mlx_engine import Tokenizer
from tests.scripted import script, write_model
from tests.tiny import NO_EOS

SHORT = ("--max-tokens", 6, "--logit-bias", "1=-100", "--logit-bias", "3=-100")


def test_the_reply_goes_to_stdout_and_remarks_to_stderr(cli, checkpoint, engine):
    done = cli("generate", "Hello", "-m", checkpoint(), "--system", "Be brief", *SHORT)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    assert done.stdout == engine.chat(messages, max_tokens=6, logit_bias=NO_EOS).text + "\n"
    assert (done.returncode, done.stderr) == (0, "[cut short after 6 tokens]\n")


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [(["a\n\nb"], b""), ([], b"a\n\nb"), (["-"], b"\xef\xbb\xbfa\r\n\r\nb"), (["b"], b"a\n")],
)
def test_the_prompt_comes_from_the_argument_from_stdin_or_from_both(cli, checkpoint, engine, arguments, stdin):
    done = cli("generate", *arguments, "-m", checkpoint(), "--raw", "--json", "--logprobs", 1, *SHORT, stdin=stdin)
    record = json.loads(done.stdout)
    assert record["token_ids"] == engine.complete("a\n\nb", max_tokens=6, logit_bias=NO_EOS).token_ids
    assert record["usage"] == {"prompt_tokens": 5, "cached_tokens": 0, "completion_tokens": 6}
    assert record["timings"]["tokens_per_second"] > 0
    assert [entry["token_id"] for entry in record["logprobs"]] == record["token_ids"]


def test_a_chat_model_needs_a_prompt(cli, checkpoint):
    assert "The prompt is empty" in cli("generate", "-m", checkpoint()).stderr


@pytest.mark.parametrize(
    ("arguments", "stdin", "reason"),
    [
        ([], b"caf\xe9", "not UTF-8"),
        (["a", "--top-p", 2], b"", "top_p"),
        (["a", "--logit-bias", "x"], b"", "ID=BIAS"),
        (["a", "--raw", "--system", "b"], b"", "--system"),
        (["a", "--logprobs", 1], b"", "--json"),
        (["a"], b"", "no model, folder"),
    ],
)
def test_an_expected_error_is_one_line_and_a_failing_status(cli, arguments, stdin, reason):
    done = cli("generate", "-m", "/no/such/folder", *arguments, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert reason in done.stderr


def test_reasoning_goes_to_stderr_and_only_the_answer_to_stdout(cli, tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model", "qwen")
    script(monkeypatch, SimpleNamespace(tokenizer=Tokenizer.load(folder)), "<think>\nHm.\n</think>\n\nYes")
    done = cli("generate", "Hi", "-m", folder)
    assert (done.stdout, done.stderr.strip()) == ("Yes\n", "Hm.")


@pytest.mark.parametrize("flag", ["--regex", "--seed"])
def test_a_repeated_flag_is_an_error(cli, checkpoint, flag):
    done = cli("generate", "Hi", "-m", checkpoint(), flag, "1", flag, "2")
    assert (done.returncode, done.stdout) == (1, "")
    assert flag in done.stderr
