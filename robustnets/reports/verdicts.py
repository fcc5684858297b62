"""The report's account of verdicts: one table of them all, and a panel for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from robustnets.attacks.approximations import OWN
from robustnets.evaluation.examples import LONGEST_SIDE, RULE, Example
from robustnets.evaluation.request import THREATS
from robustnets.reports import checklist, figures, tables
from robustnets.reports.cells import Cell, cell_of, heading_of
from robustnets.reports.curves import Sweep, class_name, class_table, verdict_charts
from robustnets.reports.naming import describe_base, unreliability
from robustnets.reports.page import Block, Picture
from robustnets.reports.paper.entries import superseded, typed_eps
from robustnets.reports.phrases import counted, listing
from robustnets.reports.results import Result
from robustnets.reports.studies import Study
from robustnets.reports.wording import (
    FURTHER_TERMS,
    NORMS,
    TERMS,
    ball_of,
    capital,
    in_words,
    is_defended,
    verdict_labels,
    with_file_names,
)

_EXPORTED = 12  # verdicts whose charts also become files, which take about a second for each
_PICTURE_BYTES = 8_000_000  # of all examples on a page: those of 150 verdicts on CIFAR-10, or of 25 on photographs
_LISTED = 12  # verdicts; a longer list would push all that follows out of sight
_MOST_ROWS = 100  # classes in a table; `Verdict.by_class` has any number
_NO_DEFENSE = ("undefended", "the checkpoint")


def verdict_blocks(studies: Sequence[Study], examples: bool) -> Iterator[Block]:
    """Without `examples`, no image of the data set is shown."""
    named = with_file_names(studies)
    if not (labels := verdict_labels(named)):
        return
    anchors = {result: f"verdict-{number}" for number, result in enumerate(labels, 1)}
    replaced = superseded(list(labels))
    rows = [_overview_row(result, label, anchors[result], result in replaced) for result, label in labels.items()]
    yield Block(
        "Accuracy under attack",
        2,
        table=tables.sweep_table(studies),
        shown=rows,
        terms=TERMS | {heading_of(key): FURTHER_TERMS[key] for key in tables.columns_of(rows) if key in FURTHER_TERMS},
        charts=figures.sweep_charts(named),
        name="verdicts",
    )
    # Each model's first verdict comes before any model's second, where not all can be served.
    turns = [
        (number, result, f"{study.title} verdict {number}{result.older}")
        for study in studies
        for number, result in enumerate(study.headline_verdicts, 1)
    ]
    names = {result: name for _, result, name in sorted(turns, key=lambda turn: turn[0])}
    room, hidden = _PICTURE_BYTES, {}
    for result in dict.fromkeys([*names, *labels]):
        room -= sum(len(one.clean + one.adversarial + one.difference) for one in result.verdict.examples)
        if not examples:
            hidden[result] = "Images are left out of this page."
        elif room < 0:
            hidden[result] = "Its images are left out to keep this page small; they are in the verdict's file."
    sweep, exported = Sweep(studies), list(names)[:_EXPORTED]
    opened = max(names or labels, key=_has_to_show)

    def panel(result: Result) -> Iterator[Block]:
        name, opening = names.get(result, ""), _opening(result, labels[result])
        yield replace(opening, anchor=anchors[result], panel="open" if result is opened else "closed")
        yield _examples(result, hidden.get(result))
        charts = verdict_charts(result, sweep)
        yield Block("Where accuracy is lost", 4, charts=charts, name=f"{name} charts" * (result in exported))
        yield from _folded_tables(result, name)
        yield _checks(result, sweep)
        yield Block(table=tables.settings_table([result]), folded="Settings, versions and hardware")

    yield Block("Each verdict in detail", 2, "Click on a verdict to open or close it." * (len(labels) > 1))
    if len(labels) <= _LISTED:
        yield from (block for result in labels for block in panel(result))
        return
    yield from panel(opened)
    yield Block(f"The other {len(labels) - 1} verdicts", panel="closed")
    yield from (replace(block, level=block.level + 1) for one in labels if one is not opened for block in panel(one))


def _has_to_show(result: Result) -> tuple[int, bool]:
    outcomes = [example.outcome for example in result.verdict.examples]
    return outcomes.count("fooled"), bool(outcomes)


def _overview_row(result: Result, label: Mapping[str, str], anchor: str, is_replaced: bool) -> dict[str, Any]:
    verdict = result.verdict
    defense = (
        label["defense"]
        if label["defense"] not in _NO_DEFENSE
        else "no defense" * ("checkpoint" not in result.settings)
    )
    notes = [
        "since replaced" * is_replaced,
        "unreliable" * bool(unreliability(verdict)),
        "no white-box attack" * ("whitebox" not in verdict.estimates),
        counted(len(verdict.warnings), "warning") * bool(verdict.warnings),
    ]
    return {
        "model": Cell(label["model"], "; ".join(filter(None, [defense, label["settings"]])), anchor=anchor),
        "eps": Cell(typed_eps(result), NORMS[verdict.norm], "number"),
        "images": len(verdict.clean.per_image),
        "clean": verdict.clean,
        "robust": replace(cell_of(verdict.robust), style="number headline" + " alarm" * bool(verdict.unreliable)),
        "robust gain": tables.Difference(verdict.difference()["robust"]) if verdict.undefended else None,
        **{threat: verdict.estimates.get(threat) for threat in reversed(THREATS)},
        **verdict.extras,
        "caution": Cell(", ".join(filter(None, notes)), style="alarm") if any(notes) else None,
    }


def _opening(result: Result, label: Mapping[str, str]) -> Block:
    verdict, stored = result.verdict, result.held["verdict"]
    is_plain = label["defense"] in _NO_DEFENSE
    heading = f"{label['model']}{', defended,' * is_defended(result)} at {ball_of(result)}"
    aside = [
        f"Robust {verdict.robust}{', unreliable' * bool(unreliability(verdict))}",
        f"clean {verdict.clean.value:.1%}",
    ]
    aside += [label["defense"] * (not is_plain), label["settings"]]
    text = f"The attacks ran on {counted(len(verdict.clean.per_image), 'test image')}."
    if verdict.random:
        text += f" The model is random, so each was scored on {verdict.draws} fresh draws."
    if change := result.clean_change:
        text += (
            f" On {len(change.per_image):,} clean images, the defense changes accuracy by {change.in_points()} points."
        )
    text += describe_base(result)
    if verdict.approximation not in (None, OWN):
        text += f" The attack's gradients came from: {verdict.approximation}."
    warnings = [f"Unreliable: {why}"] if (why := unreliability(verdict)) else []
    warnings += ["An older revision of the evaluator gave this verdict; run it again."] * result.record.outdated
    warnings += [warning for warning in verdict.warnings if warning != verdict.unreliable]
    warnings += [f"Base: {warning}" for warning in (verdict.undefended.warnings if verdict.undefended else [])]
    if "examples" not in stored:
        lacks = ["example images", "the attacks' progress", "a record of its checks"]
        lacks += ["class names" if verdict.labels else "accuracy by class"]
        again = "" if result.record.outdated else f" To get them, delete {result.path.name} and evaluate again."
        warnings.append(f"This verdict is from an earlier release, and lacks {listing(lacks)}.{again}")
    return Block(heading, text=text, aside=" · ".join(filter(None, aside)), warnings=warnings)


def _threats(result: Result, name: str) -> Block:
    table = tables.threat_table(result.verdict)
    shown = [_threat_row(row) for row in table if "skipped" not in row.values()]
    skipped = [f"{in_words(threat)} ({why})" for threat, why in result.verdict.threats.items() if isinstance(why, str)]
    terms = {"Threat": "what the attacker has."} | ({"Not measured": "; ".join(skipped) + "."} if skipped else {})
    return Block(table=table, shown=shown, terms=terms, folded="Each threat", name=name)


def _threat_row(row: Mapping[str, Any]) -> dict[str, Any]:
    name = {"clean": "none (clean)", "robust": "all (robust)"}.get(row["threat"]) or in_words(row["threat"])
    cells = {key: value for key, value in row.items() if key != "notes"} | {"threat": capital(name)}
    if row["threat"] != "robust":
        return cells
    bold = {key: cell_of(value) for key, value in cells.items() if value is not None}
    return {key: replace(cell, style=f"{cell.style} headline") for key, cell in bold.items()}


def _examples(result: Result, hidden: str | None) -> Block:
    examples = result.verdict.examples
    if not examples:
        is_older = "examples" not in result.held["verdict"]
        return Block(text="No example images were kept with this verdict." * (not is_older))
    if hidden:
        return Block(text=hidden)
    which = RULE if examples[0].outcome != "wrong already" else "the first images, as the model got no clean one right"
    text = (
        f"Nobody chose them: they are {which}. Under each is the model's answer"
        + (", with the share of its draws that gave it. " if result.verdict.random else ". ")
        + f"The difference is magnified, and grey is no change. Images over {LONGEST_SIDE} pixels are shrunk."
    )
    return Block("Adversarial examples", 4, text, strips=[_strip(result, example) for example in examples])


def _strip(result: Result, example: Example) -> tuple[str, list[Picture]]:
    def answered(png: str, title: str, answer: int, share: float) -> Picture:
        is_right = answer == example.label
        caption = f"{'✓' if is_right else '✗'} {class_name(result, answer)}" + f" ({share:.0%})" * result.verdict.random
        return Picture(png, title, caption, "good" if is_right else "bad")

    change = f"up to {255 * example.largest_change:.3g}/255" if example.largest_change else "none"
    return f"Image {example.row}, labelled {class_name(result, example.label)}: {example.outcome}", [
        answered(example.clean, "Clean", example.clean_answer, example.clean_share),
        answered(example.adversarial, "Adversarial", example.adversarial_answer, example.adversarial_share),
        Picture(example.difference, "Difference", change),
    ]


def _folded_tables(result: Result, name: str) -> Iterator[Block]:
    yield _threats(result, name)
    attacks = tables.attack_table(result.verdict)
    shown = [row | {"threat": in_words(row["threat"].replace(", ", "_"))} for row in attacks]
    terms = {
        "Adaptive": "our own PGD, with restarts and target classes, which goes on for as long as that pays.",
        "Call": "one answer or one gradient of the model, for one image.",
    }
    yield Block(
        table=attacks, shown=shown, terms=terms, folded="Each attack on its own", name=name and f"{name} attacks"
    )
    yield Block(table=tables.extras_table(result.verdict), folded="Further values of eps, and repeated submissions")
    if len(classes := class_table(result)) <= _MOST_ROWS:
        yield Block(table=classes, folded="Each class")


def _checks(result: Result, sweep: Sweep) -> Block:
    text = (
        "They look for signs that robust accuracy is too high, after the checklist of Carlini et al. (2019, “On "
        "Evaluating Adversarial Robustness”, arXiv 1902.06705). Passing them does not prove that a model is robust. "
        "“Done” marks a step that has no test to pass."
    )
    return Block("Checks", 4, text, checks=checklist.checklist(result, sweep))
