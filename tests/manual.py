"""Runs the examples on a page of the manual; docs/architecture.md says which run as printed and which are shrunk.

`python tests/manual.py docs/tutorial.md` writes what they print into the page.
"""

import glob
import io
import re
import runpy
import shlex
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from shrinking import Shrinker

from robustnets.cli.main import main

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"^```(python|console|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
LINE = r"((?:.*\\\n)*.+)\n"  # with its continuations
COMMAND = {"sh": re.compile(LINE), "console": re.compile(rf"^\$ {LINE}((?:(?!\$ ).*\n)*)", re.MULTILINE)}
VARYING = 0.2
"""The share of an output's words that another processor may change, such as a law's family or a warning."""


@dataclass
class Example:
    language: str
    source: str
    shown: str | None = None
    """The output that the page gives."""
    span: tuple[int, int] = (0, 0)
    """Where on the page that is."""
    printed: str | None = None
    """What it printed, if it ran as it is written."""

    @property
    def file(self) -> str | None:
        """A block that opens with `# name.py` is a file to save."""
        named = re.match(r"# (\w+\.py)\n", self.source)
        return named and named[1]

    @property
    def words(self) -> list[str]:
        return shlex.split(self.source.replace("\\\n", " "), comments=True)

    @property
    def is_outdated(self) -> bool:
        """Only words are compared, as figures and times depend on the processor."""
        if self.shown is None or self.printed is None:
            return False
        shown, printed = (set(re.findall(r"\b[A-Za-z_]{2,}\b", text)) for text in (self.shown, self.printed))
        return len(shown - printed) > VARYING * len(shown) or bool(self.shown.strip() and not self.printed)


def examples_on(page: Path) -> Iterator[Example]:
    text = page.read_text("utf-8")
    for block in FENCE.finditer(text):
        if block[1] == "python":
            yield Example("python", block[2], block[3], block.span(3))
        else:
            for one in COMMAND[block[1]].finditer(text, *block.span(2)):
                yield Example(block[1], one[1], *([one[2], one.span(2)] if block[1] == "console" else []))


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """As a reader would, with its modules importable. They are forgotten afterwards, as pages reuse names."""
    path = sys.path[:]
    sys.path.insert(0, str(folder))
    try:
        with chdir(folder):
            yield
    finally:
        sys.path[:] = path
        for file in folder.glob("*.py"):
            sys.modules.pop(file.stem, None)


def run_page(page: Path, shrinker: Shrinker) -> list[Example]:
    """In the current folder, from top to bottom."""
    examples, names, all_real = list(examples_on(page)), {"__name__": "__main__"}, True
    for example in examples:
        if example.language == "python":
            example.printed = run_python(example, names)
        elif example.words[:1] != ["robustnets"]:
            example.printed = _run_other(example.words)
        elif all_real := example.language == "console" and _is_offline(example.words[1:], all_real):
            example.printed = run_command(example.words[1:], refused=example.shown.startswith("robustnets: "))
        else:
            for words in shrinker.commands_for(example.words[1:]):
                run_command(words)
    return examples


def run_python(example: Example, names: dict[str, object]) -> str:
    with redirect_stdout(io.StringIO()) as printed:
        if example.file:
            Path(example.file).write_text(example.source, "utf-8")
        else:
            exec(compile(example.source, "<the manual>", "exec"), names)
    return printed.getvalue()


def run_command(words: list[str], refused: bool = False) -> str:
    expanded = [found for word in words for found in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        try:
            main(expanded)
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
    assert status == (2 if refused else 0), f"robustnets {shlex.join(words)}\n{printed.getvalue()}"
    return printed.getvalue()


def _is_offline(words: list[str], after_real: bool) -> bool:
    """It names the digits; or it needs no data, and only reads what the examples before it have really made."""
    only_reads = words[0] in ("inspect", "report") or (words[0] == "table" and "checkpoint" not in " ".join(words))
    return bool({"data=digits", "experiment=demo"} & set(words)) or (only_reads and after_real)


def _run_other(words: list[str]) -> str | None:
    """What installs, tests or benchmarks the project is only checked to exist."""
    match words:
        case ["python", script] if Path(script).exists():
            with redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(script, run_name="__main__")
            return printed.getvalue()
        case ["cat", file]:
            return Path(file).read_text("utf-8")
        case ["python", script, *_]:
            assert (ROOT / script).exists(), words
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8"), words
        case ["pip", "install", *_] | []:
            pass
        case _:
            raise AssertionError(f"the tests cannot run: {shlex.join(words)}")
    return None


def rewrite(page: Path, examples: list[Example]) -> None:
    """An output that was shortened with `...` is printed instead, to be shortened again."""
    text = page.read_text("utf-8")
    for example in reversed([one for one in examples if one.shown is not None and one.printed is not None]):
        printed = "".join(f"{line.rstrip()}\n" for line in example.printed.strip("\n").splitlines())
        if "..." in example.shown.splitlines():
            print(f"{page.name}: {example.source}\n{printed}")
        else:
            text = text[: example.span[0]] + printed + text[example.span[1] :]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for page in [Path(name).absolute() for name in sys.argv[1:]]:
        with TemporaryDirectory() as shared, TemporaryDirectory() as folder, working_in(Path(folder)):
            rewrite(page, run_page(page, Shrinker(Path(shared))))
