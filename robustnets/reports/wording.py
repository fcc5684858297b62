"""The page's words for settings, threats and models."""

import re
from collections.abc import Sequence
from dataclasses import replace

from robustnets.reports.naming import describe_defense
from robustnets.reports.paper.entries import file_of, typed_eps
from robustnets.reports.paper.paths import abridged
from robustnets.reports.paper.rows import differences_in_words
from robustnets.reports.results import Result
from robustnets.reports.studies import Study, grouped, shown, swept, told_apart

NORMS = {"linf": "L∞", "l2": "L2"}
_WORDS = {
    "whitebox": "white-box",
    "graybox": "gray-box",
    "graybox_base": "gray-box, from the base",
    "graybox_served": "gray-box, from a served ensemble",
    "attack.eps": "eps",
    "attack.names": "attacks",
    "attack.norm": "norm",
    "attack.threats": "threats",
    "attack.images": "attacked images",
    "defense.name": "defense",
    "defense.fraction": "share of weights redrawn",
    "defense.layers": "layers redrawn",
    "defense.members": "members",
    "recipe.lr": "learning rate",
    "std": "standard deviation",
    "sd": "standard deviation",
}
TERMS = {
    "Verdict": "a row of the table: one model's accuracy under attacks of one size. Click on it for its details.",
    "Clean": "accuracy on the images as they are.",
    "Robust": "the headline: accuracy when each image is replaced by the worst one that any attack found. A stronger "
    "attack could lower it.",
    "Eps": "how far an attack may move an image, whose pixels lie in [0, 1]: in each pixel (L∞), or in length (L2).",
    "[low, high]": "a 95% interval, which covers the choice of images and any randomness in the model.",
}
FURTHER_TERMS = {
    "robust gain": "robust accuracy less that of the base, the network without the defense, in percentage points.",
    "whitebox": "the attacker knows the whole model; of a random one, all but its next draw.",
    "graybox": "the attacker has the base, or one fixed ensemble that was served before.",
    "transfer": "the attacker has only another network that was trained for the same task.",
    "query": "the attacker can only send images to the model and read its outputs.",
    "evading": "accuracy when the attacker must also avoid being rejected.",
    "target reached": "how often the attacker gets the class that it aims for.",
    "certified, smoothed": "a proven lower bound on the robust accuracy of the model after randomised smoothing.",
}
"""By the column that needs each."""


def in_words(key: str) -> str:
    return _WORDS.get(key) or key.replace(".", " ").replace("_", " ")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def ball_of(result: Result) -> str:
    return f"{NORMS[result.verdict.norm]} eps {typed_eps(result)}"


def is_defended(result: Result) -> bool:
    return result.settings["defense.name"] != "none"


def with_file_names(studies: Sequence[Study]) -> list[Study]:
    """The same studies under titles in words. A user's checkpoint is called by its file."""
    files = {study: file for study in studies for file in map(file_of, study.verdicts) if file}
    short = abridged(list(files.values()))
    names = {study: short[file] for study, file in files.items()}
    for name, alike in grouped(names, names.__getitem__).items():
        facts = [{"images": max(len(one.verdict.clean.per_image) for one in study.verdicts)} for study in alike]
        facts = [dict(study.origin) | own for study, own in zip(alike, facts, strict=True)]
        for study, words in zip(alike, differences_in_words(facts), strict=True):
            names[study] = name + _without_keys(", ".join(["", *words]))
    return [replace(study, title=names.get(study) or _without_keys(study.title)) for study in studies]


def verdict_labels(studies: Sequence[Study]) -> dict[Result, dict[str, str]]:
    """Each verdict's `model`, `defense` and `eps`, and the other `settings` that set it apart; in reading order."""
    keys = [key for key in swept(studies) if key.startswith("attack.") and key not in ("attack.eps", "attack.norm")]
    labels = {
        result: {"model": study.title, "defense": describe_defense(result), "eps": ball_of(result)}
        | {"older": result.older}
        | {key: shown(key, result.settings.get(key)) for key in keys}
        for study in studies
        for result in sorted(study.verdicts, key=_reading_order)
    }
    told = {}
    for result, label in told_apart(labels).items():
        told[result] = {key: label.pop(key) for key in ("model", "defense", "eps")}
        older = label.pop("older").removeprefix(", ")
        others = [f"{in_words(key)} {value}" for key, value in label.items() if value]
        told[result]["settings"] = "; ".join(filter(None, [older, *others]))
    return told


def _without_keys(title: str) -> str:
    return re.sub(r"(?<=, )([\w. ]+)=", lambda found: f"{in_words(found[1])} ", title)


def _reading_order(result: Result) -> tuple[bool, float, bool, float]:
    verdict = result.verdict
    return verdict.norm != "linf", verdict.eps, is_defended(result), result.settings.get("defense.fraction", 0)
