"""Users' text, made to stay text in LaTeX, Markdown and a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable

_GREEK = {letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδζηθικμνξπρστυχψω"}
_GREEK |= {letter: unicodedata.name(letter).split()[-1].title() for letter in "ΓΔΘΞΠΣΦΨΩ"}
_GREEK |= {"ε": "varepsilon", "ϵ": "epsilon", "φ": "varphi", "ϕ": "phi", "λ": "lambda", "Λ": "Lambda", "µ": "mu"}
_SYMBOLS = {"±": r"\pm", "−": "-", "×": r"\times", "∞": r"\infty", "ℓ": r"\ell", "≤": r"\leq", "≥": r"\geq"}
_SYMBOLS |= {"†": r"^\dagger", "‡": r"^\ddagger", "→": r"\to", "²": "^2", "₁": "_1", "₂": "_2", "°": r"^\circ"}
_LATEX = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\texttt{\char18}"}
    | {character: f"${symbol}$" for character, symbol in _SYMBOLS.items()}
    | {character: f"$\\{name}$" for character, name in _GREEK.items()}
    | {"ℓ∞": r"$\ell_\infty$", "ℓ₂": r"$\ell_2$"}
)
# What pdfLaTeX sets with no package: dashes, quotes, and Latin letters but those that need the T1 font encoding.
_TYPESET = re.compile(r"[ -~–—‘’“”]|(?![ÐðÞþĄąĘęĮįŲųĐđĦħĸĿŀŉŊŋŦŧſ])[À-ſ]")


def latex_text(text: str) -> str:
    """It compiles in any engine. A character that only XeTeX or LuaTeX can set is spelt U+XXXX under pdfLaTeX."""

    def spelt(found: re.Match[str]) -> str:
        if found[0] in _LATEX or _TYPESET.match(found[0]):
            return _LATEX.get(found[0], found[0])
        return rf"{{\ifdefined\Umathcode {found[0]}\else [U+{ord(found[0]):04X}]\fi}}"

    escaped = re.sub("ℓ[∞₂]|.", spelt, unicodedata.normalize("NFC", _one_line(text)))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def latex_row(cells: list[str]) -> str:
    """Of cells that are LaTeX already."""
    # The braces keep a row that starts with a bracket from being read as an argument of the line break before it.
    return "{}" * cells[0].startswith(("[", "*")) + " & ".join(cells) + r" \\"


def markdown_text(text: str) -> str:
    """Underscores within a word, and brackets that no link follows, mean nothing to Markdown and stay as they are."""
    return re.sub(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]", r"\\\g<0>", _one_line(text))


def csv_text(lines: Iterable[Iterable[object]]) -> str:
    """Text that starts like a formula gets an apostrophe, as a spreadsheet would run it."""

    def guarded(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    csv.writer(text := io.StringIO()).writerows(map(guarded, line) for line in lines)
    return text.getvalue()


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
