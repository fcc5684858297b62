"""Sources of randomness, one to a file. `Source` says what one of your own needs."""

from robustnets.defense.sources.input_noise import InputNoise
from robustnets.defense.sources.mirror import Mirror
from robustnets.defense.sources.protocol import Site, Source
from robustnets.defense.sources.redrawn_weights import RedrawnWeights
from robustnets.defense.sources.shift import Shift
from robustnets.defense.sources.weight_noise import WeightNoise

__all__ = ["InputNoise", "Mirror", "RedrawnWeights", "Shift", "Site", "Source", "WeightNoise"]
