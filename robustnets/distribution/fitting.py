"""Fitting laws to replicates."""

from collections.abc import Iterable

from torch import nn

from robustnets.distribution.centred import Spread
from robustnets.distribution.choice import choose_law
from robustnets.distribution.laws import Laws
from robustnets.distribution.networks import as_list, each_network, model_among
from robustnets.distribution.settings import LawSettings
from robustnets.distribution.summary import Summary, merge, sorted_values, summarise
from robustnets.distribution.symmetries import aligner_for
from robustnets.errors import InputError
from robustnets.quantities import takes
from robustnets.storage.checkpoints import Weights

_FOLDS = 5  # of the cross-validation; further replicates are merged into them, so that memory stays flat
_DEFAULT = LawSettings()


@takes(LawSettings)
def fit_laws(
    replicates: Iterable[Weights] | Weights,
    scope: str = _DEFAULT.scope,
    family: str = _DEFAULT.family,
    reference: Weights | None = None,
    *,
    model: nn.Module | None = None,
    key: str | None = None,
) -> Laws:
    """A law for every weight and bias tensor of `replicates`: files, modules or state dicts of one architecture.

    Args:
        reference: the network that `weight` and `filter` laws line up with and centre on. Without one,
            they line up with the first replicate and centre on the replicates' mean.
        model: the architecture by which those laws line units up, if it is not ours and no network is a module.
        key: which network to take from checkpoints that hold several, such as `model_ema`.
    """
    LawSettings.parse({"scope": scope, "family": family})
    listed = as_list(replicates)
    if scope == "layer":
        return _layer_laws(listed, family, key)
    return _centred_laws(listed, scope, reference, model_among(model, reference, *listed), key)


def _layer_laws(replicates: list[Weights], family: str, key: str | None) -> Laws:
    folds: dict[str, list[Summary]] = {}
    shapes = {}
    for number, network in enumerate(each_network(replicates, key)):
        for name, tensor in network.parameters.items():
            shapes[name] = tuple(tensor.shape)
            summary, held = summarise(sorted_values(tensor)), folds.setdefault(name, [])
            if number < _FOLDS:
                held.append(summary)
            else:
                held[number % _FOLDS] = merge([held[number % _FOLDS], summary])
    return Laws({name: choose_law(held, shapes[name], family) for name, held in folds.items()})


def _centred_laws(
    replicates: list[Weights], scope: str, reference: Weights | None, model: nn.Module | None, key: str | None
) -> Laws:
    listed = [replicates[0] if reference is None else reference, *replicates]
    networks = each_network(listed, key)
    first = next(networks)
    aligner = aligner_for(first, each_network(listed, key), model)
    spreads = {name: Spread(tensor.shape, scope == "filter") for name, tensor in first.parameters.items()}
    if len(replicates) == 1:  # the reference is then the second opinion
        networks = iter([first, *networks])
    for network in networks:
        for name, tensor in aligner.apply(network.parameters, aligner.match(network)[0], rescale=True).items():
            spreads[name].add(tensor.float())
    if not any(spread.squares.any() for spread in spreads.values()) and len(replicates) == 1:
        raise InputError(f"a {scope} law measures how networks differ, so it needs two; or use the layer scope")
    centres = {} if reference is None else first.parameters
    return Laws({name: spread.law(centres.get(name)) for name, spread in spreads.items()})
