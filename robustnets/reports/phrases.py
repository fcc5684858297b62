"""Lists, counts and ranges, in English."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(items: Iterable[str]) -> str:
    """`a, b and c`, each once."""
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} and {last}" if others else last


def span(values: Iterable[float], form: str = "{:,.0f}") -> str:
    """`1 to 2`; or just `1`, if the least and the greatest read alike."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(form.format, ordered[:1] + ordered[-1:])))
