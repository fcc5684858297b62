"""Results as tables, which the terminal, the page and the exports all show."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from robustnets.distribution.comparison import Comparison
from robustnets.evaluation.estimates import Estimate
from robustnets.evaluation.verdict import Verdict
from robustnets.quantities import format_eps
from robustnets.reports.naming import describe_defense, remarks, short_name
from robustnets.reports.paper.entries import file_of
from robustnets.reports.paper.paths import relative
from robustnets.reports.results import Result
from robustnets.reports.studies import Study, shown, swept, told_apart

_MOST_SETTINGS = 5  # columns; beyond them, a defense is described in words


@dataclass(frozen=True)
class Difference:
    """An estimate to show in points, with a sign."""

    estimate: Estimate

    def __str__(self) -> str:
        return self.estimate.in_points()


@dataclass(frozen=True)
class Percent:
    value: float

    def __str__(self) -> str:
        return f"{100 * self.value:.1f}%"


Table = list[dict[str, Any]]
"""Rows of text, numbers, `Percent`, `Estimate` and `Difference`. A row may lack a column."""


def columns_of(table: Table) -> list[str]:
    return [
        key
        for key in dict.fromkeys(key for row in table for key in row)
        if any(row.get(key) is not None for row in table)
    ]


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def as_numbers(table: Table) -> Table:
    """Only numbers and text: shares in full, and an interval's ends in columns of their own."""
    rows: Table = []
    for row in table:
        rows.append({})
        for column, value in row.items():
            column = column.removesuffix(", points")
            if isinstance(value, Difference | Percent):
                value = value.estimate if isinstance(value, Difference) else value.value
            if isinstance(value, Estimate):
                rows[-1] |= {column: value.value, f"{column} low": value.low, f"{column} high": value.high}
            else:
                rows[-1][column] = value if isinstance(value, int | float | None) else str(value).strip()
    return rows


def accuracy_table(studies: Sequence[Study]) -> Table:
    """Each kind of replicate: the mean and standard deviation over the sound ones."""
    rows = []
    for study in studies:
        for kind, group in study.kinds.items():
            sound = [result.held for result in group if result.held["status"] == "ok"]
            tests, bags = ([held[key] for held in sound if key in held] for key in ("test_accuracy", "oob_accuracy"))
            met = [held["convergence"]["met"] for held in sound if "convergence" in held]
            rows.append(
                {
                    "model": study.title,
                    "kind": kind,
                    "replicates": len(sound),
                    "left out": len(group) - len(sound) or None,
                    "test": Percent(statistics.mean(tests)) if tests else None,
                    "sd": Percent(statistics.stdev(tests)) if len(tests) > 1 else None,
                    "out of bag": Percent(statistics.mean(bags)) if bags else None,
                    "converged": sum(met) if met else None,
                }
            )
    return rows


def replicate_table(study: Study) -> Table:
    return [
        {
            "replicate": f"{kind} {result.settings['design.index']}",
            "status": result.held["status"] + result.older,
            "test": Percent(result.held["test_accuracy"]),
            "out of bag": Percent(result.held["oob_accuracy"]) if "oob_accuracy" in result.held else None,
            "file": result.path.name,
        }
        for kind, group in study.kinds.items()
        for result in group
    ]


def law_table(laws: Result) -> Table:
    rows = []
    for name, law in laws.held["laws"].items():
        evidence = law["evidence"]
        row = {"tensor": name, "family": law["family"]} | {
            key: evidence.get(key) for key in ("std", "spread", "kurtosis")
        }
        rows.append(
            row
            | {
                "KS": evidence.get("ks"),
                "dead": Percent(law["dead"]) if law.get("dead") else None,
                "parameters": parameter_text(law),
            }
        )
    return rows


def parameter_text(law: dict[str, Any]) -> str | None:
    """A law's single-number parameters, each with its interval where it has one."""
    intervals = law["evidence"].get("intervals", {})
    parts = [
        f"{name} {value:.3g}" + (" [{:.3g}, {:.3g}]".format(*intervals[name]) if name in intervals else "")
        for name, value in law.get("parameters", {}).items()
        if isinstance(value, float)
    ]
    return "; ".join(parts) or None


