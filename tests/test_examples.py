import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "boolq.py": r"Accuracy: [1-6]/6",
    "extraction.py": r"Person\(name='Mara.*', age=34, ",
    "minimum_length.py": r"^[^\n]{40,}\n$",
    "text_to_sql.py": r"SELECT .* FROM (books|authors).*;\n\[",
    "streaming.py": r"light.*\n\[(stop|length), \d+ tokens\]",
    "conversation.py": r"Paris.*\[0 of .*\[[1-9]\d of \d+ tokens reused\]",
    "tokenizer.py": r"'a\\x00b' -> 'a\\x00b'.*U\+0004.*49152 has no token.*is 2, but typed it is \[\d+, ",
}


@pytest.mark.real_model
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_the_example_runs_and_shows_its_point(smol_folder, monkeypatch, capsys, name):
    monkeypatch.setattr(sys, "argv", [name, str(smol_folder)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.search(EXPECTED[name], capsys.readouterr().out, re.DOTALL)
