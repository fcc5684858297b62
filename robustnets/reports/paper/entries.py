"""What a table is made of: verdicts, each with the file that it judged and its eps as it was typed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from robustnets.evaluation.request import THREATS
from robustnets.quantities import format_eps
from robustnets.reports.results import Result, of_kind

_OF_A_SEED = ("seed", "defense.base")
_OF_THE_ATTACK = ("names", "method", "steps", "queries", "draws", "threats", "seed")
"""Settings under `attack` that make a column of their own."""
_OF_THE_MODEL = ("attack.keep_mode", "attack.use_predict", "attack.reject", "attack.approximation.name")
"""Those that make a row of its own. The rest leave the headline as it is."""


@dataclass(frozen=True, eq=False)
class Entry:
    """One network under one attack. All but `result` is known before the attack runs."""

    settings: Mapping[str, Any]
    """By dotted name."""
    file: str | None
    eps: str
    images: Hashable
    """Equal for verdicts on the same images, which alone can share a table."""
    load: Callable[[], Result]
    name: str | None = None
    """Of its row, if it came with one."""

    @cached_property
    def result(self) -> Result:
        return self.load()

    @cached_property
    def model(self) -> dict[str, Any]:
        """The settings that the seeds of one model share."""
        own = {
            key: value
            for key, value in self.settings.items()
            if key in _OF_THE_MODEL or not (key.startswith("attack.") or key in _OF_A_SEED)
        }
        if "checkpoint" in own:  # its hash and its model's fingerprint are those of one seed's weights
            own["checkpoint_key"] = own["checkpoint"].partition(" ")[2] or None
            own.pop("model.code", None)
            if self.file or self.name:
                del own["checkpoint"]
        return own

    @property
    def network(self) -> Hashable:
        """Which of a model's seeds it is."""
        return self.file or tuple(self.settings.get(key) for key in ("checkpoint", *_OF_A_SEED))

    @property
    def ball(self) -> tuple[str, float]:
        return self.settings["attack.norm"], self.settings["attack.eps"]

    @property
    def attack(self) -> dict[str, Any]:
        own = {
            key.removeprefix("attack."): value
            for key, value in self.settings.items()
            if key.startswith("attack.") and key.split(".")[1] in _OF_THE_ATTACK
        }
        # A verdict under every threat serves where the default ones were asked for.
        return {key: value for key, value in own.items() if value != list(THREATS)}


def file_of(result: Result) -> str | None:
    """The user's checkpoint behind a verdict. A defense's verdict of 0.3 or earlier does not know it."""
    context = result.record.context
    as_it_is = "checkpoint" in result.settings and result.settings.get("defense.name") in ("none", "saved")
    if older := as_it_is and context.get("files", {}).get("model"):
        older = str(Path(older).absolute())  # as it was typed, most likely in this folder
    return context.get("checkpoint") or older or None


def typed_eps(result: Result) -> str:
    return result.record.context.get("eps") or format_eps(result.verdict.eps)


def stored_entries(results: Sequence[Result]) -> list[Entry]:
    """The verdicts among `results`. Of a file that was replaced or a network that was trained anew, only the newest."""
    verdicts = sorted(of_kind(results, "verdict"), key=lambda result: result.record.revision)
    files = {result.settings["checkpoint"]: file for result in verdicts if (file := file_of(result))}

    def entry(result: Result) -> Entry:
        verdict, file = result.verdict, file_of(result) or files.get(result.settings.get("checkpoint"))
        settings = result.settings | {"attack.norm": verdict.norm, "attack.eps": verdict.eps}
        return Entry(settings, file, typed_eps(result), verdict.images_digest, lambda: result)

    def slot(one: Entry) -> Hashable:
        return one.network, repr(one.model), one.images

    def version(one: Entry) -> Hashable:
        return one.result.record.inputs.get("model"), one.settings.get("model.code")

    entries = list(map(entry, verdicts))
    newest = {slot(one): version(one) for one in entries}
    return [one for one in entries if version(one) == newest[slot(one)]]
