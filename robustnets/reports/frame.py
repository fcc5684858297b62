"""Everything that is finished, as one DataFrame."""

import os
from typing import TYPE_CHECKING, Any

from robustnets.reports.naming import unreliability
from robustnets.reports.paper.entries import file_of, typed_eps
from robustnets.reports.results import Result, read_results, validation_of
from robustnets.reports.studies import studies_of

if TYPE_CHECKING:
    import pandas


def load_results(out: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A row for each finished replicate, set of laws, comparison, defense and verdict; `kind` says which.

    Rows stem from the same data, model and training only if they have the same `study`, and from the same code only
    if they have the same `revision` too. Then come each one's headline figures, and its settings by their dotted names.
    Where a verdict's headline cannot be trusted, `unreliable` says why. A verdict also has the
    `checkpoint_file` that it judged, and its `eps` as it was typed.
    """
    import pandas

    results = read_results(out)
    titles = {result: study.title for study in studies_of(results) for result in study.results}
    rows = [
        {"kind": result.kind, "study": titles[result], "file": str(result.path)}
        | {"revision": result.record.revision, "outdated": result.record.outdated}
        | _headline(result)
        | {"seconds": result.record.context.get("seconds")}
        | result.settings
        for result in results
    ]
    return pandas.DataFrame(rows)


def _headline(result: Result) -> dict[str, Any]:
    if result.kind != "verdict":
        keys = ("status", "test_accuracy", "oob_accuracy", "best_epoch", "p_value", "conclusion")
        return {key: result.held[key] for key in keys if key in result.held} | validation_of(result.held)
    verdict = result.verdict
    gains = {f"{name}_gain": gain for name, gain in verdict.difference().items()} if verdict.undefended else {}
    extras = {name: getattr(verdict, name) for name in ("evading", "targeted", "certified")}
    row: dict[str, Any] = {"checkpoint_file": file_of(result), "eps": typed_eps(result)}
    row["unreliable"] = unreliability(verdict)
    for name, found in (verdict.estimates | extras | gains).items():
        if found:
            row |= {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}
    row |= {"approximation": verdict.approximation, "remaining": verdict.remaining}
    return row | {"warnings": " ".join(verdict.warnings), "images_hash": result.hashes.get("images hash")}
