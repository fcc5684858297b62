"""Bootstrap replicates, weight laws, random ensembles, and a sound verdict on any random model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robustnets.attacks.adaptive import Adaptive as Adaptive
    from robustnets.attacks.autoattack import AutoAttack as AutoAttack
    from robustnets.attacks.bridge import Torchattacks as Torchattacks
    from robustnets.attacks.protocol import Attack as Attack
    from robustnets.attacks.query import AdaptiveQuery as AdaptiveQuery
    from robustnets.data.dataset import Dataset as Dataset
    from robustnets.data.dataset import Split as Split
    from robustnets.data.loading import load_dataset as load_dataset
    from robustnets.defense.bagged import Bagged as Bagged
    from robustnets.defense.ensemble import RandomEnsemble as RandomEnsemble
    from robustnets.defense.files import load_model as load_model
    from robustnets.defense.files import save_defense as save_defense
    from robustnets.defense.sources import InputNoise as InputNoise
    from robustnets.defense.sources import Mirror as Mirror
    from robustnets.defense.sources import RedrawnWeights as RedrawnWeights
    from robustnets.defense.sources import Shift as Shift
    from robustnets.defense.sources import Source as Source
    from robustnets.defense.sources import WeightNoise as WeightNoise
    from robustnets.distribution.comparison import compare as compare
    from robustnets.distribution.fitting import fit_laws as fit_laws
    from robustnets.distribution.laws import load_laws as load_laws
    from robustnets.errors import InputError as InputError
    from robustnets.evaluation.certificates import Certificate as Certificate
    from robustnets.evaluation.evaluate import certify as certify
    from robustnets.evaluation.evaluate import evaluate as evaluate
    from robustnets.evaluation.evaluate import score as score
    from robustnets.evaluation.verdict import Verdict as Verdict
    from robustnets.evaluation.verdict import load_verdict as load_verdict
    from robustnets.reports.frame import load_results as load_results
    from robustnets.reports.inspection.api import inspect as inspect
    from robustnets.reports.inspection.api import spectra as spectra
    from robustnets.reports.paper.table import PaperTable as PaperTable
    from robustnets.study.api import defend as defend
    from robustnets.study.api import fit as fit
    from robustnets.study.api import judge as judge
    from robustnets.study.api import plan as plan
    from robustnets.study.api import report as report
    from robustnets.study.api import run_study as run_study
    from robustnets.study.api import table as table
    from robustnets.study.api import train as train
    from robustnets.training.designs import load_resample as load_resample
    from robustnets.training.fit import train_network as train_network
    from robustnets.training.module import Classifier as Classifier
    from robustnets.training.recipes import Recipe as Recipe
    from robustnets.tuning.api import retrain as retrain
    from robustnets.tuning.api import tune as tune
    from robustnets.uncertainty.bootstrap import bootstrap as bootstrap

# Imported on first use, so that `--help` and serving never pay for the rest.
_HOMES = {
    "Adaptive": "attacks.adaptive",
    "AdaptiveQuery": "attacks.query",
    "Attack": "attacks.protocol",
    "AutoAttack": "attacks.autoattack",
    "Bagged": "defense.bagged",
    "Certificate": "evaluation.certificates",
    "Classifier": "training.module",
    "Dataset": "data.dataset",
    "InputError": "errors",
    "InputNoise": "defense.sources",
    "Mirror": "defense.sources",
    "PaperTable": "reports.paper.table",
    "RandomEnsemble": "defense.ensemble",
    "Recipe": "training.recipes",
    "RedrawnWeights": "defense.sources",
    "Shift": "defense.sources",
    "Source": "defense.sources",
    "Split": "data.dataset",
    "Torchattacks": "attacks.bridge",
    "Verdict": "evaluation.verdict",
    "WeightNoise": "defense.sources",
    "bootstrap": "uncertainty.bootstrap",
    "certify": "evaluation.evaluate",
    "compare": "distribution.comparison",
    "defend": "study.api",
    "evaluate": "evaluation.evaluate",
    "fit": "study.api",
    "fit_laws": "distribution.fitting",
    "inspect": "reports.inspection.api",
    "judge": "study.api",
    "load_dataset": "data.loading",
    "load_laws": "distribution.laws",
    "load_model": "defense.files",
    "load_resample": "training.designs",
    "load_results": "reports.frame",
    "load_verdict": "evaluation.verdict",
    "plan": "study.api",
    "report": "study.api",
    "retrain": "tuning.api",
    "run_study": "study.api",
    "save_defense": "defense.files",
    "score": "evaluation.evaluate",
    "table": "study.api",
    "spectra": "reports.inspection.api",
    "train": "study.api",
    "train_network": "training.fit",
    "tune": "tuning.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robustnets' has no attribute {name!r}")
    return getattr(import_module(f"robustnets.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
