"""The paragraph for a methods section. Each statement comes from the records of the table's own verdicts."""

import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from robustnets.attacks.approximations import MEMBER, OWN
from robustnets.attacks.autoattack import AutoAttack
from robustnets.attacks.table import ATTACKS, QUERIES, STEPS, Budget
from robustnets.evaluation.verdict import AttackResult
from robustnets.reports.markup import latex_text, markdown_text
from robustnets.reports.paper.cells import NORMS, Cell, Column
from robustnets.reports.paper.entries import Entry
from robustnets.reports.paper.references import ATTACK_PAPERS, DATA_PAPERS, PAPERS
from robustnets.reports.phrases import listing, span
from robustnets.reports.studies import grouped

_CITED = "\0"  # on both sides of a citation's keys; no path or name can hold it
_THREATS = {
    "whitebox": "With full access to the model",
    "graybox_base": "On the undefended network, for transfer to the model",
    "graybox_served": "On one ensemble that was served before, for transfer to the model",
    "transfer": "On another network, for transfer to the model",
    "query": "With access to the outputs alone",
}
_STEP_OPTIONS = ("steps", "num_iter_set", "max_iterations")  # what torchattacks calls them
_FROM_A_RANDOM_START = ("pgd", "pgdl2", "eotpgd")  # once, by torchattacks' default
_FAILURES = {
    "above_chance": "clean accuracy was near chance",
    "own_gradient": "the model's own gradient was missing or misleading",
    "gradient_not_zero": "the gradient vanished on some images",
    "unsaturated": "the softmax was saturated, which the attacks allow for",
    "faithful_stand_in": "the differentiable stand-in behaved unlike the model",
    "whole_gradient": "a part of the scores was computed where no gradient reaches",
    "huge_eps": "an unbounded attack left some accuracy",
    "converged": "an attack was still improving at its end",
    **dict.fromkeys(
        ("queries_add_nothing", "beats_query"), "an attack without gradients did better than one with them"
    ),
    **dict.fromkeys(("beats_transfer", "beats_graybox"), "a transfer attack did better than the white-box one"),
}
"""What each of the evaluator's checks found, if it failed."""


@dataclass(frozen=True)
class Methods:
    """A paragraph for a paper's methods section, which states the attacks, budgets and intervals. It prints as text."""

    marked: str

    @property
    def keys(self) -> list[str]:
        return sorted({key for cited in self.marked.split(_CITED)[1::2] for key in cited.split(",")})

    def __str__(self) -> str:
        return self._spelt(str, self._by_author)

    def to_latex(self) -> str:
        """The paragraph, with citations of the keys in `to_bibtex`."""
        return self._spelt(latex_text, lambda keys: f"~\\cite{{{keys}}}") + "\n"

    def to_markdown(self) -> str:
        """The paragraph, followed by a list of its references."""
        references = [re.sub("``|''", '"', f"- {PAPERS[key].reference(self._letter(key))}") for key in self.keys]
        return "\n".join([self._spelt(markdown_text, self._by_author), "", *references, ""])

    def to_bibtex(self) -> str:
        """The entries that it cites."""
        return "\n".join(PAPERS[key].bibtex(key) for key in self.keys)

    def _letter(self, key: str) -> str:
        """After the year, where two cited papers would look alike."""
        alike = [other for other in self.keys if PAPERS[other].citation == PAPERS[key].citation]
        return string.ascii_lowercase[alike.index(key)] * (len(alike) > 1)

    def _by_author(self, keys: str) -> str:
        return f" ({'; '.join(PAPERS[key].citation + self._letter(key) for key in keys.split(','))})"

    def _spelt(self, text: Callable[[str], str], citation: Callable[[str], str]) -> str:
        return "".join((citation if place % 2 else text)(part) for place, part in enumerate(self.marked.split(_CITED)))


def methods_of(cells: Sequence[tuple[Column, Cell]], baseline: str | None, intervals: bool) -> Methods:
    """`cells` are those under attack."""
    entries = [entry for _, cell in cells for entry in cell.entries]
    attacked = [entry for entry in entries if entry.result.verdict.eps]
    balls = [
        f"{NORMS[norm]} perturbations of radius {listing(column.eps for column in columns)}"
        for norm, columns in grouped((column for column, _ in cells), lambda column: column.norm).items()
    ]
    sentences = [
        f"We report accuracy on {images_of(entries, cite=True)}, with pixel values in [0, 1], clean and under "
        f"{', and under '.join(balls)}.",
        *_attacks(attacked),
        *_scoring(entries),
        *_checks(entries),
        *_statistics([cell for _, cell in cells], baseline, intervals),
        _software(entries),
    ]
    return Methods(" ".join(sentences))


