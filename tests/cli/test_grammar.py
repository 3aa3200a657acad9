import json

import pytest


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pair.gbnf").write_text('# two digits\nroot ::= "1\n" [2]\n', "utf-8-sig", newline="\r\n")
    (tmp_path / "bad.gbnf").write_text('root ::= x\nx ::= "a" ]\n')
    (tmp_path / "seven.json").write_text(json.dumps({"const": [7]}, indent=2), "utf-8-sig", newline="\r\n")


pytestmark = pytest.mark.usefixtures("files")


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [
        (["pair.gbnf"], 0, "The grammar is valid.\n"),
        (["pair.gbnf", "1\n2"], 0, "The text matches.\n"),
        (["seven.json", "[7]"], 0, "The text matches.\n"),
        (["seven.json", "[é7]"], 1, "error: Line 1, column 2: 'é' is not allowed here.\n  [é7]\n   ^\n"),
        (["pair.gbnf", "1"], 1, "error: Line 1, column 2: the text ends too early.\n  1\n   ^\n"),
        (
            ["bad.gbnf"],
            1,
            """error: Line 2, column 11: Expected the end of the rule, not ']'.\n  x ::= "a" ]\n            ^\n""",
        ),
    ],
)
def test_check_shows_where_a_grammar_or_a_text_fails(cli, arguments, status, output):
    done = cli("grammar", "check", *arguments)
    assert (done.returncode, done.stdout + done.stderr) == (status, output)


@pytest.mark.parametrize(
    ("flags", "reply"),
    [
        (["--grammar", "pair.gbnf"], "1\n2"),
        (["--schema", "seven.json"], "[7]"),
        (["--regex", "5{3}"], "555"),
        (["--choice", "a, b"], "a, b"),
    ],
)
def test_each_flag_constrains_generate(cli, checkpoint, flags, reply):
    assert cli("generate", "Hi", "-m", checkpoint(), *flags).stdout == reply + "\n"


@pytest.mark.parametrize(
    "flags",
    [
        ["--regex", "a", "--choice", "a"],
        ["--regex", "5{3}", "--max-tokens", 1],
        ["--regex", "5{3}", "--max-tokens", 1, "--json"],
        ["--schema", "bad.gbnf"],
    ],
)
def test_a_constraint_that_is_not_met_gives_a_failing_status(cli, checkpoint, flags):
    assert cli("generate", "Hi", "-m", checkpoint(), *flags).returncode == 1


def test_check_takes_piped_text_with_its_final_newline(cli):
    assert cli("grammar", "check", "seven.json", "-", stdin="[7]\r\n").returncode == 0


def test_chat_can_change_its_grammar(cli, checkpoint):
    lines = "a\n/grammar seven.json\nb\n/grammar off\n/set max_tokens 1\nc"
    first, second, third = cli("chat", "-m", checkpoint(), "--choice", "yes", stdin=lines).stdout.split("\n", 2)
    assert (first, second) == ("yes", "[7]")
    assert not third.startswith("[")
