import csv
import io
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import robustnets as rn
from robustnets.evaluation.estimates import estimate_accuracy
from robustnets.reports.results import Result, read_results
from robustnets.reports.writing import to_csv, to_latex, write_report
from robustnets.storage.records import FOLDERS, REVISIONS, Record, read_header, write_record


@pytest.fixture
def visit():
    """Opens a file in Chromium with no network, and gathers what goes wrong in `page.faults`."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    def visit(file, width):
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        page.faults = []
        page.on("console", lambda message: message.type == "error" and page.faults.append(message.text))
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("request", lambda request: request.url.startswith("http") and page.faults.append(request.url))
        page.goto(Path(file).resolve().as_uri())
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield visit


def test_the_report_works_offline_at_any_width(cli, visit):
    cli("study QUICK")
    for width in (1300, 380):
        page = visit("runs/demo/report.html", width)
        assert page.locator(".claim").count() == 4
        assert page.locator(".plot .main-svg .trace").count() > page.locator("figure").count() >= 7
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.select_option("select", "conv3.weight")
        assert page.locator("figcaption", has_text="conv3.weight").count() == 2
        assert page.faults == []


def test_names_in_a_users_file_stay_text(cli, visit):
    name = "</script><img src=x onerror='console.error(1)'>[bold]\x1b[2J"
    torch.save({name: torch.randn(50, 50)}, "net.pt")
    printed = cli("inspect net.pt --html net.html")
    assert "[bold]" in printed and "\x1b" not in printed
    page = visit("net.html", 1000)
    assert page.locator("figcaption").first.text_content() == name and page.faults == []


def test_exported_tables_keep_text_as_text():
    table = [{"tensor": "=cmd|a_b & 5%", "gain": -0.5, "robust": estimate_accuracy([1, 0])}]
    (row,) = csv.DictReader(io.StringIO(to_csv(table)))
    assert (row["tensor"], row["gain"], row["robust"], "robust high" in row) == ("'=cmd|a_b & 5%", "-0.5", "0.5", True)
    assert r"=cmd|a\_b \& 5\% & -0.5 & 50.0\% [" in to_latex(table)


def verdict_result(clean, **threats):
    """A defense's result on 1,000 images, against a base with 80% clean and nothing under attack."""

    def stored(clean, threats):
        found = {
            name: estimate_accuracy([1] * right + [0] * (1000 - right))
            for name, right in {"clean": clean, **threats}.items()
        }
        verdict = {name: asdict(found[key]) for name, key in (("clean", "clean"), ("robust", "whitebox"))}
        verdict |= {"threats": {name: asdict(found[name]) for name in threats}, "eps": 0.03, "norm": "linf"}
        verdict |= {"graybox": {}, "resubmitted": {}, "attacks": [], "warnings": [], "curve": [], "images_digest": ""}
        verdict |= {"seed": 0, "random": True, "draws": 10, "seconds": 0, "queries": 0, "gradients": 0}
        return {"verdict": verdict, "clean": asdict(found["clean"])}

    held = stored(clean, threats) | {"undefended": stored(800, dict.fromkeys(threats, 0))}
    return Result(
        Path(), Record("verdict", held, {"defense": {"name": "plain", "fraction": 0.05}}, revision=REVISIONS["verdict"])
    )


LINEAGE = {"model": {"name": "cnn"}, "data": {"name": "pics"}}


def store(out, kind, held, settings, inputs):
    """Writes a result, and returns its digest."""
    path = out / FOLDERS[kind] / f"{len(list(out.glob('*/*')))}.{'json' if kind == 'verdict' else 'safetensors'}"
    write_record(path, Record(kind, held, LINEAGE | settings, inputs, {"finished": path.stem.zfill(3)}))
    return read_header(path).digest


def store_replicate(out, accuracy, test="a", **design):
    held = {"status": "ok", "test_accuracy": accuracy, "history": [], "layers": {}, "parameters": 1}
    return store(
        out, "replicate", held, {"design": {"kind": "seed", "index": 0} | design}, {"train": "t", "test": test}
    )


def store_verdict(out, right, inputs, stored=(), **settings):
    held = verdict_result(800, whitebox=right).held
    held["verdict"] |= dict(stored)
    defense = {"name": "plain", "layers": 1, "fraction": 0.05, "members": 3, "combine": "mean"}
    store(out, "verdict", held, {"defense": defense, "attack": {"eps": 0.03}} | settings, inputs)


