from sapper.image.attacks.ascent import ascend
from sapper.image.norms import Linf
from sapper.image.trial import Trial, cross_entropy

STEPS = 20


def pgd(trial: Trial) -> None:
    """Projected steps up the cross-entropy from a random start (Madry et al., 2018)."""
    runs = trial.untargeted()
    size = 1 / 4 if isinstance(trial.ball, Linf) else 2.5 / STEPS
    ascend(trial, runs, trial.random_starts(runs, "pgd", edge=False), cross_entropy, [size] * STEPS)
