import csv
import html
import io
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import robustnets as rn
from robustnets.evaluation.estimates import estimate_accuracy
from robustnets.reports.figures import sweep_charts
from robustnets.reports.page import without_examples
from robustnets.reports.results import Result, read_results
from robustnets.reports.studies import studies_of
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
        page.set_default_timeout(60_000)  # milliseconds, for a busy machine
        page.goto(Path(file).resolve().as_uri())
        page.wait_for_function("!document.querySelector('.plot:empty')")
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield visit


OVERFLOWING = (
    "[document.documentElement, ...document.querySelectorAll('.table')].filter(e => e.scrollWidth > e.clientWidth)"
)


def test_the_report_works_offline_at_any_width(cli, visit):
    cli("study QUICK")
    page = visit("runs/demo/report.html", 1920)
    assert page.locator(".findings li").count() == 3 and page.locator(".claim").count() == 4
    assert page.locator(".plot .main-svg .trace").count() > page.locator("figure").count() >= 7
    assert {"Accuracy against eps", "Accuracy by class", "Each attack's progress", "Spread of the weights"} <= {
        *page.locator("figcaption").all_text_contents()
    }
    widths = page.locator(".panel[open] .strip img").evaluate_all("all => all.map(image => image.naturalWidth)")
    assert len(widths) >= 6 and set(widths) == {32}
    page.select_option("select", "conv3.weight")
    assert page.locator("figcaption", has_text="conv3.weight").count() == 2
    assert page.locator("#verdict-1 figure").count() == 0
    page.click("a[href='#verdict-1']")
    page.wait_for_selector("#verdict-1 figure .trace", state="attached")
    assert [text for text in page.locator("h2, h4, th").all_text_contents() if "_" in text or "." in text] == []
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    for width in (1920, 1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(f"{OVERFLOWING}.length == 0")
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
    assert r"=cmd\textbar{}a\_b \& 5\% & -0.5 & 50.0\% [" in to_latex(table)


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


def written(out):
    """The page without its scripts, and its opening sentences."""
    page = re.sub("<script>.*</script>", "", write_report(read_results(out), out).read_text("utf-8"), flags=re.DOTALL)
    opening = re.search('<ol class="findings">(.*?)</ol>', page)[1]
    return page, list(map(html.unescape, re.findall("<li>(.*?)</li>", opening)))


def outcomes(page):
    found = re.findall(r'<li><span class="badge[^>]*>(.*?)</span> <div>(.*?) <small>', page)
    return {html.unescape(title): outcome for outcome, title in found}


def store_checkpoint(out, file, right, eps=2 / 255, classes=(), inputs=(), **stored):
    inputs = {"model": file} | dict(inputs)
    verdict = verdict_result(800, whitebox=right).held["verdict"] | {"eps": eps, "random": False} | stored
    held = {"verdict": verdict, "clean": verdict["clean"], "classes": list(classes)}
    settings = LINEAGE | {"checkpoint": str(hash(inputs["model"])), "defense": {"name": "none"}, "attack": {"eps": eps}}
    path = out / "verdicts" / f"{len(list(out.glob('*/*')))}.json"
    write_record(path, Record("verdict", held, settings, inputs, {"files": {"model": f"/home/me/{file}"}}))


def test_a_report_on_checkpoints_opens_with_them_and_leaves_the_source_out(tmp_path):
    for file, right in (("pgd/best.pt", 500), ("plain/best.pt", 100)):
        store_checkpoint(tmp_path, file, right)
        store_checkpoint(tmp_path, file, right // 5, 8 / 255)
    page, (first, second, _) = written(tmp_path)
    assert "8/255" in first and "from 2.0% for plain/best.pt to 10.0% for pgd/best.pt, against 80.0%" in first
    assert "pgd/best.pt goes from 50.0% at eps 2/255 to 10.0% at eps 8/255" in second
    assert not re.search("claim|thesis|sullivan|/home/me", page, re.IGNORECASE)
    assert outcomes(page)["A larger eps lowers accuracy"] == "passed"


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"unreliable": "no gradient"}, "this verdict is unreliable"),
        ({"threats": {"graybox": asdict(estimate_accuracy([1] * 700 + [0] * 300))}}, "had no white-box attack"),
    ],
)
def test_the_first_sentence_says_when_the_headline_may_be_too_high(tmp_path, stored, words):
    store_checkpoint(tmp_path, "a.pt", 700, **stored)
    first = written(tmp_path)[1][0]
    assert "70.0%" in first and words in first


def test_the_checklist_ticks_only_what_was_tested(tmp_path):
    flat = [(eps / 255, asdict(estimate_accuracy([1] * 700 + [0] * 300))) for eps in (4, 8)]
    store_checkpoint(tmp_path, "a.pt", 700, checks={"huge_eps": False, "converged": True}, curve=flat, examples=[])
    page, sentences = written(tmp_path)
    found = outcomes(page)
    assert [title for title in found if found[title] == "passed"] == ["The attack has converged"]
    failed = {title for title in found if found[title] == "failed"}
    assert failed == {"An unlimited attack takes accuracy to about chance", "A larger eps lowers accuracy"}
    assert "1 passed, 2 failed" in sentences[2] and "earlier release" not in page


def test_a_deep_file_is_called_by_its_first_folders(tmp_path):
    for file, right in (("pgd/version_3/checkpoints/last.ckpt", 500), ("plain/version_0/checkpoints/last.ckpt", 100)):
        store_checkpoint(tmp_path, file, right)
    assert "10.0% for plain/…/last.ckpt to 50.0% for pgd/…/last.ckpt" in written(tmp_path)[1][0]