def exported(out, name):
    write_report(read_results(out), out)
    return list(csv.DictReader(io.StringIO((out / "tables" / f"{name}.csv").read_text())))


def test_replicates_of_other_data_designs_or_revisions_are_never_averaged(tmp_path, monkeypatch):
    first = [store_replicate(tmp_path, accuracy, index=index) for index, accuracy in enumerate((0.5, 0.6))]
    corrected = store_replicate(tmp_path, 0.9, test="b")
    for accuracy, share in ((0.3, 0.1), (0.4, 0.5)):
        store_replicate(tmp_path, accuracy, kind="subsample", share=share)
    store_verdict(tmp_path, 100, {"model": first[0], "images": "a"})
    store_verdict(tmp_path, 200, {"model": corrected, "images": "b"})
    monkeypatch.setitem(REVISIONS, "replicate", REVISIONS["replicate"] + 1)
    store_replicate(tmp_path, 0.7)

    rows = exported(tmp_path, "accuracy")
    assert sorted(float(row["test"]) for row in rows) == pytest.approx([0.3, 0.4, 0.55, 0.7, 0.9])
    assert len({(row["model"], row["kind"]) for row in rows}) == 5
    assert [row["test"] for row in rows if "older revision" not in row["model"]] == ["0.7"]
    studies = rn.load_results(tmp_path).groupby("study")
    assert sorted(studies[["test_accuracy", "robust"]].max().dropna().values.tolist()) == [[0.6, 0.1], [0.9, 0.2]]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"data": {"name": "digits"}}, "digits"),
        ({"inputs": {"images": "corrected"}}, "correcte"),
        ({"inputs": {"images": "a", "surrogate": "another"}}, "another"),
        ({"attack": {"eps": 0.03, "method": {"_target_": "mine.Attack"}}}, "mine.Attack"),
        ({"attack": {"eps": 0.030000001}}, ".json"),
    ],
)
def test_no_two_verdicts_look_alike(tmp_path, change, shown):
    store_verdict(tmp_path, 100, {"images": "a"}, checkpoint="c")
    store_verdict(tmp_path, 100, **{"inputs": {"images": "a"}, "checkpoint": "c"} | change)
    first, second = exported(tmp_path, "verdicts")
    assert first != second and shown in str(second.values())


def test_tables_under_a_former_title_are_set_aside(tmp_path):
    store_replicate(tmp_path, 0.5)
    assert exported(tmp_path, "cnn-pics-replicates")
    (tmp_path / "tables" / "mine.tex").write_text("kept")
    store_replicate(tmp_path, 0.9, test="b")
    write_report(read_results(tmp_path), tmp_path)
    assert not list(tmp_path.glob("tables/cnn-pics-replicates.*")) and (tmp_path / "tables" / "mine.tex").exists()
    assert len(list(tmp_path.glob("tables/earlier/cnn-pics-replicates.*"))) == 2
    assert len(list(tmp_path.glob("tables/cnn-pics-*-replicates.csv"))) == 2


def test_a_users_own_objects_are_named(tmp_path):
    own = {"name": "Blur", "code": "1234", "arguments": {"radius": 2}}
    defense = {"name": "plain", "layers": 1, "fraction": 0.05, "members": 3, "combine": "mean", "source": own}
    store_verdict(tmp_path, 700, {}, defense=defense, recipe={"name": "sgd", "objective": own | {"name": "Focal"}})
    page = write_report(read_results(tmp_path), tmp_path).read_text("utf-8")
    assert "cnn (pics, Focal)" in page and "redrawn, Blur(radius=2)" in page
    assert "It needs a verdict on a defense." in page  # the claims are about redrawn weights alone


def test_an_unreliable_headline_is_marked_wherever_it_appears(tmp_path):
    doubts = {"unreliable": "no gradient", "approximation": "identity", "evading": asdict(estimate_accuracy([1, 0]))}
    store_verdict(tmp_path, 700, {}, doubts)
    row = rn.load_results(tmp_path).iloc[0]
    assert (row["unreliable"], row["approximation"], row["evading"]) == ("no gradient", "identity", 0.5)
    for name in ("verdicts", "cnn-pics-verdict-1"):
        (marked,) = (row for row in exported(tmp_path, name) if row["notes"])
        assert "0.7" in marked.values() and "identity" in marked["notes"]
        latex = (tmp_path / "tables" / f"{name}.tex").read_text()
        assert "unreliable: no gradient" in latex and r"50.0\%" in latex
    assert "It needs a verdict on a defense." in (tmp_path / "report.html").read_text("utf-8")
