"""The source's four claims, each concluded from the results by a stated rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from robustnets.distribution.comparison import EQUIVALENT, MARGIN
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.quantities import format_eps
from robustnets.reports.growth import MEASURES, trained, typical
from robustnets.reports.naming import is_trusted, redraws_only, served
from robustnets.reports.results import Result
from robustnets.reports.studies import Study, told_apart

SUPPORTED, PARTLY, UNSUPPORTED, UNDECIDED = ("supported", "supported under some threats", "not supported", "undecided")
CLEAN_BUDGET = 0.02

Finding = bool | None
"""Whether a claim surely holds in one case, surely fails, or neither."""
_FINDINGS = {False: "fails", None: "undecided", True: "holds"}
_ORDER = list(_FINDINGS)


@dataclass(frozen=True)
class Claim:
    text: str
    rule: str
    conclusion: str
    evidence: list[str]


def claims(studies: Sequence[Study]) -> list[Claim]:
    current = [replace(study, results=list(filter(is_trusted, study.results))) for study in studies]
    return [_grows(current), _close(current), _loses_target(current), _resists(current)]


def _grows(studies: Sequence[Study]) -> Claim:
    def training(study: Study) -> list[object]:
        return [study.origin.get(key) for key in ("train hash", "recipe.name", "recipe.adversary")] + [
            value for key, value in study.origin.items() if key.startswith("recipe.objective")
        ]

    models = trained(studies)
    pairs = [
        (small, large)
        for i, small in enumerate(models)
        for large in models[:i:-1]
        if training(small) == training(large)
        and small.replicates[0].held["parameters"] < large.replicates[0].held["parameters"]
    ]
    findings: list[Finding] = []
    evidence = []
    for small, large in pairs[:1]:
        for measure, title in MEASURES.items():
            before, after = typical(small, measure), typical(large, measure)
            gap, reach = abs(after.value - before.value), before.reach + after.reach
            findings.append(True if gap > max(reach, 0.1) else False if gap + reach < 0.1 else None)
            evidence.append(f"{title.capitalize()}: {before} for {small.title}, {after} for {large.title}.")
    return Claim(
        "The bootstrap distributions of weights change as the model grows.",
        "Between the smallest and the largest model with the same data and recipe, the median layer's spread over its "
        "initial spread, or its excess kurtosis, differs by more than 0.1, with intervals over replicates that "
        "do not overlap.",
        SUPPORTED if any(findings) else UNSUPPORTED if findings and None not in findings else UNDECIDED,
        evidence or ["It needs two models of different sizes."],
    )


def _close(studies: Sequence[Study]) -> Claim:
    findings: list[Finding] = []
    evidence = []
    for study in studies:
        for comparison in (c for c in study.comparisons if c.settings["groups"] == ["bootstrap", "seed"]):
            rows = comparison.held["rows"]
            close = sum(row["conclusion"] == EQUIVALENT for row in rows)
            apart = sum((row["low"] or 0) > MARGIN for row in rows)
            findings.append(True if close >= 0.9 * len(rows) else False if apart > 0.1 * len(rows) else None)
            evidence.append(
                f"{study.title}: of {len(rows)} tensors, {close} are equivalent and {apart} surely further apart."
            )
    return Claim(
        "They are very close to those from training with different seeds.",
        f"In every model, nine tensors in ten are equivalent: their excess distance is surely below {MARGIN} of their "
        "spread. It fails if, in any model, more than one in ten is surely above that.",
        UNSUPPORTED if False in findings else SUPPORTED if findings and all(findings) else UNDECIDED,
        evidence or ["It needs bootstrap and seed replicates."],
    )


def _loses_target(studies: Sequence[Study]) -> Claim:
    def judge(result: Result, threat: str) -> tuple[Finding, Estimate]:
        verdict = result.verdict
        assert verdict.undefended
        base = verdict.base_estimates[threat]
        halfway = [
            (clean + attacked) / 2
            for clean, attacked in zip(verdict.undefended.clean.per_image, base.per_image, strict=True)
        ]
        lead = paired_difference(verdict.estimates[threat], Estimate(0, 0, 0, tuple(halfway)))
        return True if lead.low > 0 else False if lead.high < 0 else None, verdict.difference()[threat]

    return _by_threat(
        studies,
        ("query", "graybox", "whitebox"),
        judge,
        "Redrawing early weights gives endless ensembles, so adaptive attacks lose their target.",
        "Under a threat that adapts to the model (query, graybox, whitebox), the defense surely wins back more than "
        "half of the accuracy that the attack takes from the base.",
    )


def _resists(studies: Sequence[Study]) -> Claim:
    def judge(result: Result, threat: str) -> tuple[Finding, Estimate]:
        gain, clean = result.verdict.difference()[threat], result.clean_change
        assert clean
        if clean.high < -CLEAN_BUDGET or gain.high < 0.05:
            return False, gain
        return (gain.low > 0 and gain.value >= 0.05 and clean.low >= -CLEAN_BUDGET) or None, gain

    return _by_threat(
        studies,
        ("query", "transfer", "graybox", "whitebox"),
        judge,
        "Such an ensemble resists attacks and keeps its clean accuracy.",
        f"One defense surely loses at most {100 * CLEAN_BUDGET:g} points of clean accuracy, and under the threat "
        "gains at least 5 points on its base, with an interval above zero.",
    )


def _by_threat(
    studies: Sequence[Study],
    threats: Sequence[str],
    judge: Callable[[Result, str], tuple[Finding, Estimate]],
    text: str,
    rule: str,
) -> Claim:
    """A case is a model, a ball and a threat. It holds if any defense meets the rule, and fails if all surely miss."""
    cases: dict[tuple[str, str, str], dict[str | None, list[Finding]]] = {}
    evidence = []
    for study in studies:
        labels = {
            result: {"defense": f"{result.settings['defense.name']} at {100 * served(result)['fraction']:g}%"}
            | {"ball": f"{result.verdict.norm} eps {format_eps(result.verdict.eps)}"}
            for result in study.verdicts
            if result.verdict.undefended and redraws_only(result)
        }
        for result, label in told_apart(labels).items():
            defense, ball, parts = label.pop("defense"), label.pop("ball"), []
            for threat in (threat for threat in threats if threat in result.verdict.difference()):
                finding, gain = judge(result, threat)
                by_defense = cases.setdefault((study.title, ball, threat), {})
                by_defense.setdefault(result.record.inputs.get("model"), []).append(finding)
                parts.append(f"{threat} {100 * gain.value:+.1f} ({_FINDINGS[finding]})")
            assert result.clean_change
            case = ", ".join([study.title, defense, ball, *(f"{key}={value}" for key, value in label.items() if value)])
            evidence.append(f"{case}: clean {result.clean_change.in_points()}; {', '.join(parts)}.")
    # A defense that was attacked in several ways is as good as its worst verdict.
    worst = [[min(found, key=_ORDER.index) for found in case.values()] for case in cases.values()]
    findings = [max(found, key=_ORDER.index) for found in worst]
    complete = {threat for _, _, threat in cases} == set(threats)
    conclusion = (
        SUPPORTED
        if complete and all(findings)
        else PARTLY
        if any(findings)
        else UNSUPPORTED
        if findings and None not in findings
        else UNDECIDED
    )
    return Claim(
        text,
        f"{rule} Only defenses with no other randomness, and a reliable verdict, count. "
        "Figures are points gained on the base.",
        conclusion,
        evidence or ["It needs a verdict on a defense."],
    )
