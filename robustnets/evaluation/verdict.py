"""The verdict: accuracy under each threat, with intervals and checks."""

import base64
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from robustnets.errors import InputError
from robustnets.evaluation.estimates import Estimate, paired_difference
from robustnets.evaluation.examples import Example
from robustnets.quantities import format_eps
from robustnets.storage.records import Record, read_record, write_record

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas


@dataclass(frozen=True)
class AttackResult:
    """What one attack achieved alone, and at what cost."""

    source: str
    """What the attack ran on: a threat, or `graybox_base` or `graybox_served`."""
    attack: str
    """Its name."""
    accuracy: Estimate
    """The model's accuracy on its images, scored afresh."""
    seconds: float
    """The time that it took."""
    queries: int
    """Answers and gradients that it asked for, over all images."""
    gradients: int
    """Gradients that it took, over all images."""
    distances: list[float | None] | None = None
    """From a minimal attack, for each image: how far it went, or None if that fools under a quarter of draws."""
    distance_norm: str | None = None
    """The norm in which `distances` are measured."""
    progress: list[tuple[int, float]] = field(default_factory=list, repr=False)
    """Calls on an image, and accuracy by then as the attack itself saw it. Empty if it ran on another network."""

    @property
    def median_distance(self) -> float | None:
        """Over the images that are right when clean; None if it fooled less than half of them."""
        moved = sorted((d for d in self.distances or [] if d != 0), key=lambda d: (d is None, d))
        return moved[(len(moved) - 1) // 2] if moved else None


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """A model's accuracy under attack at one eps, with intervals and checks. Print it for a summary."""

    clean: Estimate
    """The accuracy with no attack."""
    robust: Estimate
    """The figure to report: the accuracy when each image meets the worst attack of any threat."""
    threats: dict[str, Estimate | str]
    """For each threat its accuracy, or why it was skipped."""
    graybox: dict[str, Estimate]
    """The graybox threat's two parts: the attacker has the `base`, or an ensemble `served` before."""
    attacks: list[AttackResult]
    """Each attack's own accuracy and cost."""
    warnings: list[str]
    """The checks that failed, and what was done about each."""
    eps: float
    """How far the attacker could move an image, for pixels in [0, 1]."""
    norm: str
    """`linf` or `l2`."""
    seed: int
    """The seed of the attacks and of the scoring."""
    random: bool
    """Whether the model was seen to answer the same image differently."""
    draws: int
    """Fresh answers that scored each image."""
    images_digest: str
    seconds: float
    """The time that it took."""
    queries: int
    """Answers that it asked the networks for, over all images."""
    gradients: int
    """Gradients that it took, over all images."""
    curve: list[tuple[float, Estimate]] = field(default_factory=list)
    """Robust accuracy at each eps asked for."""
    resubmitted: dict[int, Estimate] = field(default_factory=dict)
    """Robust accuracy when the attacker may send an image this many times."""
    adversarial: Tensor | None = None
    """The images behind `robust`."""
    undefended: "Verdict | None" = None
    """The base's own verdict, where there is a base."""
    labels: tuple[int, ...] = ()
    """Each image's true class."""
    approximation: str | None = None
    """Which gradients fooled the model most: its own, or those of the stand-in that this names."""
    remaining: float | None = None
    """By how much a longer white-box attack is likely to lower the accuracy."""
    unreliable: str | None = None
    """Why the figures may be far too high and what to pass, as when no gradient was found that works."""
    evading: Estimate | None = None
    """For a model that rejects: accuracy when the attacker must also avoid rejection."""
    targeted: Estimate | None = None
    """With `target`: how often the attacker gets that answer."""
    certified: Estimate | None = None
    """With `certify`: a lower bound on the robust accuracy of the model after randomised smoothing."""
    checks: dict[str, bool] = field(default_factory=dict)
    """Whether each check passed. One that did not run, or had nothing to test, is absent."""
    examples: list[Example] = field(default_factory=list)
    """A few small copies of its images, with the model's answers, for the report."""

    @classmethod
    def joined(cls, parts: Sequence["Verdict"]) -> "Verdict":
        """The verdict on all the images, from those of `evaluate(..., part=i)` in order."""
        from robustnets.evaluation.joining import join

        return parts[0] if len(parts) == 1 else join(parts)

    @property
    def extras(self) -> dict[str, Estimate]:
        """The further figures that were asked for."""
        found = {"evading": self.evading, "target reached": self.targeted, "certified, smoothed": self.certified}
        return {name: estimate for name, estimate in found.items() if estimate}

    @property
    def by_class(self) -> "pandas.DataFrame":
        """Each class's images, and its clean and robust accuracy."""
        import pandas

        if not self.labels:
            raise InputError("this verdict was stored without its labels; run it again")
        each = pandas.DataFrame({"class": self.labels, "clean": self.clean.per_image, "robust": self.robust.per_image})
        return each.groupby("class").agg(images=("clean", "size"), clean=("clean", "mean"), robust=("robust", "mean"))

    def plot(self) -> "matplotlib.figure.Figure":
        """Accuracy by threat and by class, and against eps if there is a curve."""
        from robustnets.evaluation.plotting import plot

        return plot(self)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write all of it, the adversarial images too, for `load_verdict`: as `.json`, or else as safetensors."""
        result: dict[str, Any] = {"verdict": self.to_stored()}
        tensors = {}
        for name, verdict in {"adversarial": self, "base_adversarial": self.undefended}.items():
            if verdict and verdict.adversarial is not None:
                tensors[name] = verdict.adversarial.cpu().contiguous()
        if self.undefended:
            result["undefended"] = {"verdict": self.undefended.to_stored()}
        if Path(file).suffix == ".json":
            result["tensors"], tensors = base64.b64encode(safetensors.torch.save(tensors)).decode(), {}
        write_record(Path(file), Record("verdict", result), tensors)

    @property
    def per_image(self) -> Tensor:
        """(N,): each image's chance of a right answer under attack. Its mean is `robust.value`."""
        return torch.tensor(self.robust.per_image, dtype=torch.float64)

    @property
    def estimates(self) -> dict[str, Estimate]:
        """Clean, each threat that ran, and robust."""
        ran = {threat: found for threat, found in self.threats.items() if isinstance(found, Estimate)}
        return {"clean": self.clean, **ran, "robust": self.robust}

    def difference(self, other: "Verdict | None" = None) -> dict[str, Estimate]:
        """This verdict less `other`, by default the undefended base's, paired by image, for what both hold."""
        other = other or self.undefended
        if other is None:
            raise InputError("this verdict has no base; pass the verdict to compare it with")
        if other.images_digest != self.images_digest:
            raise InputError(
                "a paired difference needs verdicts on the same images; judge both models on one set, in one order"
            )
        return {name: paired_difference(self.estimates[name], theirs) for name, theirs in self._matching(other).items()}

    @property
    def base_estimates(self) -> dict[str, Estimate]:
        """The undefended base's counterpart of each of `estimates`."""
        return self._matching(self.undefended) if self.undefended else {}

    def _matching(self, other: "Verdict") -> dict[str, Estimate]:
        # Whoever has an undefended network has all of it.
        theirs = {"graybox": other.estimates.get("whitebox")} | other.estimates
        return {name: found for name in self.estimates if (found := theirs.get(name))}

    @property
    def table(self) -> "pandas.DataFrame":
        """Accuracy by threat with its interval, and the gain over the base where there is one."""
        import pandas

        gains = self.difference() if self.undefended else {}
        rows: dict[str, dict[str, Any]] = {
            name: {"accuracy": found.value, "low": found.low, "high": found.high}
            | ({"gain": gain.value, "gain_low": gain.low, "gain_high": gain.high} if (gain := gains.get(name)) else {})
            for name, found in (self.estimates | self.extras).items()
        }
        if self.unreliable:
            rows["robust"] = {**rows["robust"], "note": "unreliable"}
        return pandas.DataFrame.from_dict(rows, orient="index").rename_axis("threat")

    @property
    def title(self) -> str:
        """What was measured, in a line."""
        kind = f"random, {self.draws} draws each" if self.random else "no randomness seen"
        return f"{self.norm} eps {format_eps(self.eps)}, {len(self.clean.per_image)} images, {kind}"

    def __repr__(self) -> str:
        gains = self.difference() if self.undefended else {}
        lines = [f"Verdict: {self.title}"]
        for name, found in {"clean": self.clean, **self.threats, "robust": self.robust}.items():
            gain = f"  {gains[name].in_points()} over the base" if name in gains else ""
            lines.append(f"  {name:9}{'skipped: ' * isinstance(found, str)}{found!s:21}{gain}".rstrip())
        lines[-1] += "  UNRELIABLE" * bool(self.unreliable)
        lines += [f"  {name:8} {found}" for name, found in self.extras.items()]
        lines += [f"  {self.method}"] * bool(self.method)
        return "\n".join(lines + [f"  ! {warning}" for warning in self._notes])

    @property
    def method(self) -> str:
        """How the white-box figure was reached, in a sentence or two."""
        source = f"Gradients: {self.approximation}. " if self.approximation else ""
        more = (
            ""
            if self.remaining is None
            else f"A longer attack would lower accuracy by about {100 * self.remaining:.1f} points."
        )
        return (source + more).strip()

    @property
    def _notes(self) -> list[str]:
        doubts = [f"Unreliable: {self.unreliable}"] if self.unreliable else []
        return [warning for warning in self.warnings if warning != self.unreliable] + doubts

    def _repr_html_(self) -> str:
        from html import escape

        warnings = "".join(f"<li>{escape(warning)}</li>" for warning in self._notes)
        table = self.table.to_html(float_format="{:.1%}".format, na_rep="")
        return f"<p><b>{self.title}</b></p>{table}<p>{escape(self.method)}</p><ul>{warnings}</ul>"

    def to_stored(self) -> dict[str, Any]:
        """Plain data, without the images or the base's verdict."""
        kept = {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.name not in ("adversarial", "undefended")
        }
        return asdict(Verdict(**kept)) | {"resubmitted": {str(k): asdict(v) for k, v in self.resubmitted.items()}}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Verdict":
        def estimate(held: dict[str, Any]) -> Estimate:
            return replace(Estimate(**held), per_image=tuple(held["per_image"]))

        def attack(held: dict[str, Any]) -> AttackResult:
            progress = [(calls, accuracy) for calls, accuracy in held.get("progress", [])]
            typed: dict[str, Any] = {"accuracy": estimate(held["accuracy"]), "progress": progress}
            return AttackResult(**held | typed)

        rebuilt: dict[str, Any] = {
            "clean": estimate(stored["clean"]),
            "robust": estimate(stored["robust"]),
            "threats": {
                name: held if isinstance(held, str) else estimate(held) for name, held in stored["threats"].items()
            },
            "graybox": {name: estimate(held) for name, held in stored["graybox"].items()},
            "attacks": list(map(attack, stored["attacks"])),
            "curve": [(eps, estimate(held)) for eps, held in stored["curve"]],
            "resubmitted": {int(tries): estimate(held) for tries, held in stored["resubmitted"].items()},
            "labels": tuple(stored.get("labels", ())),
            "examples": [Example(**held) for held in stored.get("examples", [])],
        }
        rebuilt |= {name: estimate(stored[name]) for name in ("evading", "targeted", "certified") if stored.get(name)}
        return cls(**stored | rebuilt)


def load_verdict(file: str | os.PathLike[str]) -> Verdict:
    """The verdict in a file from `Verdict.save` or `robustnets evaluate`."""
    record, tensors = read_record(Path(file))
    if record.kind != "verdict":
        raise InputError(f"{file} holds a {record.kind}, not a verdict; the files of verdicts are in out/verdicts")
    held = record.result
    tensors = safetensors.torch.load(base64.b64decode(held["tensors"])) if "tensors" in held else tensors
    verdict = Verdict.from_stored(held["verdict"] | {"adversarial": tensors.get("adversarial")})
    if "undefended" in held:
        base = Verdict.from_stored(held["undefended"]["verdict"] | {"adversarial": tensors.get("base_adversarial")})
        verdict = replace(verdict, undefended=base)
    outdated = ["An older revision of the evaluator gave this verdict; run it again."] * record.outdated
    return replace(verdict, warnings=[*outdated, *verdict.warnings])
