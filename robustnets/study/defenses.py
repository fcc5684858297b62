"""The step that builds a defense."""

from pathlib import Path

from robustnets.defense.ensemble import RandomEnsemble
from robustnets.defense.files import write_model
from robustnets.distribution.laws import load_laws
from robustnets.errors import InputError
from robustnets.study.replicates import is_sound
from robustnets.study.steps import Finish, Given, Step
from robustnets.study.workspace import Workspace


def defense_step(space: Workspace, base: Step | Given, laws: Step) -> Step:
    settings = space.settings.defense

    def make(path: Path, finish: Finish) -> None:
        require_sound(base)
        options = settings.model_dump(include={"layers", "fraction", "members", "combine"})
        write_model(path, RandomEnsemble(space.load(base.path), load_laws(laws.path), **options), finish({}))

    keyed = laws.settings | {"defense": settings.model_dump()}
    label = f"{keyed['model']['name']} {settings.name} defense"
    return Step("defense", label, space.settings.out, keyed, {"base": base, "laws": laws}, make, lambda: 1)


def require_sound(base: Step | Given) -> None:
    if isinstance(base, Step) and base.kind == "replicate" and not is_sound(base):
        raise InputError(
            f"the base, {base.label}, is unusable ({base.record.result['status']}); "
            "choose another with defense.base, or change recipe.lr or recipe.epochs"
        )
