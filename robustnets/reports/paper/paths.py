"""What checkpoints' paths say: which are seeds of one model, and what sets the models apart."""

import itertools
import os
import re
from collections.abc import Sequence

_ENDING = re.compile(r"(-[0-9a-f]{12}(?=\.safetensors$))?(\.(safetensors|ckpt|pth?|th|bin|tar|index|json))*$", re.I)
"""A file's endings; before those of ours, its key too."""
_NUMBER = r"(?<![\d])(?<!\d\.)(\d+)(?!\d|\.\d)"
"""A whole number, and no part of a decimal one."""
_PERHAPS_SEEDS = ("s", "run", "rep", "replicate")
"""`s10` may also be ten steps, so these words name seeds only if their numbers count up one by one.

`trial` is not among them, as the trials of Optuna and Ray Tune differ in their hyperparameters.
"""
_OF_A_RUN = re.compile(
    r"(?<![a-z])(version|epoch|ep|iter|iteration|checkpoint|step(?==)|(val_)?(loss|acc|accuracy))[-_=]?\d+(\.\d+)?"
    r"|\d{4}-\d\d-\d\d|\d\d-\d\d-\d\d|\d{8}[-_]\d{6}",
    re.I,
)
"""What trainers put in a path by themselves: a count of runs, the time, the epoch that was kept and its score."""
_SAYS_LITTLE = re.compile(r"(best|last|latest|final|models?|checkpoints?|ckpts?|weights|pytorch|[-_.])*")
_SEPARATORS = "-_ ,."


def relative(files: Sequence[str]) -> dict[str, str]:
    """Each file, from the deepest folder that holds them all."""
    parts = {file: re.split(r"[/\\]", file) for file in files}
    shared = len(os.path.commonprefix([own[:-1] for own in parts.values()]))  # noqa: RUF071
    return {file: "/".join(own[shared:]) for file, own in parts.items()}


def abridged(files: Sequence[str]) -> dict[str, str]:
    """Each file's name, after as many of its first folders as tell them all apart: `pgd/seed0/…/last.ckpt`."""
    paths = {file: path.split("/") for file, path in relative(files).items()}
    depth = 1
    while len({tuple(parts[:depth]) for parts in paths.values()}) < len(set(map(tuple, paths.values()))):
        depth += 1
    return {
        file: "/".join([*parts[:depth], "…", parts[-1]] if len(parts) > depth + 2 else parts)
        for file, parts in paths.items()
    }


def without_seeds(files: Sequence[str], seeds: str) -> dict[str, str]:
    """Each path without its ending and its seed, so that the seeds of one model become equal.

    If no two do, the seeds stay.
    """
    whole = {file: _ENDING.sub("", file.replace("\\", "/")) for file in files}
    if len(set(whole.values())) < len(whole):  # net.pt beside net.ckpt
        whole = {file: re.sub(r"\.safetensors$", "", file.replace("\\", "/")) for file in files}
    if seeds == "none":
        return whole
    if seeds == "number":
        bare = _without_last_number(whole)
    else:
        bare = _without_seed(whole, "seed" if seeds == "auto" else seeds)
    if seeds == "auto":
        rest = {file: path for file, path in whole.items() if bare[file] == path}
        for word in _PERHAPS_SEEDS:
            own = relative(list(rest.values())).values()
            numbers = {int(number) for path in own for number in _after(word).findall(path)}
            if len(numbers) > 1 and max(numbers) - min(numbers) == len(numbers) - 1:
                return _if_any_join(whole, bare | _without_word(rest, word))
    return _if_any_join(whole, bare)