def images_of(entries: Sequence[Entry], cite: bool = False) -> str:
    count, name = len(entries[0].result.verdict.clean.per_image), entries[0].settings.get("data.name", "the data set")
    title, paper = DATA_PAPERS.get(name, (name, None))
    total = max(entry.result.record.context.get("test_images", 0) for entry in entries)  # 0.3 did not record it
    which = f"all {count:,}" if count == total else f"the first {count:,}" + f" of the {total:,}" * bool(total)
    return f"{which} test images of {title}" + (_cite(paper) if cite and paper else "")


def _attacks(entries: Sequence[Entry]) -> Iterator[str]:
    """Those that ran, which include any that a failed check added."""
    told: set[str] = set()
    for source, threat in _THREATS.items():
        runs = [(entry, run) for entry in entries for run in entry.result.verdict.attacks if run.source == source]
        phrases = []
        attacks = grouped(runs, lambda pair: _described(*pair))
        for (name, details), alike in sorted(attacks.items(), key=lambda item: -len(item[1])):
            words = name if name + details in told else name + details
            told.add(name + details)
            if alike[0][1].attack.startswith("adaptive") and any(run.gradients for _, run in alike):
                spent = span(run.gradients / len(run.accuracy.per_image) for _, run in alike)
                words += f", at a mean cost of {spent} gradients per image"
            phrases.append(words + _among({entry for entry, _ in alike}, entries))
        if phrases:
            yield f"{threat}, we ran {'; '.join(phrases)}."


def _described(entry: Entry, run: AttackResult) -> tuple[str, str]:
    """An attack's name, and what is said of it the first time."""
    queries, verdict = entry.settings.get("attack.queries") or QUERIES, entry.result.verdict
    if run.attack == "adaptive, restarted":
        return "the adaptive attack again, from the images of a weaker attacker that had done better", ""
    if run.attack == "adaptive":
        return "the adaptive attack of robustnets", (
            f": projected gradient descent{_cite('madry2018towards')} on the margin loss, first untargeted and "
            f"then targeted at each of the likeliest wrong classes{_cite('gowal2019alternative')}, with random "
            "restarts and longer runs for as long as those were expected to fool more images"
            if run.source == "whitebox" and not entry.result.record.outdated
            else f", a form of projected gradient descent{_cite('madry2018towards')}"
        )
    if run.attack == "adaptive_query":
        return "an evolution strategy", f"{_cite('ilyas2018black')} with up to {queries:,} queries per image"
    if run.attack == "autoattack":
        budget, on_random = AutoAttack(), verdict.random and run.source == "whitebox"
        parts = (
            f"rand version: APGD on cross-entropy and on DLR, {budget.steps} steps of {budget.eot_draws} draws"
            if on_random
            else f"standard version: APGD, targeted APGD and targeted FAB with {budget.steps} steps, and Square "
            f"Attack with {budget.queries:,} queries"
        )
        return "AutoAttack", f"{_cite('croce2020reliable')} ({parts})"
    if run.attack not in ATTACK_PAPERS:
        return f"our own attack {run.attack}", ""
    (name, paper), known = ATTACK_PAPERS[run.attack], ATTACKS[run.attack]
    if known.kind == "query":
        return name, f"{_cite(paper)} with up to {queries:,} queries per image"
    options = known.options(Budget(verdict.norm, 1, entry.settings.get("attack.steps", STEPS), queries, 2, 1))
    steps = next((options[option] for option in _STEP_OPTIONS if option in options), None)
    size = f" of size {options['alpha']:.3g}ε" if "alpha" in options else ""
    size += " from a random start" * (run.attack in _FROM_A_RANDOM_START)
    return name, _cite(paper) + (f" with {steps:,} step{'s' * (steps > 1)}{size}" if steps else "")


