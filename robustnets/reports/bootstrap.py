"""The bootstrap's part of the report and of the terminal's summary."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from robustnets.evaluation.estimates import Estimate
from robustnets.reports.charts import Chart, Series
from robustnets.reports.page import Block
from robustnets.reports.results import Result, of_kind
from robustnets.reports.studies import Study
from robustnets.reports.tables import Percent, Table
from robustnets.uncertainty.agreement import CANNOT, PARTLY, POORLY, WELL, unaligned_lines

_BLUE, _ORANGE, _GREY = 0, 1, 6
_NAMES = {"single": "a single network", "bagged": "the bagged model"}
_WORDS = {WELL: "lined up well", PARTLY: "lined up partly", POORLY: "did not line up", CANNOT: "cannot be lined up"}
_WEIGHT_TERMS = {
    "Similarity": "the cosine between a layer and the first replicate's, once their units are matched.",
    "Shuffled": "the same, for layers whose weights were dealt out at random.",
    "Weight, standard error": "root mean squares over the tensor, of each weight's mean and of its spread.",
    "Share": "of the variance between replicates that comes from the data, from the seed, or from their interaction.",
}
_BAGGING_TERMS = {
    "Out of bag": "accuracy on training images, each judged only by the replicates that never saw it.",
    "ECE": "the expected calibration error: the mean gap between confidence and accuracy. Lower is better.",
    "NLL, Brier": "the negative log-likelihood and the squared error of the probabilities. Lower is better.",
}


def bootstraps_of(study: Study) -> list[Result]:
    """For each kind of replicate, the newest revision's bootstrap of the most."""
    found = of_kind(study.results, "bootstrap")
    found.sort(key=lambda result: (result.record.revision, result.held["replicates"]))
    return list({result.settings["group"]: result for result in found}.values())


def bootstrap_blocks(study: Study) -> Iterator[Block]:
    for result in bootstraps_of(study):
        held, name = result.held, f"{study.title} {result.settings['group']}"
        if "rows" not in held:
            yield Block(f"Each weight across {_whose(result)}", warnings=warnings_of(result))
            continue
        yield Block(
            f"Each weight across {_whose(result)}",
            text=f"{alignment_line(result)} Units are first put in the order of the first replicate's. Only where "
            "a layer lines up better than shuffled ones, whose weights were dealt out at random and then matched in "
            "the same way, is a weight the same weight in each replicate.",
            terms=_WEIGHT_TERMS,
            warnings=warnings_of(result),
            charts=[_alignment_chart(held["rows"])] if any(row["similarity"] for row in held["rows"]) else [],
            table=weight_table(result),
            folded="Each tensor",
            name=f"{name} alignment{result.older}",
        )
        yield Block(
            text="The first weights of each tensor. An interval says where one more replicate's would fall.",
            gallery={row["tensor"]: [_weight_chart(row)] for row in held["rows"]},
            name=f"{name} first weights{result.older}",
        )
        if answers := held.get("predictions"):
            yield Block(
                f"Each prediction across {_whose(result)}",
                text=f"{prediction_line(result)} The bagged model is their mean probability.",
                terms=_BAGGING_TERMS,
                charts=[_interval_chart(answers["shown"]), _reliability_chart(answers["reliability"])],
                table=bagging_table(result),
                name=f"{name} bagging{result.older}",
            )


def warnings_of(result: Result) -> list[str]:
    return [*result.held["notes"], *unaligned_lines(result.held.get("unaligned", {}))]


def alignment_line(result: Result) -> str:
    words = Counter(row["lined_up"] for row in result.held["rows"] if row["similarity"] is not None)
    counts = [f"{words[word]} {said}" for word, said in _WORDS.items() if words[word]]
    return f"Of the layers of {_whose(result)}, {', '.join(counts)}." if counts else "No layer's units were reordered."


def prediction_line(result: Result) -> str:
    answers = result.held["predictions"]
    line = f"On {answers['images']:,} test images, two replicates disagree on {answers['disagreement']:.1%}."
    if split := answers["variance"]:
        both = "" if split["interaction"] is None else f", with {split['interaction']:.0%} from their interaction"
        shares = f"{split['data']:.0%} is from the data and {split['seed']:.0%} from the seed{both}"
        line += f" Of the variance of their probabilities, {shares}."
    return line


def weight_table(result: Result) -> Table:
    return [
        {key.replace("_", " "): row[key] for key in ("tensor", "lined_up")}
        | {key: None if row[key] is None else round(row[key], 3) for key in ("similarity", "shuffled")}
        | {"weight": row["weight"], "standard error": row["standard_error"]}
        | {f"{part} share": Percent(share) for part, share in (row["variance"] or {}).items()}
        for row in result.held["rows"]
    ]


def bagging_table(result: Result) -> Table:
    answers = result.held["predictions"]
    return [
        {"model": _NAMES[name], "test accuracy": Percent(scores["accuracy"])}
        | {"out of bag": Estimate(**answers["out_of_bag"][name]) if "out_of_bag" in answers else None}
        | {"ECE": scores["ece"], "NLL": scores["nll"], "Brier": scores["brier"]}
        for name, scores in answers["calibration"].items()
    ]


def _whose(result: Result) -> str:
    group = result.settings["group"]
    return f"{result.held['replicates']} {group}{' replicates' * (group != 'checkpoints')}{result.older}"


def _alignment_chart(rows: list[dict[str, Any]]) -> Chart:
    layers = [row for row in rows if row["similarity"] is not None]
    places, names = list(range(1, len(layers) + 1)), [row["tensor"] for row in layers]
    series = [
        Series(label, places, [round(row[key], 3) for row in layers], "curve", colour, notes=names)
        for label, key, colour in (("replicates", "similarity", _BLUE), ("shuffled", "shuffled", _GREY))
    ]
    return Chart("How well each layer lined up", "layer", "cosine with the first replicate", series, (0, 1.02))


def _weight_chart(row: dict[str, Any]) -> Chart:
    first = row["first"]
    places = list(range(len(first["mean"])))
    beside = [place + 0.15 for _ in first["values"] for place in places]
    series = [
        Series("replicates", beside, [value for one in first["values"] for value in one], "points", _GREY),
        Series("mean, with 95% interval", places, first["mean"], "points", _BLUE, first["low"], first["high"]),
    ]
    said = _WORDS.get(row["lined_up"], "has no units to line up")
    return Chart(f"{row['tensor']} ({said})", "position in the tensor", "value", series)


def _interval_chart(shown: dict[str, Any]) -> Chart:
    ranks = [round(100 * place / max(len(shown["rows"]) - 1, 1), 1) for place in range(len(shown["rows"]))]
    notes = [f"test image {row}" for row in shown["rows"]]
    series = Series(
        "bagged, with 95% interval", ranks, shown["mean"], "points", _BLUE, shown["low"], shown["high"], notes
    )
    x_label = "test images from hardest to easiest, percentile"
    return Chart("The probability of the true class", x_label, "probability", [series], (-0.02, 1.02))


def _reliability_chart(curves: dict[str, Any]) -> Chart:
    colours = {"single": _ORANGE, "bagged": _BLUE}
    series = [Series(_NAMES[name], x, y, "curve", colours[name]) for name, (x, y) in curves.items()]
    return Chart("Calibration", "confidence", "accuracy", [*series, Series("", [0, 1], [0, 1], "guide")], (-0.02, 1.02))
