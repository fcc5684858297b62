"""One verdict's charts: accuracy by threat, against eps and by class, and each attack's progress."""

from collections.abc import Sequence

from robustnets.evaluation.estimates import Estimate, estimate_accuracy
from robustnets.evaluation.verdict import Verdict
from robustnets.quantities import format_eps
from robustnets.reports.charts import GREY, Chart, Series
from robustnets.reports.naming import is_trusted, unreliability
from robustnets.reports.phrases import counted
from robustnets.reports.results import Result
from robustnets.reports.studies import Study, grouped
from robustnets.reports.tables import Table
from robustnets.reports.wording import NORMS, in_words

_MOST_CLASSES = 20  # whose names fit under a chart
_LONGEST_NAME = 16
_MOST_LINES = 12  # of attacks, that a legend can tell apart


class Sweep:
    """Finds the verdicts that differ from one in eps alone."""

    def __init__(self, studies: Sequence[Study]) -> None:
        self._alike = grouped((one for study in studies for one in study.verdicts if is_trusted(one)), self._key)

    def points(self, result: Result, of_base: bool = False) -> dict[float, Estimate]:
        """Robust accuracy at every eps above 0 at which it was measured, from the smallest."""
        found: dict[float, Estimate] = {}
        for one in [*self._alike.get(self._key(result), []), result]:
            if verdict := one.verdict.undefended if of_base else one.verdict:
                found |= dict(verdict.curve) | {verdict.eps: verdict.robust}
        return {eps: found[eps] for eps in sorted(found) if eps}

    @staticmethod
    def _key(result: Result) -> str:
        settings = {key: value for key, value in result.settings.items() if key not in ("attack.eps", "attack.curve")}
        inputs = {role: digest for role, digest in result.record.inputs.items() if role != "undefended"}
        return repr((sorted(settings.items()), sorted(inputs.items()), result.record.revision))


def class_name(result: Result, label: int) -> str:
    """Also for an answer that is no class of the data."""
    names: Sequence[str] = result.held.get("classes", ())
    return names[label] if 0 <= label < len(names) else "no class" if label < 0 else f"class {label}"


def verdict_charts(result: Result, sweep: Sweep) -> list[Chart]:
    verdict = result.verdict
    charts = [_threat_chart(verdict)] if verdict.undefended or len(verdict.estimates) > 3 else []
    charts.append(_eps_chart(result, sweep))
    charts += [_class_chart(result)] if verdict.labels else []
    return charts + ([_progress_chart(verdict)] if verdict.attacks and verdict.eps else [])


def class_table(result: Result) -> Table:
    verdict = result.verdict
    places = grouped(range(len(verdict.labels)), verdict.labels.__getitem__)
    return [
        {"class": class_name(result, label), "images": len(rows)}
        | {
            name: estimate_accuracy([found.per_image[row] for row in rows])
            for name, found in (("clean", verdict.clean), ("robust", verdict.robust))
        }
        for label, rows in sorted(places.items())
    ]


def _threat_chart(verdict: Verdict) -> Chart:
    sides = [("defended" * bool(verdict.undefended), verdict.estimates, 0)]
    sides += [("base", verdict.base_estimates, GREY)] if verdict.undefended else []
    series = [
        Series.of_estimates(name, list(map(in_words, found)), list(found.values()), "bars", colour)
        for name, found, colour in sides
    ]
    return Chart("Accuracy by threat", "threat", _marked(verdict), series, (0, 100))


def _eps_chart(result: Result, sweep: Sweep) -> Chart:
    verdict, series = result.verdict, []
    scale, label = (255, "L∞ eps, in 255ths") if verdict.norm == "linf" else (1, f"{NORMS[verdict.norm]} eps")
    sides = [("base", verdict.undefended, GREY), ("defended" * bool(verdict.undefended), verdict, 0)]
    for name, judged, colour in sides:
        if judged:
            points = {0.0: judged.clean} | sweep.points(result, of_base=judged is not verdict)
            radii = [round(scale * eps, 6) for eps in points]
            series.append(Series.of_estimates(name, radii, list(points.values()), "curve", colour))
    more = f" For more, set attack.curve=[{format_eps(verdict.eps / 2)},{format_eps(verdict.eps / 4)}]."
    caption = "Only the marked points were measured." + more * (len(series[-1].x) == 2)
    return Chart("Accuracy against eps", label, _marked(verdict), series, (0, 100), caption=caption)


def _class_chart(result: Result) -> Chart:
    rows = every = class_table(result)
    caption = f"About {counted(round(len(result.verdict.labels) / len(rows)), 'image')} a class, with 95% intervals."
    if len(rows) > _MOST_CLASSES:
        rows = sorted(rows, key=lambda row: (row["robust"].value, -row["images"]))[:_MOST_CLASSES]
        caption = f"The {_MOST_CLASSES} least robust of {len(every):,} classes. {caption}"
    full = [row["class"] for row in rows]
    names = [name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…" for name in full]
    if len(set(names)) < len(names):
        names = [f"{place}. {name}" for place, name in enumerate(names, 1)]
    series = [
        Series.of_estimates(name, names, [row[name] for row in rows], "bars", colour, full)
        for name, colour in (("clean", 4), ("robust", 0))
    ]
    return Chart("Accuracy by class", "true class", _marked(result.verdict), series, (0, 100), caption=caption)


def _progress_chart(verdict: Verdict) -> Chart:
    """Of the attacks on the model itself. One on another network never sees the model's answers."""
    direct = [one for one in verdict.attacks if one.source in ("whitebox", "query")] or verdict.attacks
    strongest = sorted(direct, key=lambda one: one.accuracy.value)[:_MOST_LINES]
    series = []
    for colour, attack in enumerate(strongest):
        name = attack.attack + f" ({in_words(attack.source)})" * (attack.source not in f"whitebox {attack.attack}")
        calls = [calls for calls, _ in attack.progress]
        if calls:
            accuracies = [round(100 * accuracy, 2) for _, accuracy in attack.progress]
            series.append(Series("", calls, accuracies, "line", colour, notes=[name] * len(calls)))
        mean_calls = max(1, round((attack.queries + attack.gradients) / len(verdict.clean.per_image)))
        series.append(Series(name, calls[-1:] or [mean_calls], [round(100 * attack.accuracy.value, 2)], "mark", colour))
    ends = [1, max(2, *(float(one.x[-1]) for one in series))]
    series.append(Series("robust", ends, [round(100 * verdict.robust.value, 2)] * 2, "guide"))
    caption = "A dot is an attack's final score."
    caption += " Its line is the accuracy that it saw on the way." * any(one.progress for one in strongest)
    caption += " The table below has the other attacks." * (len(strongest) < len(verdict.attacks))
    x_label = "calls of the model on an image"
    return Chart("Each attack's progress", x_label, _marked(verdict), series, (0, 100), x_log=True, caption=caption)


def _marked(verdict: Verdict) -> str:
    """On the axis, as an exported figure has no title."""
    return "accuracy, %" + " (unreliable)" * bool(unreliability(verdict))
