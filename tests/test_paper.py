import csv
import json
import re
import shutil
import statistics
import subprocess
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from toys import Wrapped, linear, small_digits

import robustnets as rn
from robustnets.attacks.table import ATTACKS
from robustnets.cli.failures import plain_failures
from robustnets.cli.main import main
from robustnets.cli.overrides import tidied, warn_of_braces
from robustnets.cli.sweeps import checked_jobs
from robustnets.quantities import format_eps
from robustnets.reports.markup import latex_text
from robustnets.reports.paper.entries import Entry
from robustnets.reports.paper.references import ATTACK_PAPERS, PAPERS
from robustnets.reports.paper.rows import baseline_of, notes_on, rows_of
from robustnets.reports.paper.settings import TableSettings
from robustnets.study.settings import AttackSettings

IMAGES = 40
OWN = "data._target_=toys.small_digits model._target_=toys.linear attack=whitebox attack.clean_images=1"
OWN += f" attack.images={IMAGES}"
TABLE = f"{OWN} checkpoint=ckpts/*/*.pt attack.eps=0.5/255,0.10,l2:128/255 table.baseline=plain"
FILES = {"plain/best.pt": 0.1, "ridge/seed0.pt": 30, "ridge/seed1.pt": 300}
ODD = ["=1+1", "a_b & 5% #1 {x} $y$ ~^\\", "[p|q] <b>*r*</b> --", "größer ε 模型 þ 🙂"]


@pytest.fixture(scope="module")
def small():
    """Made once, also for the commands that name it."""
    data = small_digits()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toys.small_digits", lambda: data)
        yield data


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    """A folder with three ridge regressions, and the table of them."""
    folder = tmp_path_factory.mktemp("paper")
    for name, penalty in FILES.items():
        network = linear()
        pixels, targets = network[:2](small.train.images / 255), torch.eye(10)[small.train.labels]
        weight = torch.linalg.solve(pixels.T @ pixels + penalty * torch.eye(192), pixels.T @ targets).T
        (folder / "ckpts" / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"2.weight": 10 * weight.contiguous(), "2.bias": torch.zeros(10)}, folder / "ckpts" / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        main(["table", *TABLE.split()])
    return folder