def _scoring(entries: Sequence[Entry]) -> Iterator[str]:
    yield (
        "Each image was scored at its worst point, among the clean image and all that were found within the radius. "
        "A stronger attack could only lower the figures, so they are upper bounds on robust accuracy."
    )
    if random := [entry for entry in entries if entry.result.verdict.random]:
        averaged = any(map(_followed_gradients, random))
        yield (
            f"Where the model is random{_among(random, entries)}, "
            + f"we used expectation over transformation{_cite('athalye2018synthesizing')}, and " * averaged
            + "the worst point was chosen on one set of draws and scored on "
            f"{span(entry.result.verdict.draws for entry in random)} others."
        )
    if rejecting := [entry for entry in entries if entry.result.verdict.evading]:
        yield f"Where the model may reject an input{_among(rejecting, entries)}, a rejection counts as an error."
    if others := [entry for entry in entries if entry.result.verdict.approximation not in (None, OWN, MEMBER)]:
        yield (
            f"The most effective gradients came from a differentiable stand-in{_cite('athalye2018obfuscated')}"
            f"{_among(others, entries)}; scores always come from the model itself."
        )


def _checks(entries: Sequence[Entry]) -> Iterator[str]:
    verdicts = {entry: entry.result.verdict for entry in entries}
    failed = [entry for entry in entries if entry.result.verdict.warnings]
    if checked := list(filter(_followed_gradients, entries)):
        # FGSM and AutoAttack have no such check, nor has an attack that left no image standing.
        ended = [entry for entry, one in verdicts.items() if "converged" in one.checks or one.remaining is not None]
        yield (
            f"We checked for masked gradients{_among(checked, entries)}"
            + f" and for attacks that had not converged{_among(ended, entries)}" * bool(ended)
            + _cite("athalye2018obfuscated", "carlini2019evaluating")
            + ", and no check failed" * (not failed and all(all(one.checks.values()) for one in verdicts.values()))
            + "."
        )
    if failed:
        which = f" in {len(failed)} of the {len(entries)} evaluations" * (len(entries) > 1)
        found = [
            text for name, text in _FAILURES.items() if any(not verdicts[one].checks.get(name, 1) for one in failed)
        ]
        causes = f": {'; '.join(dict.fromkeys(found))}" * bool(found)
        yield f"A check failed{which}, which the table marks{causes}."
    if doubted := sum(bool(entry.result.verdict.unreliable) for entry in entries):
        yield f"In {doubted}, the attacks could not be trusted, and the true accuracy may be far lower."
    if older := sum(entry.result.record.outdated for entry in entries):
        yield f"An older revision of the evaluator made {older} of the {len(entries)} evaluations."


def _statistics(cells: Sequence[Cell], baseline: str | None, intervals: bool) -> Iterator[str]:
    seeds = [len(cell.entries) for cell in cells if cell.spread is not None]
    if seeds:
        yield f"A figure with ± is the mean and sample standard deviation over {span(seeds)} seeds."
    is_random = any(entry.result.verdict.random for cell in cells for entry in cell.entries)
    over = ["seeds"] * bool(seeds) + ["draws"] * is_random
    if intervals:
        yield (
            f"Brackets are 95% Agresti-Coull intervals{_cite('agresti1998approximate')} over images"
            + f", computed from each image's mean score over {' and '.join(over)}" * bool(over)
            + "; they hold for these trained networks, and do not cover training them again" * bool(seeds)
            + "."
        )
    if baseline is not None:
        how = f", with Bonett and Price's 95% interval{_cite('bonett2012adjusted')}" * intervals
        how += " from the same mean scores" * bool(intervals and over)
        spread = "; their ± is the square root of the sum of both rows' variances over seeds" * bool(seeds)
        yield f"Differences from {baseline} are paired by image{how}{spread}."


def _software(entries: Sequence[Entry]) -> str:
    def with_version(package: str) -> str:
        versions = sorted({str(found) for entry in entries if (found := entry.result.record.context.get(package))})
        return f"{package} {listing(versions)}" if versions else package

    names = {run.attack for entry in entries for run in entry.result.verdict.attacks}
    borrowed = f", with attacks from {with_version('torchattacks')}{_cite('kim2020torchattacks')}"
    return f"We used {with_version('robustnets')}{borrowed * bool(names & {*ATTACK_PAPERS, 'autoattack'})}."


def _followed_gradients(entry: Entry) -> bool:
    return any(run.source == "whitebox" and run.gradients for run in entry.result.verdict.attacks)


def _among(some: Iterable[Entry], entries: Sequence[Entry]) -> str:
    count = len(list(some))
    return f" (in {count} of the {len(entries)} evaluations)" * (count < len(entries))


def _cite(*keys: str) -> str:
    return _CITED + ",".join(keys) + _CITED
