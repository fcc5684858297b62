"""The report's account of training: accuracy, convergence and curves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from robustnets.reports import tables
from robustnets.reports.cells import Cell
from robustnets.reports.charts import GREY, Chart, Series
from robustnets.reports.page import Block
from robustnets.reports.phrases import counted
from robustnets.reports.results import Result
from robustnets.reports.studies import Study
from robustnets.reports.wording import with_file_names
from robustnets.training import convergence

_KINDS = {
    "seed": "trained on all the training images, from an initialisation of its own.",
    "bootstrap": "trained on a resample of them, drawn with replacement.",
    "paired": "a bootstrap replicate that starts from the initialisation of the network that is defended.",
    "subsample": "trained on a share of the training images, drawn without replacement.",
    "crossed": "trained on one of several resamples, from one of several initialisations, in every combination.",
}
_HEADINGS = {"test": "Test accuracy", "out of bag": "Out-of-bag accuracy"}
_CONVERGED = (
    f"the network errs on at most {convergence.MOST_ERROR:.0%} of its own training images, and over the last "
    f"{convergence.LAST_SHARE:.0%} of its epochs its loss moved by at most {convergence.MOST_LOSS_CHANGE:g} and the "
    f"distribution of each layer's weights by at most {convergence.MOST_LAW_CHANGE:g} standard deviations."
)
_LAWS = {
    "weight_spread": ("Spread of the weights", "median layer, over its initial spread"),
    "weight_kurtosis": ("Tails of the weights", "median layer's excess kurtosis"),
    "law_change": ("Change of the laws in an epoch", "largest, in standard deviations"),
}
_ACCURACIES = {"train_accuracy": ("training", GREY), "val_accuracy": ("clean validation", 0)}
_ACCURACIES |= {"val_robust_accuracy": ("robust validation", 5)}
_MARKED_EPOCHS = 12  # beyond them, a marker for each would hide the lines


def convergence_sentence(studies: Sequence[Study]) -> str | None:
    sound = [result for study in studies for result in study.sound_replicates]
    if not sound:
        return None
    met = list(map(_converged, sound))
    networks = "the trained network" if len(met) == 1 else f"the {len(met)} trained networks"

    def some(count: int) -> str:
        return networks if count == len(met) else f"{count} of {networks}"

    if False in met:
        text = f"{some(met.count(False))} stopped short of convergence, after {_epochs(sound, False)}"
    elif None in met:
        text = f"it was not recorded whether {some(met.count(None))} converged in {_epochs(sound, None)}"
    else:
        text = f"{some(len(met))} converged"
    return f"{text[0].upper()}{text[1:]}."


def shortness(studies: Sequence[Study]) -> list[str]:
    """A warning, if any replicate stopped short of convergence. Robust training is not meant to fit all its images."""
    studies = [one for one in studies if one.origin.get("recipe.adversary", "none") == "none"]
    if all(_converged(result) is not False for study in studies for result in study.sound_replicates):
        return []
    return [f"{convergence_sentence(studies)} Results may differ for networks that converge; see recipe=converged."]


def training_blocks(studies: Sequence[Study]) -> Iterator[Block]:
    """All models together."""
    if not (table := tables.accuracy_table(studies)):
        return
    groups = [group for study in studies for group in study.kinds.values()]
    shown = [
        row | {"converged": _tally(group), "epochs": Cell(_epochs(group).rpartition(" ")[0], style="number")}
        for row, group in zip(tables.accuracy_table(with_file_names(studies)), groups, strict=True)
    ]
    kinds = {result.settings["design.kind"] for group in groups for result in group}
    terms = {"Replicate": "one trained network. Accuracies are means over those of a kind."}
    terms |= {kind.capitalize(): meaning for kind, meaning in _KINDS.items() if kind in kinds}
    if any(row["out of bag"] for row in table):
        terms["Out of bag"] = "the training images that a replicate's resample left out."
    yield Block(
        "Training",
        2,
        warnings=shortness(studies),
        table=table,
        shown=shown,
        headings=_HEADINGS,
        terms=terms | {"Converged": _CONVERGED},
        name="accuracy",
    )


def replicate_blocks(study: Study) -> Iterator[Block]:
    """One model's curves."""
    if not (table := tables.replicate_table(study)):
        return
    results = [result for group in study.kinds.values() for result in group]
    shown = [
        {key: value for key, value in row.items() if key != "file"}
        | {"kept epoch": result.held.get("best_epoch")}
        | {"converged": {True: "yes", False: "no", None: None}[_converged(result)]}
        | {
            "training error": tables.Percent(rule["training_error"])
            if (rule := result.held.get("convergence"))
            else None
        }
        | {"file": row["file"]}
        for row, result in zip(table, results, strict=True)
    ]
    charts = [_course(study, "train_loss", "Training loss", "loss"), _accuracy_chart(study)]
    yield Block(
        "Training curves",
        text="Each line is one replicate.",
        warnings=[
            f"{row['replicate']} is left out: {row['status']}." for row in table if not row["status"].startswith("ok")
        ],
        charts=[chart for chart in charts if chart.series],
        table=table,
        shown=shown,
        headings=_HEADINGS,
        folded="Each replicate",
        name=f"{study.title} replicates",
    )
    charts = [_course(study, key, *words) for key, words in _LAWS.items()]
    if charts := [chart for chart in charts if chart.series]:
        text = (
            "A layer's law is the distribution of its weights, and their spread is its standard deviation. Excess "
            "kurtosis is 0 for a normal law, and higher for heavier tails. The lines flatten as training converges."
        )
        yield Block("The laws through training", text=text, charts=charts, name=f"{study.title} laws through training")


