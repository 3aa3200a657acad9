import re
from pathlib import Path

import pytest

import mlx_engine

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL), 1)
}


@pytest.mark.real_model
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(smol_folder, monkeypatch, capsys, name):
    load = mlx_engine.load
    monkeypatch.setattr(mlx_engine, "load", lambda: load(smol_folder))  # on a GPU the default is far larger
    exec(EXAMPLES[name], {})
    assert bool(capsys.readouterr().out.strip()) == ("print(" in EXAMPLES[name])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
