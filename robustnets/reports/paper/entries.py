"""What a table is made of: verdicts, each with the file that it judged and its eps as it was typed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from robustnets.errors import InputError
from robustnets.evaluation.request import THREATS
from robustnets.quantities import format_eps
from robustnets.reports.results import Result, of_kind
from robustnets.reports.studies import grouped
from robustnets.storage.checkpoints import read_checkpoint
from robustnets.storage.records import checkpoint_name, digest_of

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
    is_stale: bool = False
    """Whether its file now holds other weights, which have no verdict."""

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
            own["checkpoint_key"] = self.key
            own.pop("model.code", None)
            if self.file or self.name:
                del own["checkpoint"]
        return {key: own[key] for key in sorted(own) if own[key] is not None}

    @property
    def key(self) -> str | None:
        """Which of its file's networks it is."""
        return self.settings.get("checkpoint", "").partition(" ")[2] or None

    @property
    def network(self) -> Hashable:
        """Which of a model's seeds it is. Copies of a file are one."""
        return self.settings.get("checkpoint") or tuple(map(self.settings.get, _OF_A_SEED))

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
    """The verdicts among `results`. Of a file that was replaced, code that was edited or a network that was trained
    anew, only those on the newest."""
    verdicts = sorted(of_kind(results, "verdict"), key=lambda result: result.record.revision)
    files = {result.settings["checkpoint"]: file for result in verdicts if (file := file_of(result))}

    def for_each_file(result: Result) -> list[Entry]:
        verdict, file = result.verdict, file_of(result) or files.get(result.settings.get("checkpoint"))
        settings = result.settings | {"attack.norm": verdict.norm, "attack.eps": verdict.eps}
        first = Entry(settings, file, typed_eps(result), verdict.images_digest, lambda: result)
        return [first, *(replace(first, file=copy) for copy in result.record.context.get("copies", ()))]

    def slot(one: Entry) -> Hashable:
        return one.file, one.network, repr(one.model), one.images

    def version(one: Entry) -> Hashable:
        return one.result.record.inputs.get("model"), one.settings.get("model.code")

    entries = _on_todays_files([one for result in verdicts for one in for_each_file(result)])
    newest = {slot(one): version(one) for one in entries}
    return [one for one in entries if version(one) == newest[slot(one)]]


def superseded(results: Sequence[Result]) -> set[Result]:
    """The verdicts on a user's file whose weights or code have since been replaced, and judged again."""
    in_order = sorted(of_kind(results, "verdict"), key=lambda result: result.record.context.get("finished", ""))
    return set(filter(file_of, in_order)) - {entry.result for entry in stored_entries(in_order)}


def _on_todays_files(entries: Sequence[Entry]) -> list[Entry]:
    """A verdict is reused under any path, so a file may now hold weights that were judged earlier, or elsewhere."""
    by_network = grouped(entries, lambda one: one.network)
    kept = [one for one in entries if not one.file]
    for (file, key), own in grouped((one for one in entries if one.file), lambda one: (one.file, one.key)).items():
        judged = own[-1]
        today = _held_today(Path(str(file)), key, judged.result) or judged.network
        if today == judged.network or today not in by_network:
            kept += [replace(one, is_stale=today != one.network) for one in own if one.network == judged.network]
        else:
            kept += [replace(one, file=file) for one in by_network[today]]
    places = {one.result: place for place, one in enumerate(entries)}
    return sorted(kept, key=lambda one: places[one.result])


def _held_today(file: Path, key: str | None, verdict: Result) -> str | None:
    """A file is read only if it was touched since its verdict; or one of its folders, which may have been renamed."""
    places = {file, *file.parents} - set(verdict.path.absolute().parents)
    try:
        touched = datetime.fromtimestamp(max(place.stat().st_ctime for place in places), UTC).isoformat()
        if touched > verdict.record.context.get("finished", ""):
            return checkpoint_name([digest_of(*read_checkpoint(file, key))], key)
    except (OSError, InputError):  # a verdict outlives its file
        pass
    return None