def _converged(result: Result) -> bool | None:
    return result.held.get("convergence", {}).get("met")


def _epochs(results: Sequence[Result], *outcomes: bool | None) -> str:
    """Of all, or of those with such an outcome."""
    counts = [len(one.held["history"]) for one in results if not outcomes or _converged(one) in outcomes]
    return f"{min(counts)} to " * (min(counts) < max(counts)) + counted(max(counts), "epoch")


def _tally(group: Sequence[Result]) -> Cell:
    met = [_converged(result) for result in group if result.held["status"] == "ok"]
    if set(met) <= {None}:
        return Cell("not recorded" * bool(met), style="short")
    unknown = f"{met.count(None)} not recorded" * (None in met)
    return Cell(f"{met.count(True)} of {len(met)}", unknown, "number" + " alarm" * (False in met))


def _line(name: str, history: Sequence[Mapping[str, Any]], key: str, colour: int, scale: float = 1) -> list[Series]:
    points = {epoch: float(f"{scale * row[key]:.4g}") for epoch, row in enumerate(history, 1) if key in row}
    style: Any = "curve" if len(points) <= _MARKED_EPOCHS else "line"
    return [Series(name, list(points), list(points.values()), style, colour)] if points else []


def _course(study: Study, key: str, title: str, label: str) -> Chart:
    series: list[Series] = []
    for colour, (kind, group) in enumerate(study.kinds.items()):
        first = len(series)
        for result in (result for result in group if result.held["status"] == "ok"):
            series += _line(kind * (len(series) == first), result.held["history"], key, colour)
    return Chart(title, "epoch", label, series)


def _accuracy_chart(study: Study) -> Chart:
    series: list[Series] = []
    for key, (name, colour) in _ACCURACIES.items():
        first = len(series)
        for result in study.sound_replicates:
            series += _line(name * (len(series) == first), result.held["history"], key, colour, 100)
    kept = [
        (epoch, round(100 * row[key], 2))
        for result in study.sound_replicates
        for epoch, row in enumerate(result.held["history"], 1)
        for key in ("val_accuracy", "val_robust_accuracy")
        if key in row and epoch == result.held.get("best_epoch", len(result.held["history"]))
    ]
    if not kept:
        return Chart("Accuracy through training", "epoch", "accuracy, %", series)
    series.append(Series("kept epoch", [epoch for epoch, _ in kept], [value for _, value in kept], "ring"))
    caption = "Validation images are held out of training. A ring marks the epoch whose weights were kept."
    if any(one.name == "robust validation" for one in series):
        caption += " Robust validation uses a quick attack; a verdict may be lower."
    return Chart("Accuracy through training", "epoch", "accuracy, %", series, caption=caption)