def differ_in_a_number(paths: Sequence[str]) -> list[str]:
    """Some paths that are alike but for one whole number, which could be a seed."""
    bare = _without_last_number({path: path for path in paths})
    return next((same for one in bare.values() if len(same := [path for path in bare if bare[path] == one]) > 1), [])


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """For each path, what differs from the others: `resnet_pgd/best` and `resnet_mart/best` give pgd, mart."""
    paths = list(dict.fromkeys(paths))
    if len(paths) == 1:
        *folders, name = paths[0].split("/")
        return {paths[0]: next((part for part in (name, *folders[::-1]) if not _SAYS_LITTLE.fullmatch(part)), name)}
    names = [path.split("/") for path in paths]
    shared = set(names[0]).intersection(*names)
    steps = [step for name in names for step in itertools.pairwise(name)]
    shared -= {folder for folder, part in steps if part.isdigit() and part not in shared}  # pgd/0 says more than 0
    own_parts = [[part for part in name if part not in shared] or name[-1:] for name in names]
    telling = [[part for part in own if not _SAYS_LITTLE.fullmatch(part)] or own for own in own_parts]
    choices = [list(map("/".join, telling)), list(map("/".join, own_parts)), list(relative(paths).values())]
    differing = next(choice for choice in choices if len(set(choice)) == len(paths))
    words = [re.split(r"([-_ /]+)", name) for name in differing]  # with the separators between them
    # A number keeps its word: eps_4 and wrn_28_10 stay whole.
    while all(len(own) > 2 and own[:2] == words[0][:2] and own[2][:1].isalpha() for own in words):
        words = [own[2:] for own in words]
    while all(len(own) > 2 and own[-2:] == words[0][-2:] and own[-1][:1].isalpha() for own in words):
        words = [own[:-2] for own in words]
    return {path: "".join(own) for path, own in zip(paths, words, strict=True)}


def _after(word: str) -> re.Pattern[str]:
    """`word` and its number: a word of its own, or one in CamelCase. `seed` is plain in net18seed0 and seeds/0 too."""
    start, between = r"(?<![^\W_])", "" if len(word) == 1 else "[-_=. ]?"
    if word == "seed":
        start, between = r"(?<![^\W\d_])", r"(?:[-_=. ]|s?/(?=\d+/))?"
    return re.compile(rf"(?:{start}|(?<=[a-z])(?=[A-Z][a-z]))(?i:{word}){between}{_NUMBER}(?![a-z])")


def _without_word(paths: dict[str, str], word: str) -> dict[str, str]:
    return {file: _closed_up(_after(word).sub("\0", path)) for file, path in paths.items()}


def _without_seed(paths: dict[str, str], word: str) -> dict[str, str]:
    """Each seed has a best epoch of its own, so that goes too; unless it tells two files of one seed apart."""

    def tidied(path: str) -> str:
        start = found.end() if (found := _after(word).search(path)) else len(path)
        return path[:start] + _OF_A_RUN.sub("\0", path[start:])

    tidy = {file: tidied(path) for file, path in paths.items()}
    choices = [paths, tidy] if len(set(tidy.values())) == len(tidy) else [paths]
    return min((_without_word(choice, word) for choice in choices), key=lambda bare: len(set(bare.values())))


def _without_last_number(paths: dict[str, str]) -> dict[str, str]:
    """Among paths that are alike but for their numbers, the last number that differs goes, wherever it is repeated."""
    split = {file: re.split(_NUMBER, path) for file, path in paths.items()}
    bare = {}
    for file, own in split.items():
        columns = list(zip(*(other for other in split.values() if other[::2] == own[::2]), strict=True))
        last = [column for column in columns if len(set(column)) > 1][-1:]
        bare[file] = _closed_up("".join("\0" if one in last else part for part, one in zip(own, columns, strict=True)))
    return bare


def _closed_up(path: str) -> str:
    """Without the gaps that are marked in it, and the separators and folders that they leave idle."""
    parts = []
    for part in path.split("/"):
        closed = re.sub(f"[{_SEPARATORS}]*\0", "", part).strip(_SEPARATORS) if "\0" in part else part
        parts += [closed] * bool(closed or not part)
    return "/".join(parts)


def _if_any_join(whole: dict[str, str], bare: dict[str, str]) -> dict[str, str]:
    """A file that had no seed is no seed of those that had one: pgd.pt may be a copy of any."""
    kept = {path for file, path in whole.items() if bare[file] == path}
    bare = {file: f"{path} (seeds)" if path in kept and path != whole[file] else path for file, path in bare.items()}
    return bare if len(set(bare.values())) < len(bare) else whole
