"""What was found, in the three sentences with which a report opens."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.request import USUAL_EPS
from robustnets.reports.checklist import FAILED, NOT_RUN, PASSED, checklist
from robustnets.reports.claims import SUPPORTED, UNDECIDED, UNSUPPORTED, claims
from robustnets.reports.curves import Sweep
from robustnets.reports.naming import is_trusted, unreliability
from robustnets.reports.paper.entries import superseded, typed_eps
from robustnets.reports.phrases import counted, listing, span
from robustnets.reports.replicates import convergence_sentence, shortness
from robustnets.reports.results import Result, of_kind
from robustnets.reports.studies import Study, grouped
from robustnets.reports.wording import ball_of, in_words, is_defended, with_file_names

_SHARE = "{:.1%}"
_NO_VERDICT = "There is no verdict yet, so nothing here establishes robustness; “robustnets evaluate” gives one."


def of_the_source(studies: Sequence[Study]) -> list[Study]:
    """The studies that the source's claims are about: of our own architectures, trained here, and taken further than
    training or trained at several widths. A user's checkpoint or class never is one."""
    ours = [study for study in studies if not {"checkpoint", "model.code"} & study.origin.keys()]
    families = grouped(ours, lambda study: study.origin.get("model.name")).values()
    has_widths = any(len({study.origin.get("model.width") for study in family}) > 1 for family in families)
    goes_further = any(study.laws or study.comparisons or any(map(is_defended, study.verdicts)) for study in ours)
    return ours if has_widths or goes_further else []


def findings(studies: Sequence[Study]) -> list[str]:
    replaced = superseded([result for study in studies for result in study.verdicts])
    kept = [replace(study, results=[one for one in study.results if one not in replaced]) for study in studies]
    studies = with_file_names([study for study in kept if study.results])
    if not any(study.verdicts for study in studies):
        found = [_trained(studies), convergence_sentence(studies), _compared(studies), _fitted(studies)]
        found += [_stored(studies), "No groups of networks were compared."]
        return [*[sentence for sentence in found if sentence][:2], _NO_VERDICT]
    names = {result: study.title for study in studies for result in study.verdicts}

    def name(result: Result) -> str:
        built_on = is_defended(result) and result.settings["defense.name"] != "saved"
        return f"the defended {names[result]}" if built_on else names[result]

    every = [result for study in studies for result in study.headline_verdicts]
    current = [result for result in every if not result.record.outdated] or every
    # A model that was attacked in several ways, or on more images, is as good as its worst verdict.
    cases = grouped(current, lambda one: (_subject(one), one.verdict.norm, one.verdict.eps))
    worst = [min(case, key=lambda one: one.verdict.robust.value) for case in cases.values()]
    balls = grouped(worst, lambda one: (one.verdict.norm, one.verdict.eps))
    chosen = balls[max(balls, key=lambda ball: (ball[1] > 0, len(balls[ball]), *_how_usual(*ball)))]
    chosen.sort(key=lambda one: one.verdict.robust.value)
    leader = ([result for result in chosen if is_trusted(result)] or chosen)[-1]
    first = _headline(chosen, name) + _caveats(chosen, current) + "."
    second = _gain(chosen) or _along_eps(leader, worst, name) or _damage(leader, name(leader))
    return [first, second, _claims(studies) if of_the_source(studies) else _checks(studies, current)]


def _how_usual(norm: str, eps: float) -> tuple[bool, bool, float]:
    return eps == USUAL_EPS[norm], norm == "linf", eps


def _subject(result: Result) -> Hashable:
    """The weights, what runs them, and on which data."""
    around = [(key, value) for key, value in result.settings.items() if key.startswith(("model.", "data."))]
    return result.record.inputs.get("model", result.path.name), repr(sorted(around))


def _percent(found: Estimate) -> str:
    return f"{found.value:.1%} (95% interval {100 * found.low:.1f} to {100 * found.high:.1f})"


def _robust(result: Result) -> str:
    return f"{result.verdict.robust.value:.1%}" + " (unreliable)" * bool(result.verdict.unreliable)


