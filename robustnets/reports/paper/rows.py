"""Sorting entries into named rows. It needs no verdict, so a wrong name or baseline is refused before any work."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from robustnets.errors import InputError
from robustnets.reports.paper.entries import Entry
from robustnets.reports.paper.paths import differ_in_a_number, relative, short_names, without_seeds
from robustnets.reports.paper.settings import TableSettings
from robustnets.reports.phrases import listing
from robustnets.reports.studies import differing, grouped, shown

_DECIMAL = re.compile(r"\d+(?:\.\d+)?(?:e-\d+)?")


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
    """In the order of the entries; but where a glob put eps16 before eps2, in that of the numbers."""
    as_given = _automatic(entries, settings.seeds)
    rows = _by_their_numbers(as_given)
    if isinstance(settings.names, list):
        if rows != as_given:
            raise InputError(
                f"table.names is a list, and it is not clear whether its order is {_listed(rows)} or that of the "
                f"files, {_listed(as_given)}. Name each row, as in table.names='{{{rows[0].name}: Ours}}'"
            )
        rows = _named_in_order(rows, settings.names)
    elif settings.names:
        meant = [(_meant(rows, word, "table.names"), name) for word, name in settings.names.items()]
        meant.sort(key=lambda pair: -len(pair[0]))  # pgd_awp* keeps its files from pgd*, in either order
        rows = _renamed(rows, {entry: name for own, name in meant for entry in own})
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
        copies = [list(dict.fromkeys(paths[one.file] for one in own if one.file)) for own in row.seeds.values()]
        if len(copies) > 1:
            which = ", ".join(own[0] for own in copies) if all(copies) else f"{len(copies)} seeds"
            notes.append(f"{row.name} is the mean of {which}.")
        elif row.automatic and row.files:
            notes.append(f"{row.name} is {paths[row.files[0]]}.")
        notes += [f"{listing(own)} hold the same weights, and count as one seed." for own in copies if own[1:]]
    single = [row.name for row in rows if len(row.files) == 1 and not row.automatic]
    if settings.seeds == "auto" and (alike := differ_in_a_number(single)):
        notes.append(
            f"{alike[0]} and {alike[1]} differ in a number that may not be a seed, so each has a row. "
            "If it is one, add table.seeds=number."
        )
    changed = dict.fromkeys(entry.file for row in rows for entry in row.entries if entry.file and entry.is_stale)
    return notes + [f"{paths[file]} has changed since it was judged; these are its old figures." for file in changed]


def differences_in_words(facts: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """For each, in words, as few of its settings as set it apart from the others."""
    # Names first, such as the defense's; a hash only if nothing else differs.
    keys = sorted(differing(facts), key=lambda key: key == "images")
    keys.sort(key=lambda key: (not key.endswith(("name", "names")), key.endswith(("code", "hash"))))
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
    if key == "images":
        return f"on {value:,} images"
    if value is None:
        return ""
    return str(value) if key.endswith("name") else f"{key.replace('model.normalize', 'normalize')}={shown(key, value)}"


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
        further = differences_in_words([own[0].model for own in models_of_it])
        rows += [Row(", ".join([name, *words]), own) for own, words in zip(models_of_it, further, strict=True)]
    return rows


def _by_their_numbers(rows: Sequence[Row]) -> list[Row]:
    """Rows of files whose names differ only in numbers change places, if they came in the order of the alphabet."""
    ordered = list(rows)
    named_by_path = [place for place, row in enumerate(rows) if row.files and not row.entries[0].name]
    for places in grouped(named_by_path, lambda place: _DECIMAL.sub("0", rows[place].name)).values():
        alike = [rows[place] for place in places]
        files = [row.files[0] for row in alike]
        if files in (sorted(files), sorted(files, key=Path)):
            alike.sort(key=lambda row: list(map(float, _DECIMAL.findall(row.name))))
        for place, row in zip(places, alike, strict=True):
            ordered[place] = row
    return ordered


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
    files = _matching([file for row in rows for file in row.files], word)
    found = {row.name: own for row in rows if (own := [entry for entry in row.entries if entry.file in files])}
    if not found or (len(found) > 1 and not set(word) & set("*?[")):
        fault = f"fits the rows {', '.join(found)}; name one" if found else f"is no row; choose from {_listed(rows)}"
        raise InputError(f"{setting}: {word} {fault}")
    return [entry for own in found.values() for entry in own]


def _matching(files: Sequence[str], word: str) -> list[str]:
    """Below the folder that they share, if any match there: in pgd_paper/ckpts, `pgd*` does not mean every file."""
    whole, ending = Path(word).expanduser().absolute().as_posix(), f"*/{Path(word).as_posix()}"

    def fits(path: str, pattern: str) -> bool:
        return path == pattern or any(fnmatchcase(path, pattern + rest) for rest in ("", "/*", ".[!0-9]*"))

    below = [file for file, path in relative(files).items() if fits(f"/{path}", ending)]
    return below or [file for file in files if any(fits(Path(file).as_posix(), one) for one in (whole, ending))]


def _listed(rows: Sequence[Row]) -> str:
    return ", ".join(row.name for row in rows)
