"""How the page sets a table's cells and headings."""

from dataclasses import dataclass

from robustnets.evaluation.estimates import Estimate
from robustnets.reports.tables import Difference, Percent, cell_text
from robustnets.reports.wording import in_words

_SHORT = 12  # characters, of which three cells fit side by side on a phone
_LONG_WORD = 22  # characters; a longer one, such as a file's name, may be broken anywhere


@dataclass(frozen=True)
class Cell:
    """A table on the page may hold these too."""

    text: str
    small: str = ""
    """Set under the text."""
    style: str = ""
    """A class of the page's style sheet."""
    anchor: str = ""
    """The block that the text links to."""

    def __str__(self) -> str:
        return f"{self.text} {self.small}".strip()

    @property
    def classes(self) -> str:
        is_long = max(map(len, str(self).split()), default=0) > _LONG_WORD
        return f"{self.style} long".strip() if is_long else self.style


def cell_of(value: object) -> Cell:
    if isinstance(value, Cell):
        return value
    text = cell_text(value)
    if isinstance(value, Estimate | Difference):
        figure, _, interval = text.partition(" ")
        return Cell(figure, interval, "number")
    if isinstance(value, int | float | Percent):
        return Cell(text, style="number")
    return Cell(text, style="indented" if text.startswith(" ") else "short" * (0 < len(text) <= _SHORT))


def heading_of(column: str) -> str:
    """In words, from a capital. Only a column that is named like a key is changed otherwise."""
    words = in_words(column) if column.replace(".", "_").replace(" ", "_").isidentifier() else column
    return words[0].upper() + words[1:] if len(words.partition(" ")[0]) > 1 else words