@pytest.fixture
def here(finished, cli, tmp_path):
    """The command line, in a copy of that folder."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return cli


def flat():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 10))


def rows_in(file):
    return {row["model"]: row for row in csv.DictReader(Path(file).read_text("utf-8").splitlines())}


def exactly(file, small, eps):
    """Which images a linear model gets right everywhere in the L-infinity ball, within [0, 1]."""
    weight = torch.load(file)["2.weight"]
    images, labels = small.test.images[:IMAGES].flatten(1) / 255, small.test.labels[:IMAGES]
    leads = weight[labels, None] - weight
    return ((leads * (images[:, None] - eps * leads.sign()).clamp(0, 1)).sum(2) >= 0).all(1).double()


def test_the_figures_are_those_worked_out_for_linear_models(finished, small):
    rows = rows_in(finished / "runs/paper/table.csv")
    assert list(rows) == ["plain", "ridge"] and rows["ridge"]["files"] == "ridge/seed0.pt; ridge/seed1.pt"
    assert "l2 128/255" in rows["plain"] and "linf 128/255" not in rows["plain"]
    for column, eps in (("clean", 0), ("linf 0.5/255", 0.5 / 255), ("linf 0.10", 0.1)):
        plain, *seeds = (exactly(finished / "ckpts" / name, small, eps) for name in FILES)
        gaps, ridge = sum(seeds) / 2 - plain, rows["ridge"]
        assert float(rows["plain"][column]) == pytest.approx(plain.mean())
        assert float(ridge[column]) == pytest.approx(sum(seeds).mean() / 2)
        assert float(ridge[f"{column} sd"]) == pytest.approx(statistics.stdev(seed.mean().item() for seed in seeds))
        assert float(ridge[f"{column} difference"]) == pytest.approx(gaps.mean())
        assert ridge[f"{column} difference sd"] == ridge[f"{column} sd"], "the baseline has one seed"
        # Bonett and Price add one image at either end.
        padded = torch.cat([gaps, torch.tensor([-1, 1])])
        reach = 1.96 * padded.std(correction=0) / len(padded) ** 0.5
        assert float(ridge[f"{column} difference high"]) == pytest.approx(float(padded.mean() + reach), abs=1e-4)


def test_evaluate_a_sweep_report_and_python_lead_to_the_same_table(here, small, few_pdfs):
    def texts(stem):
        return [Path(stem + ending).read_text("utf-8") for ending in (".csv", ".md", ".tex", "-methods.md")]

    expected = texts("runs/paper/table")
    spellings = [
        f"evaluate {OWN} checkpoint=ckpts attack.eps=[0.5/255,0.10,128/255] attack.norm=[linf,linf,l2]",
        f"evaluate -m {OWN} ckpts/plain/best.pt ckpts/ridge/*.pt attack.eps=l2:128/255,0.5/255,0.10",
        "table",
    ]
    for command in spellings:
        shutil.rmtree("runs/paper")
        printed = here(f"{command} table.baseline=plain")
        assert texts("runs/paper/table") == expected and printed.count("Difference from plain") == 1
        assert "ridge is the mean of ridge/seed0.pt, ridge/seed1.pt" in printed
    assert len(list(Path("runs/verdicts").glob("*.json"))) == 9 and not Path("runs/defenses").exists()

    assert "Claim" not in here("report table.baseline=plain")
    assert texts("runs/tables/paper") == expected and "0.5/255" in Path("runs/report.html").read_text("utf-8")
    assert set(rn.load_results("runs").eps) == {"0.5/255", "0.10", "128/255"}

    attack = {"name": "whitebox", "clean_images": 1}
    radii = {"linf": [0.5 / 255, "0.10"], "l2": 128 / 255}
    table = rn.table("ckpts/*/*.pt", linear, small, eps=radii, images=IMAGES, attack=attack, baseline="plain")
    assert table.to_markdown() == expected[1] and list(table.frame.index) == ["plain", "ridge"]


def test_verdicts_that_did_not_record_their_spelling_print_well(here):
    for file in Path("runs/verdicts").glob("*.json"):
        record = json.loads(file.read_text())
        for key in ("eps", "checkpoint", "test_images"):
            del record["context"][key]
        file.write_text(json.dumps(record))
    table = rn.table(out="runs")
    assert [column.key for column in table.columns] == ["clean", "linf 0.5/255", "linf 0.1", "l2 128/255"]
    assert list(table.frame.index) == ["plain", "ridge"] and f"the first {IMAGES} test images" in table.caption
    assert [format_eps(eps) for eps in (0.031, 0.2, 8 / 255, 0.25 / 255, 1.0)] == [
        "0.031",
        "0.2",
        "8/255",
        "0.25/255",
        "1",
    ]


def test_a_replaced_file_never_shares_a_row_with_its_older_self(finished, cli, tmp_path):
    shutil.copytree(finished / "ckpts", "ckpts")
    cli(f"table {OWN} checkpoint=ckpts/ridge attack.eps=0,l2:0")
    shutil.copy("ckpts/plain/best.pt", "ckpts/ridge/seed1.pt")
    cli(f"evaluate {OWN} checkpoint=ckpts/ridge/seed1.pt attack.eps=0")
    assert rn.table().frame.notes["ridge"] == "l2 0: 1 of 2 seeds"

    shutil.copy(finished / "ckpts/ridge/seed1.pt", "ckpts/ridge")  # whose verdicts are stored already
    assert rn.table().frame.notes["ridge"] == ""
    torch.save(linear().state_dict(), "ckpts/ridge/seed1.pt")
    assert "seed1.pt has changed since it was judged" in rn.table().notes[-1]


def test_gathering_shows_the_rows_of_the_last_table_after_files_were_copied_or_moved(here):
    command = f"table {OWN} checkpoint=ckpts attack.eps=0.5/255,0.10,l2:128/255"
    shutil.copy("ckpts/plain/best.pt", "ckpts/ridge/seed2.pt")
    Path("ckpts/plain").rename("ckpts/usual")
    assert "Compute: nothing" in here(command)
    expected = {name: row["linf 0.10"] for name, row in rows_in("runs/paper/table.csv").items()}
    gathered = rn.table().frame
    assert gathered.seeds.to_dict() == {"ridge": 3, "usual": 1}
    assert gathered["linf 0.10"].to_dict() == {name: float(figure) for name, figure in expected.items()}


def test_folders_that_changed_places_take_their_figures_along(finished, cli):
    for folder, file in (("a", "plain/best.pt"), ("b", "ridge/seed1.pt")):
        Path(folder).mkdir()
        shutil.copy(finished / "ckpts" / file, f"{folder}/net.pt")
    cli(f"table {OWN} a b attack.eps=0.1")
    before = rn.table().frame["linf 0.1"]
    for old, new in ("ac", "ba", "cb"):
        Path(old).rename(new)
    after = rn.table().frame["linf 0.1"]
    assert after["a"] == before["b"] != before["a"] == after["b"]


def test_a_further_table_does_not_outlive_its_command(here):
    here(f"table {OWN} ckpts/plain attack.eps=0 attack.images=5 table.file=table-3")
    here("table")
    assert [re.findall("tab:(.*)}", Path(f"runs/paper/table{one}.tex").read_text()) for one in ("", "-2")] == [
        ["table"],
        ["table:2"],
    ]
    here(f"table {TABLE}")
    assert not list(Path("runs/paper").glob("table-2*")) and len(list(Path("runs/paper/earlier").iterdir())) == 6
    assert len(list(Path("runs/paper").glob("table-3*"))) == 6


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("table.baseline=plian", ["plian", "plain, ridge"]),
        ("attack.eps=2/255,8", ["attack.eps=8", "8/255"]),
        ("attack.eps=2/255,l1:5", ["l1", "linf, l2"]),
        ("attack.eps=2/255,8/255,0.5 attack.norm=linf,l2", ["2 norms", "3 radii", "l2:0.5"]),
        ("attack.eps=2/255, 8/255", ["attack.eps=2/255,8/255", "no spaces"]),
        ("eps=8/255", ["did you mean", "attack.eps"]),
        ("attack.eps=[]", ["attack.eps", "from 1"]),
        ("attack.images=most", ["attack.images=most", "or all"]),
        ("table.file=../up", ["table.file", "out="]),
        ("checkpoint=null", ["attacks nothing", "checkpoint="]),
    ],
)
def test_a_wrong_table_is_refused_before_any_work(here, words, named):
    message = here(f"table {TABLE} out=new {words}", status=2)
    assert all(word in message for word in named) and not Path("new").exists(), message


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"baseline": "*.pt"}, "fits the rows plain, ridge"),
        ({"names": "[a,b,c]"}, "3 names.*plain, ridge"),
        ({"names": "{rigde:Ours}"}, "rigde.*plain, ridge"),
    ],
)
def test_so_are_wrong_names_in_python(finished, small, tmp_path, settings, named):
    with pytest.raises(rn.InputError, match=named):
        rn.table(finished / "ckpts", linear, small, out=tmp_path / "new", **settings)
    assert not (tmp_path / "new").exists()


def test_each_bad_file_is_named_before_any_work(here):
    bad = [Path(f"ckpts/ridge/seed{number}.pt") for number in (2, 3, 4)]
    torch.save({"2.weight": torch.full((10, 192), torch.nan), "2.bias": torch.ones(10)}, bad[0])
    torch.save({"other.weight": torch.ones(2, 2)}, bad[1])
    bad[2].write_bytes(b"not a checkpoint")
    message = here(f"table {TABLE} out=new", status=2)
    assert all(str(file) in message for file in bad) and "NaN" in message
    assert "seed1" not in message and not Path("new").exists()


def test_each_file_gets_the_class_that_it_fits(here, small):
    torch.save({"1.weight": torch.eye(10, 192), "1.bias": torch.zeros(10)}, "ckpts/flat.pt")
    command = f"table {OWN} ckpts/flat.pt ckpts/plain attack.eps=0"
    message = here(f"{command} normalize=cifar10", status=2)
    assert "flat.pt does not fit Sequential" in message and "module." not in message and "several classes" in message
    here(f"{command} model._target_=toys.linear,test_paper.flat")
    plain = exactly("ckpts/plain/best.pt", small, 0).mean()
    assert float(rows_in("runs/paper/table.csv")["plain"]["clean"]) == pytest.approx(plain)
    assert "Compute: nothing" in here(f"{command} model._target_=[test_paper.flat,toys.linear] dry_run=true")
    with pytest.raises(rn.InputError, match="fits linear and Sequential alike"):
        rn.table("ckpts/plain", [linear, linear()], small)
    assert "add -m" in here("train model._target_=toys.linear,toys.OwnNet", status=2)


@pytest.mark.parametrize(
    "words",
    [
        ["checkpoint=R&D (ε=1)/*.pt,Madry's 5%"],
        ["checkpoint=[R&D (ε=1)/a.pt, Madry's 5%/a.pt]"],
        ["checkpoint={R&D (ε=1),Madry's 5%}/*.pt"],
        ["-m", "checkpoint=R&D (ε=1)/a.pt,Madry's 5%/a.pt"],
    ],
)
def test_any_paths_can_be_listed(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    files = [Path(folder, "a.pt") for folder in ("R&D (ε=1)", "Madry's 5%")]
    for file in files:
        file.parent.mkdir()
        file.touch()
    sweep = "-m" in words
    jobs = checked_jobs("table", tidied(words[-1:], sweep), sweep)
    assert [file for _, job in jobs for file in job.settings.checkpoint] == files and len(jobs) == 1 + sweep


def test_a_dry_run_shows_the_rows_and_columns(here):
    Path("seed=0").mkdir()  # as a sweep leaves it
    words = "ckpts seed=0 attack.eps=0.10,8/255 dry_run=true table.baseline=plain 'table.names={ridge: Ridge (L²)}'"
    printed = here(f"table {OWN} {words}")
    assert "Reuse: 3 verdicts\nCompute: 3 verdicts" in printed and "Rows: plain; Ridge (L²)" in printed
    assert "Columns: clean; linf 8/255; linf 0.10" in printed and "not reused" not in printed


def test_a_setting_that_the_shell_repeated_gets_a_plain_warning():
    with pytest.warns(UserWarning) as caught, plain_failures():
        warn_of_braces(["attack.eps=2/255", "attack.eps=8/255"])
        shown = warnings.formatwarning(caught[0].message, UserWarning, caught[0].filename, caught[0].lineno)
    assert shown.startswith("robustnets: warning: attack.eps is given twice") and shown.count("\n") == 1


def test_all_images_and_files_that_rebuild_themselves_beside_a_users(here, replicates):
    shutil.copy(replicates[2], "ours.safetensors")
    command = "table ours.safetensors ckpts/plain/best.pt model._target_=toys.linear data=digits attack.eps=0"
    command += " attack=whitebox"
    assert "all 600 test images" in here(f"{command} attack.images=all")
    assert "Compute: nothing" in here(f"{command} attack.images=600 dry_run=true")
    ours = rows_in("runs/paper/table.csv")["ours"]
    assert float(ours["clean"]) == pytest.approx(rn.load_results(replicates[2].parents[1]).test_accuracy[2])


def test_the_paragraph_names_scores_that_no_gradient_reaches(here, small):
    network = rn.load_model("ckpts/ridge/seed0.pt", linear())
    mixed = Wrapped(network, after=lambda scores: scores + torch.tensor(scores.detach().numpy()[:, ::-1] / 2))
    attack = {"threats": ["whitebox"], "queries": 10, "clean_images": 1}
    table = rn.table({"mixed": mixed}, data=small, eps="2/255", images=17, attack=attack, progress=False)
    assert "where no gradient reaches" in str(table.methods) and "could not be trusted" in str(table.methods)


def test_the_paragraph_states_what_ran_and_a_failed_check_is_marked(here, small):
    usual = Path("runs/paper/table-methods.md").read_text("utf-8")
    assert "the first 40 of the 600 test images" in usual and "radius 0.5/255 and 0.10, and under" in usual
    assert "Gowal et al., 2019" in usual and "over 2 seeds" in usual and "Bonett" in usual
    assert not re.search("torchattacks|expectation|stand-in|Square|Sullivan", usual)

    network = rn.load_model("ckpts/ridge/seed0.pt", linear())
    models = {"noisy": Wrapped(network, lambda images: images + 0.02 * torch.randn_like(images)), "wrong": linear()}
    attack = {"names": ["pgd"], "threats": ["whitebox"], "steps": 5, "draws": 4, "clean_images": 1}
    table = rn.table(models, data=small, eps="2/255", images=8, attack=attack, intervals=False, progress=False)
    paragraph = str(table.methods)
    assert (
        "PGD (Madry et al., 2018) with 5 steps of size 0.5ε from a random start" in paragraph
        and "Kim, 2020" in paragraph
    )
    assert "random (in 1 of the 2 evaluations)" in paragraph and "scored on 4 others" in paragraph
    assert "transformation (Athalye et al., 2018b)" in paragraph
    assert not re.search("Agresti|Bonett|seeds", paragraph)
    assert (
        "A check failed in 1 of the 2 evaluations, which the table marks: clean accuracy was near chance" in paragraph
    )
    assert ["†" in line for line in table.to_markdown().splitlines()[2:4]] == [False, True]
    assert "near chance" in table.to_markdown() and r"\dagger" in table.to_latex()
    assert table.frame.notes["wrong"] == "linf 2/255: check failed"

    attack |= {"names": ["fgsm"]}
    table = rn.table("ckpts/plain/best.pt", linear(), small, eps=0.1, images=IMAGES, attack=attack, progress=False)
    assert table.frame.clean["plain"] == pytest.approx(exactly("ckpts/plain/best.pt", small, 0).mean())
    one_step = str(table.methods)
    assert "had not converged" in usual and "masked gradients" in one_step and "converged" not in one_step


def test_every_attack_has_its_paper():
    assert set(ATTACK_PAPERS) == {name for name, entry in ATTACKS.items() if entry.source}
    assert {paper for _, paper in ATTACK_PAPERS.values()} <= set(PAPERS)


@pytest.mark.parametrize("names", [ODD[:2], ODD[2:]])
def test_names_stay_text(here, names):
    main(["table", f"table.names=[{', '.join(names)}]", "table.baseline=plain"])
    assert [name.removeprefix("'") for name in rows_in("runs/paper/table.csv")] == names
    assert not any(name.startswith("=") for name in rows_in("runs/paper/table.csv"))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(Path("runs/paper/table.md").read_text("utf-8"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cells[place]] for place in (5, 10)] == [
        [("text", name)] for name in names
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_the_latex_compiles_within_the_margins_with_every_citation(here):
    for file, names in (("first", ODD[:2]), ("second", ODD[2:])):
        rn.table(names=names, baseline="plain", file=file)
    every = " ".join(latex_text(chr(code)) for code in [*range(1, 0x3D8), *range(0x2010, 0x2030), 0x2212, 0x221E])
    inputs = "".join(rf"\input{{runs/paper/{name}}}" for name in ("first", "second", "table", "second-methods"))
    Path("all.bib").write_text("".join(paper.bibtex(key) for key, paper in PAPERS.items()))
    Path("main.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\raggedright\par {every}"
        r"\nocite{*}\bibliographystyle{plain}\bibliography{all}\end{document}",
        "utf-8",
    )
    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "main"]
    runs = [
        subprocess.run(words, capture_output=True, errors="replace") for words in (latex, ["bibtex", "main"], latex)
    ]
    assert [run.returncode for run in runs] == [0, 0, 0], runs[0].stdout[-800:] + runs[2].stdout[-800:]
    assert "Warning" not in runs[1].stdout and "Missing character" not in Path("main.log").read_text("latin-1")
    assert "table.tex)" in runs[0].stdout.replace("\n", ""), "TeX had something to say of the usual table"
    cited = re.findall(r"\\cite\{(.*?)\}", Path("runs/paper/second-methods.tex").read_text("utf-8"))
    assert set(",".join(cited).split(",")) == set(re.findall(r"@\w+\{(\w+)", Path("runs/paper/second.bib").read_text()))


def entries(paths, **settings):
    shared = {"model.name": "Net", "defense.name": "none"} | settings
    return [
        Entry(shared | {"checkpoint": path}, f"/home/pgd_paper/run1/{path}", "", "", None) for path in paths.split()
    ]


@pytest.mark.parametrize(
    ("paths", "seeds", "rows"),
    [
        ("pgd/seed0/best.pt pgd/seed7/best.pt std/seed0/best.pt", "auto", {"pgd": 2, "std": 1}),
        ("pgd_s1.pt pgd_s2.pt pgd_awp_s1.pt pgd_awp_s2.pt", "auto", {"pgd": 2, "pgd_awp": 2}),
        ("a/run-1/model.pth.tar a/run-2/model.pth.tar b/run-3/model.pth.tar", "auto", {"a": 2, "b": 1}),
        ("seed=1/pgd.ckpt seed=42/pgd.ckpt seed=1/mart.ckpt", "auto", {"pgd": 2, "mart": 1}),
        ("pgdSeed1.pt pgdSeed2.pt", "auto", {"pgd": 2}),
        ("pgd_s7_seed0.pt pgd_s7_seed1.pt pgd_s8_seed0.pt", "auto", {"s7": 2, "s8": 1}),
        ("pgd_s10.pt pgd_s20.pt", "auto", {"s10": 1, "s20": 1}),
        ("rs_s0.25.pt rs_s1.00.pt", "auto", {"s0.25": 1, "s1.00": 1}),
        ("at_eps1.pt at_eps2.pt", "auto", {"eps1": 1, "eps2": 1}),
        ("at_eps_1.pt at_eps_2.pt", "auto", {"eps_1": 1, "eps_2": 1}),
        ("x/resnet18_final.pt x/resnet34_final.pt", "auto", {"resnet18": 1, "resnet34": 1}),
        ("pgd/0/last.pt pgd/1/last.pt", "auto", {"pgd/0": 1, "pgd/1": 1}),
        ("pgd/0/last.pt pgd/1/last.pt std/0/last.pt std/1/last.pt", "number", {"pgd": 2, "std": 2}),
        ("e4_0.pt e4_1.pt e8_0.pt e8_1.pt", "number", {"e4": 2, "e8": 2}),
        ("a/version_0/n.pt a/version_3/n.pt b/version_1/n.pt", "version", {"a": 2, "b": 1}),
        ("pgd_s1.pt pgd_s2.pt", "none", {"s1": 1, "s2": 1}),
        ("pgd/ckpt/best.pt pgd/ckpt/last.pt std/ckpt/last.pt", "auto", {"pgd/best": 1, "pgd/last": 1, "std/last": 1}),
        ("pgd.pt pgd_seed0.pt pgd_seed1.pt", "auto", {"pgd": 1, "pgd (seeds)": 2}),
        ("net.pt net.ckpt", "auto", {"net.pt": 1, "net.ckpt": 1}),
        ("wrn28seed0.pt wrn28seed1.pt wrn34seed0.pt", "auto", {"wrn28": 2, "wrn34": 1}),
        ("a/seeds/0/ep3.pt a/seeds/7/ep5.pt b/seed/0/ep4.pt", "auto", {"a": 2, "b": 1}),
        ("seeds/4_steps.pt seeds/8_steps.pt", "auto", {"4": 1, "8": 1}),
        ("trades/best.pt", "auto", {"trades": 1}),
        ("trial_0/best.pt trial_1/best.pt", "auto", {"trial_0": 1, "trial_1": 1}),
        ("a/seed0/version_3/epoch=9-step=100.ckpt a/seed1/version_0/epoch=7-step=80.ckpt", "auto", {"a": 2}),
        ("a/version_3/epoch=9-val_loss=0.31.ckpt a/version_4/epoch=7-val_loss=0.4.ckpt", "version", {"a": 2}),
        ("a/seed=0/2024-01-05/10-22-31/best.pt a/seed=1/2024-01-06/09-00-12/best.pt", "auto", {"a": 2}),
        ("2024-01-05/seed0.pt 2024-01-06/seed1.pt", "auto", {"2024-01-05/seed0": 1, "2024-01-06/seed1": 1}),
        ("seed0/epoch1.pt seed0/epoch2.pt seed1/epoch1.pt seed1/epoch2.pt", "auto", {"epoch1": 2, "epoch2": 2}),
        ("seed0/eps4_epoch1.pt seed1/eps8_epoch2.pt", "auto", {"seed0/eps4_epoch1": 1, "seed1/eps8_epoch2": 1}),
    ],
)
def test_rows_are_named_by_what_differs_and_only_seeds_are_averaged(paths, seeds, rows):
    assert {row.name: len(row.seeds) for row in rows_of(entries(paths), TableSettings(seeds=seeds))} == rows


def test_rows_follow_their_numbers_unless_the_files_were_listed_in_another_order():
    def order(paths, **settings):
        return " ".join(row.name for row in rows_of(entries(paths), TableSettings(**settings)))

    assert order("eps0.25.pt eps0.5.pt eps16.pt eps2.pt std.pt") == "eps0.25 eps0.5 eps2 eps16 std"
    assert order("std.pt ep10/seed0.pt ep10/seed1.pt ep9/seed0.pt", names="{ep9: A}") == "std A ep10"
    assert order("eps8.pt eps2.pt eps16.pt") == "eps8 eps2 eps16"
    with pytest.raises(rn.InputError, match="eps2, eps16 or that of the files, eps16, eps2"):
        order("eps16.pt eps2.pt", names="[A,B]")


def test_what_is_ambiguous_is_said_and_can_be_settled():
    unclear, usual = entries("pgd_0.pt pgd_1.pt std.pt"), TableSettings()
    assert "table.seeds=number" in notes_on(rows_of(unclear, usual), usual)[0]
    settled = TableSettings(names="{pgd_*: 'PGD, ours', std.pt: Madry's}", baseline="std")
    rows = rows_of(unclear, settled)
    assert {row.name: len(row.seeds) for row in rows} == {"PGD, ours": 2, "Madry's": 1}
    assert baseline_of(rows, settled) == "Madry's"

    mixed = entries("run-1.pt") + entries("run-2.pt", **{"model.name": "vgg16"})
    assert [row.name for row in rows_of(mixed, usual)] == ["run-1", "run-2"]
    with pytest.raises(rn.InputError, match=r"differ in model\.name"):
        rows_of(mixed, TableSettings(names=["one", "one"]))
    copies = [replace(entry, settings={"checkpoint": "same"}) for entry in entries("seed0.pt seed1.pt")]
    (row,) = rows_of(copies, usual)
    assert len(row.seeds) == 1 and "seed0.pt and seed1.pt hold the same weights" in notes_on([row], usual)[0]


@pytest.mark.parametrize("names", ["{pgd*: PGD, pgd_awp*: AWP}", "{pgd_awp*: AWP, pgd*: PGD}"])
def test_a_glob_takes_neither_a_narrower_ones_files_nor_all_in_a_folder_of_its_name(names):
    rows = rows_of(entries("pgd_a.pt pgd_b.pt pgd_awp.pt std.pt"), TableSettings(names=names))
    assert {row.name: len(row.seeds) for row in rows} == {"PGD": 2, "AWP": 1, "std": 1}


def test_norms_without_radii_take_the_usual_ones():
    assert AttackSettings.parse({"norm": ["linf", "L2"]}).balls == [("linf", "8/255"), ("l2", "0.5")]
