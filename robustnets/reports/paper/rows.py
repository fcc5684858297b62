"""Sorting entries into named rows. It needs no verdict, so a wrong name or baseline is refused before any work."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from robustnets.errors import InputError
from robustnets.reports.paper.entries import Entry
from robustnets.reports.paper.paths import differ_in_a_number, relative, short_names, without_seeds
from robustnets.reports.paper.settings import TableSettings
from robustnets.reports.studies import differing, grouped, shown


@dataclass(frozen=True)
class Row:
    name: str
    entries: list[Entry]
    automatic: tuple[str, ...] = ()
    """What it was called before it was given its name."""

    @property
    def seeds(self) -> dict[Hashable, list[Entry]]:
        return grouped(self.entries, lambda entry: entry.network)

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(entry.file for entry in self.entries if entry.file))


def rows_of(entries: Sequence[Entry], settings: TableSettings) -> list[Row]:
    """In the order of the entries."""
    rows = _automatic(entries, settings.seeds)
    if isinstance(settings.names, list):
        rows = _named_in_order(rows, settings.names)
    elif settings.names:
        given = {entry: name for word, name in settings.names.items() for entry in _meant(rows, word, "table.names")}
        rows = _renamed(rows, given)
    return rows


def baseline_of(rows: Sequence[Row], settings: TableSettings) -> str | None:
    if settings.baseline is None:
        return None
    meant = _meant(rows, settings.baseline, "table.baseline")
    first, *others = (row.name for row in rows if set(row.entries) & set(meant))
    if others:
        raise InputError(f"table.baseline={settings.baseline} fits the rows {first}, {', '.join(others)}; name one")
    return first


def notes_on(rows: Sequence[Row], settings: TableSettings) -> list[str]:
    """What was averaged, and what might have been."""
    paths = relative([file for row in rows for file in row.files])
    notes = []
    for row in rows:
        if len(row.seeds) > 1:
            which = ", ".join(paths[file] for file in row.files) or f"{len(row.seeds)} seeds"
            notes.append(f"{row.name} is the mean of {which}.")
            weights = [own[0].settings.get("checkpoint", seed) for seed, own in row.seeds.items()]
            if len(set(weights)) < len(weights):
                notes.append(f"Some files of {row.name} hold the same weights, so its spread is too small.")
        elif row.automatic and row.files:
            notes.append(f"{row.name} is {paths[row.files[0]]}.")
    single = [row.name for row in rows if len(row.files) == 1 and not row.automatic]
    if settings.seeds == "auto" and (alike := differ_in_a_number(single)):
        notes.append(
            f"{alike[0]} and {alike[1]} differ in a number that may not be a seed, so each has a row. "
            "To average them, add table.seeds=number."
        )
    return notes


def told_apart(facts: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """For each, in words, as few of its settings as set it apart from the others."""
    # Names first, such as the defense's; a fingerprint only if nothing else differs.
    keys = sorted(differing(facts), key=lambda key: (not key.endswith(("name", "names")), key.endswith("code")))
    words: list[list[str]] = [[] for _ in facts]
    for key in keys:
        for alike in grouped(range(len(facts)), lambda place: tuple(words[place])).values():
            for place in alike if len({repr(facts[place].get(key)) for place in alike}) > 1 else ():
                words[place].append(_spelt(key, facts[place].get(key)))
    return [list(filter(None, own)) for own in words]


def _spelt(key: str, value: Any) -> str:
    if key == "names":
        return " + ".join(value or ["adaptive"])
    if key == "defense.name":
        return {"none": "undefended", "replicates": "mean of replicates"}.get(value, f"{value} defense")
    if value is None:
        return ""
    return str(value) if key.endswith("name") else f"{key}={shown(key, value)}"


def _automatic(entries: Sequence[Entry], seeds: str) -> list[Row]:
    """Entries share a row only if their paths are alike but for a seed, and their settings are the same."""
    files = list(dict.fromkeys(entry.file for entry in entries if entry.file and not entry.name))
    paths, whole = without_seeds(files, seeds), without_seeds(files, "none")
    for same in grouped(files, paths.__getitem__).values():
        # Where the records say that each "seed" is another model, the number is part of its name.
        models = [{repr(entry.model) for entry in entries if entry.file == file} for file in same]
        if len(same) > 1 and len(set[str]().union(*models)) == sum(map(len, models)):
            paths |= {file: whole[file] for file in same}
    names = short_names(list(paths.values())) if files else {}

    def stem(entry: Entry) -> str:
        return entry.name or (entry.file and names[paths[entry.file]]) or entry.settings.get("model.name", "model")

    rows = []
    for name, alike in grouped(entries, stem).items():
        models_of_it = list(grouped(alike, lambda entry: repr(sorted(entry.model.items()))).values())
        further = told_apart([own[0].model for own in models_of_it])
        rows += [Row(", ".join([name, *words]), own) for own, words in zip(models_of_it, further, strict=True)]
    return rows


def _named_in_order(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    if len(names) != len(rows):
        raise InputError(
            f"table.names has {len(names)} names, and the table has the {len(rows)} rows {_listed(rows)}. "
            f"Give one for each, or name some, as in table.names='{{{rows[0].name}: {''.join(names[:1]) or 'Ours'}}}'"
        )
    return _renamed(rows, {entry: name for row, name in zip(rows, names, strict=True) for entry in row.entries})


def _renamed(rows: Sequence[Row], given: Mapping[Entry, str]) -> list[Row]:
    before = {entry: row.name for row in rows for entry in row.entries}
    renamed = []
    for name, entries in grouped(before, lambda entry: given.get(entry, before[entry])).items():
        row = Row(name, entries)
        if keys := differing([entry.model for entry in entries]):
            raise InputError(
                f"table.names puts models in the row {name} that differ in {keys[0]}, so they are not seeds of one "
                "model and cannot be averaged; give each a name of its own"
            )
        was = tuple(dict.fromkeys(before[entry] for entry in entries if entry in given))
        renamed.append(replace(row, automatic=was))
    return renamed


def _meant(rows: Sequence[Row], word: str, setting: str) -> list[Entry]:
    """The entries that a user's word stands for: a row's name, a file, a glob, or a folder or file name of one row."""
    for named in ([row for row in rows if word == row.name], [row for row in rows if word in row.automatic]):
        if named:
            return [entry for row in named for entry in row.entries]
    ends = (Path(word).expanduser().absolute().as_posix(), f"*/{Path(word).as_posix()}")

    def fits(entry: Entry) -> bool:
        path = Path(entry.file or "").as_posix()
        return path == ends[0] or any(fnmatchcase(path, end + rest) for end in ends for rest in ("", "/*", ".[!0-9]*"))

    found = {row.name: own for row in rows if (own := list(filter(fits, row.entries)))}
    if not found or (len(found) > 1 and not set(word) & set("*?[")):
        fault = f"fits the rows {', '.join(found)}; name one" if found else f"is no row; choose from {_listed(rows)}"
        raise InputError(f"{setting}: {word} {fault}")
    return [entry for own in found.values() for entry in own]


def _listed(rows: Sequence[Row]) -> str:
    return ", ".join(row.name for row in rows)
