"""The source's four claims, each concluded from the results by one test that is fixed here.

Each claim gets a quarter of a 5% risk of error, and shares that evenly among the intervals that it looks at
(Bonferroni). So with 95% confidence every interval holds at once, and with them all four conclusions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from robustnets.distribution.comparison import Comparison
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.quantities import format_eps
from robustnets.reports.growth import MEASURES, change, trained, typical
from robustnets.reports.naming import is_trusted, redraws_only, served
from robustnets.reports.phrases import span
from robustnets.reports.results import Result
from robustnets.reports.studies import Study, grouped, told_apart

SUPPORTED, UNSUPPORTED, UNDECIDED = "supported", "not supported", "undecided"
RISK = 0.05 / 4
"""Of a wrong conclusion, for each claim."""
LEAST_CHANGE = 0.1
"""Claim 1: a smaller change in a measure of the laws would hardly show in a histogram."""
MOST_RATIO = 2.0
"""Claim 2: below it, resampling adds less to the distance between two networks than another seed does."""
CLEAN_BUDGET, LEAST_GAIN = 0.02, 0.05
"""Claim 4: the clean accuracy that a defense may cost, and the robust accuracy that it must gain for that."""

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
    finding: str
    """What was found, in a sentence."""


def claims(studies: Sequence[Study]) -> list[Claim]:
    current = [replace(study, results=list(filter(is_trusted, study.results))) for study in studies]
    return [_grows(current), _close(current), _loses_target(current), _resists(current)]


def _grows(studies: Sequence[Study]) -> Claim:
    def all_but_width(study: Study) -> str:
        return repr(sorted((key, value) for key, value in study.origin.items() if key != "model.width"))

    def width(study: Study) -> float:
        return study.origin.get("model.width", 1)

    def has_bootstrap(study: Study) -> bool:
        return any(result.held["status"] == "ok" for result in study.kinds.get("bootstrap", []))

    alike = grouped(filter(has_bootstrap, trained(studies)), all_but_width)  # another kind would be a second change
    families = [sorted(group, key=width) for group in alike.values() if group[1:]]
    tested = []
    for family in families:
        for measure, title in MEASURES.items():
            found = change(family[0], family[-1], measure, 1 - RISK / (len(families) * len(MEASURES)))
            size = abs(found.value)
            holds = True if size - found.reach > LEAST_CHANGE else False if size + found.reach < LEAST_CHANGE else None
            course = ", ".join(f"{typical(study, measure).value:.2f} at width {width(study):g}" for study in family)
            name = family[0].origin["model.name"]
            tested.append((holds, f"{title} of {name} changes by {found}", course))
    findings = [holds for holds, _, _ in tested]
    changes = "; ".join(f"the {words}" for _, words, _ in tested)
    evidence = [f"The {words} ({_FINDINGS[holds]}): {course}." for holds, words, course in tested]
    needs = "It needs bootstrap replicates at two widths of one model, trained alike."
    return Claim(
        "The bootstrap distributions of weights change as the model grows.",
        "Between the narrowest and the widest network of one family, with the same data and recipe, the median layer's "
        f"spread over its initial spread, or its excess kurtosis, surely changes by more than {LEAST_CHANGE}.",
        SUPPORTED if any(findings) else UNSUPPORTED if findings and None not in findings else UNDECIDED,
        evidence or [needs],
        f"From the narrowest network to the widest, {changes}." if tested else needs,
    )


def _close(studies: Sequence[Study]) -> Claim:
    compared = [
        (study, Comparison(**result.held))
        for study in studies
        for result in study.comparisons
        if result.settings["groups"] == ["bootstrap", "seed"] and result.held.get("ratio")
    ]
    findings: list[Finding] = []
    evidence = []
    ends: list[float] = []
    for study, comparison in compared:
        level = 1 - RISK / len(compared)
        low, high = comparison.ratio_interval(level)
        ends += low, high
        findings.append(True if high < MOST_RATIO else False if low > MOST_RATIO else None)
        evidence.append(f"{study.title}: {comparison.ratio_text(level)} times as far ({_FINDINGS[findings[-1]]}).")
    needs = "It needs this version's `robustnets fit`, on at least two bootstrap and two seed replicates."
    ratios = span([comparison.ratio or 0 for _, comparison in compared], "{:.2f}")
    within = f" (surely {span(ends, '{:.2f}')})" * (math.inf not in ends)
    return Claim(
        "They are very close to those from training with different seeds.",
        f"In every model, a bootstrap replicate's laws are surely less than {MOST_RATIO:g} times as far from a seed "
        "replicate's as another seed replicate's are. It fails if they are surely further in any model.",
        _in_every_case(findings),
        evidence or [needs],
        f"Bootstrap laws lie {ratios} times as far from seed laws as seed laws lie from each other{within}."
        if compared
        else needs,
    )


def _loses_target(studies: Sequence[Study]) -> Claim:
    def judge(result: Result, risk: float) -> tuple[Finding, str]:
        verdict, base = result.verdict, result.verdict.undefended
        assert base
        pairs = zip(base.clean.per_image, base.robust.per_image, strict=True)
        halfway = Estimate(0, 0, 0, tuple((clean + attacked) / 2 for clean, attacked in pairs))
        lead = paired_difference(verdict.robust, halfway, 1 - risk)
        words = f"{verdict.robust.value:.1%} under attack, {lead.in_points()} points from halfway"
        return True if lead.low > 0 else False if lead.high < 0 else None, words

    def finding(results: Sequence[Result]) -> str:
        defended = span([100 * result.verdict.robust.value for result in results], "{:.1f}%")
        base = span([100 * result.verdict.base_estimates["robust"].value for result in results], "{:.1f}%")
        return f"Adaptive attacks leave the ensembles {defended} of their answers right, and their bases {base}."

    return _in_every_ball(
        studies,
        judge,
        finding,
        "Redrawing early weights gives endless ensembles, so adaptive attacks lose their target.",
        "The defense's robust accuracy is surely more than halfway from its base's robust accuracy to its base's clean "
        "accuracy.",
    )


def _resists(studies: Sequence[Study]) -> Claim:
    def judge(result: Result, risk: float) -> tuple[Finding, str]:
        verdict, held, level = result.verdict, result.held, 1 - risk / 2
        assert verdict.undefended
        gain = paired_difference(verdict.robust, verdict.undefended.robust, level)
        clean = paired_difference(Estimate(**held["clean"]), Estimate(**held["undefended"]["clean"]), level)
        words = f"robust {gain.in_points()}, clean {clean.in_points()}"
        if clean.high < -CLEAN_BUDGET or gain.high < LEAST_GAIN:
            return False, words
        return (gain.low >= LEAST_GAIN and clean.low >= -CLEAN_BUDGET) or None, words

    def finding(results: Sequence[Result]) -> str:
        robust = span([100 * result.verdict.difference()["robust"].value for result in results], "{:+.1f}")
        clean = span([100 * found.value for result in results if (found := result.clean_change)], "{:+.1f}")
        return f"Redrawing changes robust accuracy by {robust} points, and clean accuracy by {clean}."

    return _in_every_ball(
        studies,
        judge,
        finding,
        "Such an ensemble resists attacks and keeps its clean accuracy.",
        f"The defense surely gains {100 * LEAST_GAIN:g} points of robust accuracy on its base, and surely loses at "
        f"most {100 * CLEAN_BUDGET:g} points of clean accuracy.",
    )


def _in_every_ball(
    studies: Sequence[Study],
    judge: Callable[[Result, float], tuple[Finding, str]],
    finding: Callable[[Sequence[Result]], str],
    text: str,
    rule: str,
) -> Claim:
    """A case is a model and a ball. It holds if any defense meets the rule, and fails if all surely miss."""
    counted = {study: list(filter(_tests_the_source, study.verdicts)) for study in studies}
    results = [result for found in counted.values() for result in found]
    cases: dict[tuple[str, str], dict[str | None, list[Finding]]] = {}
    evidence = []
    for study, found in counted.items():
        labels = {
            result: {"defense": f"{result.settings['defense.name']} at {100 * served(result)['fraction']:g}%"}
            | {"ball": f"{result.verdict.norm} eps {format_eps(result.verdict.eps)}"}
            for result in found
        }
        for result, label in told_apart(labels).items():
            defense, ball = label.pop("defense"), label.pop("ball")
            holds, words = judge(result, RISK / len(results))
            cases.setdefault((study.title, ball), {}).setdefault(result.record.inputs.get("model"), []).append(holds)
            case = ", ".join([study.title, defense, ball, *(f"{key}={value}" for key, value in label.items() if value)])
            evidence.append(f"{case}: {words} ({_FINDINGS[holds]}).")
    # A defense that was attacked in several ways is as good as its worst verdict.
    worst = [[min(found, key=_ORDER.index) for found in case.values()] for case in cases.values()]
    needs = "It needs a verdict on a defense."
    return Claim(
        text,
        f"{rule} That must hold in every model and at every eps, and the claim fails if it surely misses in any. It "
        "counts reliable verdicts of the adaptive white-box attack, on defenses that only redraw weights.",
        _in_every_case([max(found, key=_ORDER.index) for found in worst]),
        evidence or [needs],
        finding(results) if results else needs,
    )


def _tests_the_source(result: Result) -> bool:
    """Whether it sets the source's own defense against an attacker who adapts to it."""
    adapts = any((attack.source, attack.attack) == ("whitebox", "adaptive") for attack in result.verdict.attacks)
    return adapts and result.verdict.eps > 0 and result.verdict.undefended is not None and redraws_only(result)


def _in_every_case(findings: Sequence[Finding]) -> str:
    return UNSUPPORTED if False in findings else SUPPORTED if findings and all(findings) else UNDECIDED
