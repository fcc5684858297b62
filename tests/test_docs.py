import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

from robustnets.attacks.table import ATTACKS
from robustnets.cli.reference import declared, with_table
from robustnets.composition import CONF

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_HERE = [page for page in PAGES if page.name != "extending.md"]  # that one has tests of its own


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in RUN_HERE if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert "rn" in names


@pytest.mark.parametrize("page", [page for page in RUN_HERE if blocks(page, "sh")], ids=lambda page: page.name)
def test_a_pages_commands_have_valid_settings(page, cli, tmp_path):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        ends_only = re.sub(r"range\((\d+)\)", lambda found: f"0,{int(found[1]) - 1}", line)
        words = shlex.split(ends_only, comments=True)
        if words[:1] == ["robustnets"] and words[1] not in ("inspect", "--help"):
            for file in re.findall(
                r"(?:checkpoint|against|surrogate|source|--settings)[= ]([\w/.*]+\.\w+)", shlex.join(words)
            ):
                (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / file).write_text("seed: 0")
            assert "recipe:" in cli(shlex.join([*words[1:], "--cfg", "job"]))


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_current_and_every_setting_preset_and_attack_is_documented():
    settings, attacks = ((ROOT / "docs" / page).read_text("utf-8") for page in ("settings.md", "attacks.md"))
    assert settings == with_table(settings), "run: python -m robustnets.cli.reference docs/settings.md"
    assert [name for name, field in declared() if not field.description] == []
    assert [file.stem for file in CONF.glob("*/*.yaml") if f"`{file.stem}`" not in settings] == []
    assert [name for name in ATTACKS if f"`{name}`" not in attacks] == []


def test_the_notebooks_run(tmp_path):
    """In one kernel, whose imports take longer than a notebook does; it forgets all names between them."""
    books = [nbformat.read(file, as_version=4) for file in sorted(ROOT.glob("notebooks/*.ipynb"))]
    joined = nbformat.v4.new_notebook(metadata=books[0].metadata)
    joined.cells = [cell for book in books for cell in (nbformat.v4.new_code_cell("%reset -f"), *book.cells)]
    nbclient.NotebookClient(joined, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for book in books:
        assert any("text/html" in output.get("data", {}) for cell in book.cells for output in cell.get("outputs", []))