def _headline(ranked: Sequence[Result], name: Callable[[Result], str]) -> str:
    last, first = ranked[0], ranked[-1]
    attack = f"Under attack at {ball_of(first)}"
    if len(ranked) == 1:
        verdict = first.verdict
        return (
            f"{attack}, {name(first)} is right on {_percent(verdict.robust)} of "
            f"{counted(len(verdict.clean.per_image), 'test image')}, against {verdict.clean.value:.1%} with no attack"
        )
    clean = span([result.verdict.clean.value for result in ranked], _SHARE)
    low, high = _robust(last), _robust(first)
    if low != high and name(last) != name(first):
        low, high = f"{low} for {name(last)}", f"{high} for {name(first)}"
    robust = f"is {low} for each" if low == high else f"runs from {low} to {high}"
    return f"{attack}, the accuracy of the {len(ranked)} models {robust}, against {clean} with no attack"


def _caveats(chosen: Sequence[Result], every: Sequence[Result]) -> str:
    """What must be read with the headline."""

    def which(flagged: int, among: Sequence[Result]) -> str:
        return "this verdict" if len(among) == 1 else f"{flagged} of the {len(among)} verdicts"

    found = []
    among = chosen if any(unreliability(result.verdict) for result in chosen) else every
    if count := sum(bool(unreliability(result.verdict)) for result in among):
        found.append(f"{which(count, among)} {'is' if count == 1 else 'are'} unreliable and may be far too high")
    if count := sum("whitebox" not in result.verdict.estimates for result in chosen):
        found.append(f"{which(count, chosen)} had no white-box attack, which could take more")
    if every[0].record.outdated:
        found.append("an older evaluator gave these figures, so run it again")
    return f"; but {listing(found)}" if found else ""


def _gain(chosen: Sequence[Result]) -> str | None:
    defended = [result for result in chosen if result.verdict.undefended]
    if not defended:
        return None
    trusted = [result for result in defended if not unreliability(result.verdict)]
    best = max(trusted or defended, key=lambda result: result.verdict.difference()["robust"].value)
    base, clean = best.verdict.undefended, best.clean_change
    assert base and clean
    # The best of many is also the luckiest, so they share the risk of error (Bonferroni).
    gain = paired_difference(best.verdict.robust, base.robust, 1 - 0.05 / len(trusted or defended))
    who = "The defense" if len(defended) == 1 else f"The best of {len(defended)} defenses"
    who += " with a reliable verdict" * (0 < len(trusted) < len(defended)) + ", unreliably judged," * (not trusted)
    effect = "raises" if gain.low > 0 else "lowers" if gain.high < 0 else "makes no clear difference to"
    return (
        f"{who} {effect} accuracy under attack: {100 * gain.value:+.1f} points (interval {100 * gain.low:+.1f} to "
        f"{100 * gain.high:+.1f}) against the same network without it, with {100 * clean.value:+.1f} points on "
        f"{counted(len(clean.per_image), 'clean image')}."
    )


def _along_eps(leader: Result, results: Sequence[Result], name: Callable[[Result], str]) -> str | None:
    found = [one for one in results if _subject(one) == _subject(leader) and one.verdict.norm == leader.verdict.norm]
    if len({result.verdict.eps for result in found}) < 2:
        return None
    ends = [end(found, key=lambda result: result.verdict.eps) for end in (min, max)]
    first, last = (f"{_robust(one)} at eps {typed_eps(one)}" for one in ends)
    return f"As the attack is allowed to move further, {name(leader)} goes from {first} to {last}."


def _damage(result: Result, name: str) -> str:
    verdict = result.verdict
    if not verdict.clean.value:
        return f"No clean image is classified rightly by {name}, so the attacks had nothing to take."
    taken = max(0, 1 - verdict.robust.value / verdict.clean.value)
    names = list(dict.fromkeys(attack.attack for attack in verdict.attacks))
    attacks = f"attack{'s' * (len(names) != 1)}" + (f" ({listing(names)})" if 0 < len(names) < 4 else "")
    return f"The {attacks} overturned {taken:.0%} of the answers that {name} had right."