def test_radii_too_close_to_tell_fail_no_check(tmp_path):
    for eps in (0.5, 1):
        store_checkpoint(tmp_path, "a.pt", 700, eps / 255)
    assert outcomes(written(tmp_path)[0])["A larger eps lowers accuracy"] == "not run"


def test_the_opening_counts_a_file_once_and_as_it_was_last_judged(tmp_path):
    store_checkpoint(tmp_path, "a.pt", 700, inputs={"model": "its former weights"})
    store_checkpoint(tmp_path, "a.pt", 300, inputs={"images": "some"})
    page, (first, *_) = written(tmp_path)
    assert "a.pt is right on 30.0%" in first and page.count("since replaced") == 1
    store_checkpoint(tmp_path, "a.pt", 310, inputs={"images": "more"})
    page, (first, *_) = written(tmp_path)
    assert "is right on 30.0%" in first and '<p class="quiet">a.pt</p>' in page


def test_each_norm_has_an_axis_of_its_own_and_each_row_its_file(tmp_path):
    for norm, eps in (("l2", 1.0), ("l2", 2.0), ("linf", 1 / 255), ("linf", 2 / 255)):
        store_checkpoint(tmp_path, "a.pt", 700, eps, norm=norm)
    charts = sweep_charts(studies_of(read_results(tmp_path)))
    assert [[list(line.x) for line in chart.series] for chart in charts] == [[[1, 2]], [[1, 2]]]
    assert "L∞ eps 2/255" in written(tmp_path)[1][0]
    assert {row["checkpoint file"] for row in exported(tmp_path, "verdicts")} == {"a.pt"}


def test_the_luckiest_of_many_defenses_is_not_said_to_help(tmp_path):
    store_verdict(tmp_path, 8, {"model": "lucky"})
    assert "raises" in written(tmp_path)[1][1]
    for other in "abcdefghij":
        store_verdict(tmp_path, 0, {"model": other})
    assert "makes no clear difference" in written(tmp_path)[1][1]


def test_a_verdict_of_an_earlier_release_says_what_it_lacks(tmp_path):
    store_checkpoint(tmp_path, "a.pt", 700)
    page, sentences = written(tmp_path)
    assert "lacks example images" in page and "passed" not in outcomes(page).values()
    assert "did not record" in sentences[2]


def test_a_report_on_training_says_who_is_short_and_marks_the_kept_epoch(tmp_path):
    history = [{"train_loss": 1, "val_accuracy": 0.8, "val_robust_accuracy": robust} for robust in (0.3, 0.45, 0.4)]
    for index, met in enumerate((True, False, False)):
        held = {"status": "ok", "test_accuracy": 0.7 + index / 10, "history": history, "layers": {}, "best_epoch": 2}
        held |= {"convergence": {"met": met, "training_error": 0.1}}
        store(tmp_path, "replicate", held, {"design": {"kind": "seed", "index": index}}, {})
    page, (first, second, third) = written(tmp_path)
    assert "70.0% to 90.0%" in first and "no verdict" in third and "claim" not in page
    assert second == "2 of the 3 trained networks stopped short of convergence, after 3 epochs." and ">1 of 3<" in page
    (rings,) = re.findall(
        r'"name": "kept epoch".*?"x": (.*?), "y": (.*?\])', (tmp_path / "report.html").read_text("utf-8")
    )
    assert rings == (str([2] * 6), str([80.0, 45.0] * 3))


def test_private_images_can_be_kept_out(cli, replicates):
    evaluate = f"evaluate QUICK checkpoint={replicates[0]} defense=none"
    cli(f"{evaluate} attack.examples=false out=private")
    assert "iVBOR" not in next(Path("private/verdicts").glob("*.json")).read_text()  # how a PNG begins in base64
    cli(f"{evaluate} out=open")
    page = written(Path("open"))[0]
    assert "iVBOR" in page and "iVBOR" not in without_examples(page)
    cli("report out=open attack.examples=false")
    assert '<img alt="Image' in page and '<img alt="Image' not in Path("open/report.html").read_text("utf-8")


def test_a_large_sweep_with_odd_names_fits_and_draws_little(tmp_path, visit):
    odd = "<a href='x'>" + "n" * 60 + "<img src=x onerror='console.error(1)'>"
    figures = dict.fromkeys(("evading", "targeted", "certified"), found := asdict(estimate_accuracy([1, 0] * 500)))
    figures |= {"threats": dict.fromkeys(("query", "transfer", "graybox", "whitebox"), found), "unreliable": odd}
    for number in range(32):
        store_checkpoint(tmp_path, f"{odd}{number}.pt", 10 * number, classes=[odd, "b"], labels=[0, 1] * 500, **figures)
    page = visit(write_report(read_results(tmp_path), tmp_path), 1280)
    assert page.locator(".panel[id^=verdict]").count() == 32 and page.locator("figure").count() <= 4
    assert page.locator(".xtick", has_text=odd[:12]).count() == 1 and page.locator("main img, .xtick a").count() == 0
    page.click(".table:has(td a) >> text=Show all 32 rows")
    page.locator("td a", has_text=odd).last.click()
    assert page.locator("#verdict-32 .checks").is_visible()
    assert page.evaluate(f"{OVERFLOWING}.length") == 0 and page.faults == []
