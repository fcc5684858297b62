"""docs/api.md: the public names of the package, and the classes that they return, from their docstrings."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import robustnets
from robustnets.quantities import Checked

SECTIONS = {
    "study": "The verbs",
    "evaluation": "Verdicts and certificates",
    "attacks": "Attacks",
    "data": "Data",
    "training": "Training",
    "distribution": "Laws",
    "uncertainty": "The bootstrap",
    "defense": "Defenses",
    "tuning": "Tuning a defense",
    "reports": "Results, tables and inspection",
    "errors": "Errors",
}
"""By the folder in which a name is defined."""
INTERNAL = {
    "Adaptive": "search",
    "AdaptiveQuery": "search uses_gradients",
    "Bagged": "require_alike",
    "CentredLaw": "factor unit draw",
    "Classifier": "log_step guard",
    "Dataset": "alphabetical native require_training to_judge",
    "Inspection": "checkpoints about difference filters rows shown_rows checkpoint_rows",
    "Laws": "to_stored from_stored",
    "LayerLaw": "live dead_width draw log_pdf",
    "Methods": "marked keys",
    "PaperTable": "rows settings cells columns differences has_files parts",
    "RandomEnsemble": "settings get_extra_state",
    "RedrawnWeights": "needs_laws",
    "Recipe": "attack_steps passes against",
    "Split": "digest fingerprints of",
    "Torchattacks": "uses_gradients",
    "Trained": "provenance recorded",
    "Verdict": "images_digest to_stored from_stored",
}
"""Members that the package's own folders share, and that users should not rely on."""

_HEAD = """\
# Python reference

This page is generated from the code by `make reference`. It lists what `import robustnets as rn` offers, and the
classes that those functions return. For a tour with examples, see [Using robustnets from Python](python.md).
The [glossary](glossary.md) defines the terms.
"""
_WIDTH = 110
_ONLY_RETURNED = ("Verdict", "Certificate")  # public, but users do not call them
_OPAQUE = ("Result", "Checked")  # a stored record, which users read through `load_results`; the parent of all settings


@dataclass(frozen=True)
class Entry:
    """A function, a class, or a class's field, property or method."""

    name: str
    call: str
    """Its parameters in brackets, if it is called."""
    gives: str
    """The type that it holds or returns; for a class, its parents."""
    doc: str


def api_page() -> str:
    by_section: dict[str, dict[str, Any]] = {title: {} for title in SECTIONS.values()}
    for name, thing in documented().items():
        by_section[SECTIONS[thing.__module__.split(".")[1]]][name] = thing
    contents = ["| Section | Names |", "|---|---|"]
    contents += [f"| {title} | {', '.join(map(_link, things))} |" for title, things in by_section.items()]
    parts = [_HEAD.rstrip(), "\n".join(contents)]
    for title, things in by_section.items():
        parts += [f"## {title}", *(part for name, thing in things.items() for part in _described(name, thing))]
    return "\n\n".join(filter(None, parts)) + "\n"


def documented() -> dict[str, Any]:
    """The public names, functions first; then each class of ours that one of them holds or returns, and so on."""
    public = sorted(robustnets.__all__, key=lambda name: (name[0].isupper(), name))
    things = [getattr(robustnets, name) for name in public]
    for thing in things:
        visible = vars(sys.modules[thing.__module__])
        for word in re.findall(r"\w+", " ".join(entry.gives for entry in entries_of(thing))):
            for kind in filter(inspect.isclass, get_args(visible.get(word)) or [visible.get(word)]):
                is_ours = kind.__module__.startswith("robustnets.")
                if is_ours and kind not in things and kind.__name__ not in _OPAQUE:
                    things.append(kind)
    named: dict[str, Any] = {}
    for thing in things:  # a second class of one name goes by its module too
        named[f"{thing.__module__.rpartition('.')[2]}." * (thing.__name__ in named) + thing.__name__] = thing
    return named


def entries_of(thing: Any) -> list[Entry]:
    """Its own entry; then, for a class, those of its members."""
    node = ast.parse(inspect.getsource(thing)).body[0]
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    if isinstance(node, ast.FunctionDef):
        return [Entry(node.name, _call(thing), _type(node.returns), inspect.getdoc(thing) or "")]
    is_built = getattr(robustnets, node.name, None) is thing and not getattr(thing, "_is_protocol", False)
    is_built &= node.name not in _ONLY_RETURNED
    call = _call(thing.__init__) if is_built and "__init__" in vars(thing) else ""
    docs = [ast.get_docstring(node), call and "__init__" in inspect.getsource(thing) and thing.__init__.__doc__]
    own = Entry(
        node.name, call, " ".join(map(_type, node.bases)), "\n\n".join(inspect.cleandoc(doc) for doc in docs if doc)
    )
    return [own, *(one for one in _members(thing, node) if one.name not in INTERNAL.get(node.name, "").split())]


def _members(kind: type, node: ast.ClassDef) -> Iterator[Entry]:
    for part, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(part, ast.AnnAssign) and (name := ast.unparse(part.target))[0] != "_":
            doc = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            if not issubclass(kind, Checked):  # docs/settings.md has those
                yield Entry(name, "", _type(part.annotation), doc)
        elif isinstance(part, ast.FunctionDef) and part.name[0] != "_":
            doc, is_property = ast.get_docstring(part), "property" in " ".join(map(ast.unparse, part.decorator_list))
            if doc or not any(hasattr(parent, part.name) for parent in kind.__bases__):  # a hook of torch or Lightning
                call = "" if is_property else _call(getattr(kind, part.name))
                yield Entry(part.name, call, _type(part.returns), doc or "")


def _call(function: Any) -> str:
    """Without the types, which are mostly long unions that the docstring puts in words."""
    signature = inspect.signature(function)
    plain = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def _type(annotation: ast.expr | None) -> str:
    return ast.unparse(annotation).strip("'") if annotation else ""


def _described(name: str, thing: Any) -> Iterator[str]:
    own, *members = entries_of(thing)
    yield f"### {name}"
    if own.call:
        line = f"rn.{name}{own.call}" + f" -> {own.gives}" * (inspect.isfunction(thing) and own.gives != "None")
        yield f"```text\n{textwrap.fill(line, _WIDTH, subsequent_indent='    ', break_on_hyphens=False)}\n```"
    elif name in robustnets.__all__:
        yield f"`rn.{name}`"
    doc, has_settings, _ = own.doc.partition("\n\nSettings:\n")
    yield from map(_paragraph, doc.split("\n\n"))
    if has_settings or (inspect.isclass(thing) and issubclass(thing, Checked)):
        yield "The [table of settings](settings.md#settings) explains its remaining keywords, under the same names."
    if members:
        rows = [[f"`{one.name}{one.call}`", f"`{one.gives}`", _in_a_line(one.doc)] for one in members]
        lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows]
        yield "\n".join(["| Member | Type | Meaning |", "|---|---|---|", *(f"| {line} |" for line in lines)])


def _paragraph(text: str) -> str:
    """`Args:` becomes a list."""
    if not text.startswith("Args:\n"):
        return text
    arguments = re.findall(r"^    ([\w*, ]+?): (.*(?:\n {8}.*)*)", text, re.MULTILINE)
    return "\n".join(f"- `{name}`: {_in_a_line(words)}" for name, words in arguments)


def _link(name: str) -> str:
    return f"[{name}](#{name.lower().replace('.', '')})"


def _in_a_line(text: str) -> str:
    return " ".join(text.split())