def _checks(studies: Sequence[Study], results: Sequence[Result]) -> str:
    sweep = Sweep(studies)
    lists = [checklist(result, sweep) for result in results]
    failed = [{item.title for item in items if item.outcome == FAILED} for items in lists]
    signs = "checks for a flawed evaluation"
    if not any("checks" in result.held["verdict"] for result in results):
        warned = sum(bool(result.verdict.warnings) for result in results)
        some = f"{warned} of {counted(len(results), 'verdict')} came with a warning" if warned else "it gave no warning"
        return f"The release that judged this did not record which {signs} ran; {some}."
    if len(results) > 1 and any(failed):
        return f"In {sum(map(bool, failed))} of the {len(results)} verdicts, at least one of the {signs} failed."
    if len(results) > 1:
        fewest = min(sum(item.outcome == PASSED for item in items) for items in lists)
        return f"Of the {signs}, none failed and each verdict passed at least {fewest}, but not all were run."
    counts = Counter(item.outcome for item in lists[0])
    return (
        f"Of the {signs}, {counts[PASSED]} passed, {counts[FAILED] or 'none'} failed and {counts[NOT_RUN]} did not run."
    )


def _claims(studies: Sequence[Study]) -> str:
    ours = of_the_source(studies)
    numbers = grouped(enumerate(claims(ours), 1), lambda pair: pair[1].conclusion)
    parts = []
    for conclusion in (SUPPORTED, UNSUPPORTED, UNDECIDED):
        if found := [str(number) for number, _ in numbers.get(conclusion, [])]:
            count = ("one is", "two are", "three are", "all are")[len(found) - 1]
            parts.append(
                f"{count} {conclusion}" + f" (claim{'s' * (len(found) > 1)} {listing(found)})" * (len(found) < 4)
            )
    caveat = convergence_sentence(ours) if shortness(ours) else None
    ending = f"; {caveat[0].lower()}{caveat[1:]}" if caveat else "."
    return f"Of the four claims of the thesis that this study repeats, {listing(parts)}{ending}"


def _trained(studies: Sequence[Study]) -> str | None:
    trained = [study for study in studies if study.replicates]
    if not trained:
        return None
    count = sum(len(study.replicates) for study in trained)
    scores = [result.held["test_accuracy"] for study in trained for result in study.sound_replicates]
    what = trained[0].title if len(trained) == 1 else counted(len(trained), "model")
    start = f"{counted(count, 'network')} {'was' if count == 1 else 'were'} trained for {what}"
    if not scores:
        return f"{start}, and every training failed."
    failed = f"; {count - len(scores)} failed and {'is' if count - len(scores) == 1 else 'are'} left out"
    mean = f" ({statistics.mean(scores):.1%} on average)" * (len(trained) == 1 and len(set(scores)) > 1)
    return f"{start}, with {span(scores, _SHARE)} accuracy on clean test images{mean}{failed * (len(scores) < count)}."


def _compared(studies: Sequence[Study]) -> str | None:
    found = [result for study in studies for result in study.comparisons]
    if len(found) == 1:
        groups = " against ".join(map(in_words, found[0].settings["groups"]))
        return f"The distributions of the weights were compared, {groups}: {found[0].held['conclusion']}."
    counts = Counter(result.held["conclusion"] for result in found)
    parts = "; ".join(f"{conclusion} in {count}" for conclusion, count in counts.most_common())
    return f"The weights of two groups were compared in {len(found)} cases: {parts}." if found else None


def _fitted(studies: Sequence[Study]) -> str | None:
    found = [result for study in studies for result in of_kind(study.results, "laws")]
    families = Counter(law["family"] for result in found for law in result.held["laws"].values())
    if not families:
        return None
    ((family, count),) = families.most_common(1)
    fitted = f"A distribution was fitted to each of {counted(families.total(), 'tensor')} of weights"
    return f"{fitted}; the commonest family, for {count}, is {in_words(family)}."


def _stored(studies: Sequence[Study]) -> str:
    return f"This report covers {counted(sum(len(study.results) for study in studies), 'stored result')}."