def family_counts(laws: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{family} {count}" for family, count in Counter(law["family"] for law in laws).most_common())


def comparison_table(comparison: Result) -> Table:
    first, second = comparison.settings["groups"]
    names = {"within_a": f"within {first}", "within_b": f"within {second}", "p_value": "p"}
    return [
        {names.get(key, key): value for key, value in row.items() if key != "dimensions"}
        for row in comparison.held["rows"]
    ]


def comparison_line(comparison: Result) -> str:
    held, (first, second) = comparison.held, comparison.settings["groups"]
    counts = Counter(row["conclusion"] for row in held["rows"])
    test = "" if held["p_value"] is None else f" (p = {held['p_value']:.2g})"
    tensors = "; ".join(f"{conclusion}: {count}" for conclusion, count in counts.most_common())
    groups = f"{held['sizes'][0]} {first} against {held['sizes'][1]} {second}{comparison.older}"
    ratio = Comparison(**held).ratio_text()
    size = f"{first.capitalize()} laws lie {ratio} times as far from {second} laws as those lie from each other. "
    return f"{size * bool(ratio)}{groups}: {held['conclusion']}{test}. Tensors by conclusion: {tensors}."


def variance_table(variance: Result) -> Table:
    return [
        {key: value if key == "tensor" else Percent(value) for key, value in row.items()}
        for row in variance.held["rows"]
    ]


def threat_table(verdict: Verdict) -> Table:
    """A defense beside its base, or a network alone."""
    shown_rows: dict[str, Estimate | str] = {"clean": verdict.clean}
    notes = {"robust": "; ".join(remarks(verdict)) or None}
    for threat, found in verdict.threats.items():
        if not isinstance(found, str):
            shown_rows[threat] = found
        elif found != "not asked for":
            shown_rows[threat], notes[threat] = "skipped", found
        if threat == "graybox" and len(verdict.graybox) > 1:
            shown_rows |= {
                f"  from the {part}" + " ensemble" * (part == "served"): found
                for part, found in verdict.graybox.items()
            }
    shown_rows["robust"] = verdict.robust
    shown_rows |= verdict.extras
    if not verdict.undefended:
        return [{"threat": name, "accuracy": found, "notes": notes.get(name)} for name, found in shown_rows.items()]
    gains, base = verdict.difference(), verdict.base_estimates
    return [
        {
            "threat": name,
            "base": base.get(name),
            "defended": found,
            "gain, points": Difference(gains[name]) if name in gains else None,
            "notes": notes.get(name),
        }
        for name, found in shown_rows.items()
    ]


def attack_table(verdict: Verdict) -> Table:
    """Each attack on its own."""
    base = {
        (result.source, result.attack): result for result in (verdict.undefended.attacks if verdict.undefended else [])
    }
    rows = []
    for result in verdict.attacks:
        theirs = base.get(("whitebox" if result.source.startswith("graybox") else result.source, result.attack))
        distance = result.median_distance
        rows.append(
            {
                "threat": result.source.replace("_", ", "),
                "attack": result.attack,
                "base": theirs and theirs.accuracy,
                "defended" if base else "accuracy": result.accuracy,
                "median distance": result.distances
                and (f"{distance:.3g} ({result.distance_norm})" if distance else "under half fooled"),
                "calls an image": round((result.queries + result.gradients) / len(verdict.clean.per_image)),
                "seconds": round(result.seconds, 1),
            }
        )
    return rows


def extras_table(verdict: Verdict) -> Table:
    """The curve and the resubmissions, where they were asked for."""
    rows = [(f"eps {format_eps(eps)}", found) for eps, found in verdict.curve]
    rows += [(f"{tries} submissions", found) for tries, found in verdict.resubmitted.items()]
    return [{"attacker": name, "robust": found, "notes": verdict.unreliable and "unreliable"} for name, found in rows]


def sweep_table(studies: Sequence[Study]) -> Table:
    """A row for each verdict, with the settings that differ among them."""
    keys = list(dict.fromkeys(["defense.name", *swept(studies), "attack.eps"]))
    in_words = sum(key.startswith(("defense.", "law.")) for key in keys) > _MOST_SETTINGS
    keys = [key for key in keys if not in_words or key.startswith("attack.")]
    labels = {
        result: {"model": study.title if len(studies) > 1 else None}
        | {"defense": short_name(result) if in_words else None}
        | {key: shown(key, result.settings.get(key)) for key in keys}
        | {"what": describe_defense(result) if in_words else None, "older": result.older}
        for study in studies
        for result in sorted(study.verdicts, key=_sweep_order)
    }
    paths, rows = relative(list(filter(None, map(file_of, labels)))), []
    for result, row in told_apart(labels).items():
        verdict, what = result.verdict, row.pop("what")
        del row["older"]
        row |= {"clean": verdict.clean, "robust": verdict.robust}
        row["caution"] = "unreliable" if verdict.unreliable else None  # the notes may be out of sight
        row["robust gain"] = Difference(verdict.difference()["robust"]) if verdict.undefended else None
        row |= {threat: verdict.estimates.get(threat) for threat in reversed(verdict.threats)}
        row |= verdict.extras
        notes = [result.older.removeprefix(", "), *remarks(verdict), "check failed" * bool(verdict.warnings)]
        rows.append(row | {"notes": "; ".join(filter(None, notes)) or None, "what": what})
        rows[-1]["checkpoint file"] = paths.get(file_of(result) or "")
    return rows


def settings_table(results: Sequence[Result]) -> Table:
    values: dict[str, dict[str, None]] = {}
    for result in results:
        context = {
            key: result.record.context.get(key)
            for key in ("device", "threads", "python", "robustnets", "torch", "lightning", "torchattacks")
        }
        for key, value in (result.settings | context).items():
            if value is not None and not key.startswith(("design.", "groups")):
                values.setdefault(key, {})[shown(key, value)] = None
    return [{"setting": key, "values": ", ".join(seen)} for key, seen in values.items()]


def _sweep_order(result: Result) -> tuple[float, bool, float]:
    return result.verdict.eps, result.settings["defense.name"] != "none", result.settings.get("defense.fraction", 0)
