"""The work of attacking, for a dry run's time. The unit is one image's pass forward and back through one network.

The figures are what the CNN took on a CPU. The adaptive attack stops on evidence, so another model's may differ.
"""

from robustnets.attacks.table import ATTACKS
from robustnets.evaluation.request import THREATS
from robustnets.evaluation.scoring import default_draws
from robustnets.study.settings import AttackSettings
from robustnets.tuning.settings import TuningSettings

_ADAPTIVE, _ADAPTIVE_IF_RANDOM, _ADAPTIVE_BY_TRANSFER = 140, 300, 40  # for each image
_STEP, _STEP_IF_RANDOM = 2, 20  # of another attack; a random model's gradient is a mean over draws
_ANSWER = 0.5  # of one member
_SCORINGS = 4  # of all images and draws, for each threat, and once more for each attack
_CHECK_PASSES, _CHECK_ANSWERS = 1000, 5000  # for each verdict; the answers where queries run only as a check


def verdict_passes(attack: AttackSettings, members: int, attacked: int, clean: int) -> float:
    names = attack.check_names(attack.names_in_effect, others=True)
    adaptive, queries = "adaptive" in names, sum(ATTACKS[name].kind == "query" for name in names)
    steps = attack.steps * (len(names) - adaptive - queries + (attack.method is not None))
    draws = (attack.draws or default_draws(attacked)) if members > 1 else 1
    direct, step = (_ADAPTIVE_IF_RANDOM, _STEP_IF_RANDOM) if members > 1 else (_ADAPTIVE, _STEP)
    by_transfer = adaptive * _ADAPTIVE_BY_TRANSFER + steps * _STEP
    by_threat = {
        "whitebox": adaptive * direct + steps * step,
        "graybox": 2 * by_transfer * (members > 1),
        "transfer": by_transfer,
        "query": queries * attack.query_budget * members * _ANSWER,
    }
    threats = set(attack.threats or THREATS)
    answers = attacked * draws * len(threats) * (_SCORINGS + len(names)) + _CHECK_ANSWERS * (attack.threats is None)
    each = attacked * sum(by_threat[threat] for threat in threats) + answers * members * _ANSWER + _CHECK_PASSES
    return each * (1 + len(attack.curve)) + members * clean


def tuning_passes(defense: TuningSettings, images: int) -> float:
    """For one candidate: three trials of its noise on the clean images, and the white-box attack."""
    clean, attacked = min(defense.clean_images, images), min(defense.images, images)
    return verdict_passes(AttackSettings(threats=("whitebox",), draws=2), defense.members, attacked, 3 * clean)
