"""The manual's examples run, and its references are current."""

import ast
import re
from pathlib import Path

import nbformat
import pandas
import pytest
from manual import ROOT, Example, examples_on, run_page, working_in
from shrinking import Shrinker

from robustnets.attacks.table import ATTACKS
from robustnets.cli.api_reference import INTERNAL, api_page, documented, entries_of
from robustnets.cli.reference import declared, with_table
from robustnets.composition import CONF

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_TESTS_OF_THEIR_OWN = ("tutorial.md", "extending.md")


@pytest.fixture(scope="module")
def shrinker(tmp_path_factory):
    return Shrinker(tmp_path_factory.mktemp("manual"))


@pytest.fixture
def folder(tmp_path, few_pdfs):
    with working_in(tmp_path):
        yield


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in WITH_TESTS_OF_THEIR_OWN and any(examples_on(page))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_and_print_what_it_shows(page, shrinker, folder):
    assert [example for example in run_page(page, shrinker) if example.is_outdated] == []


def test_the_tutorial_runs_as_printed_and_finds_what_it_says(shrinker, folder):
    examples = run_page(ROOT / "docs/tutorial.md", shrinker)
    assert [example for example in examples if example.is_outdated] == []
    assert all(example.printed is not None for example in examples if example.language != "sh")

    (tabled,) = (example.printed for example in examples if example.language == "console" and "table" in example.words)
    assert "Reuse: 1 verdict" in tabled
    fgsm = pandas.read_csv("runs/paper/table.csv", index_col="model").loc["fgsm"]
    assert fgsm["seeds"] == 2 and fgsm.filter(like="32/255 difference low").item() > 0
    assert "data:image/png" in Path("runs/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("printed", "is_outdated"),
    [("Reuse: 7 verdicts, robust 1.5%", False), ("Reuse: 3 verdicts, accuracy 50.0%", True), ("", True)],
)
def test_an_output_may_differ_in_its_figures_but_not_in_its_words(printed, is_outdated):
    shown = "Reuse: 3 verdicts, robust 50.0%"
    assert Example("console", "robustnets table", shown, printed=printed).is_outdated == is_outdated


def anchors_of(page):
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", text)}


def test_links_lead_somewhere():
    links = [
        (page.name, page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    assert links and [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors_of(link[1])] == []


def test_the_reference_is_current_and_every_setting_preset_and_attack_is_documented():
    settings, attacks = ((ROOT / "docs" / page).read_text("utf-8") for page in ("settings.md", "attacks.md"))
    assert settings == with_table(settings), "run: make reference"
    assert [name for name, field in declared() if not field.description] == []
    assert [file.stem for file in CONF.glob("*/*.yaml") if f"`{file.stem}`" not in settings] == []
    assert [name for name in ATTACKS if f"`{name}`" not in attacks] == []


def test_the_python_reference_is_current_and_every_public_name_is_documented():
    things = documented()
    assert {"evaluate", "Verdict", "Estimate", "LayerLaw"} | INTERNAL.keys() <= things.keys()
    assert [(name, entry.name) for name, thing in things.items() for entry in entries_of(thing) if not entry.doc] == []
    assert (ROOT / "docs/api.md").read_text("utf-8") == api_page(), "run: make reference"


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.name)
def test_a_notebook_runs_and_displays_a_table(file, folder):
    """In this process, as a kernel's imports take longer than a notebook does."""
    book, names, pages = nbformat.read(file, as_version=4), {"__name__": "__main__"}, []
    nbformat.validate(book)
    for cell in (cell for cell in book.cells if cell.cell_type == "code"):
        code = ast.parse(cell.source)
        last = code.body.pop() if isinstance(code.body[-1], ast.Expr) else None
        exec(compile(code, file.name, "exec"), names)
        shown = last and eval(ast.unparse(last), names)
        pages.append(shown._repr_html_() if hasattr(shown, "_repr_html_") else repr(shown))
    assert any("<table" in page for page in pages)
