from sapper.image.attacks.ascent import ascend
from sapper.image.trial import Trial, cross_entropy


def fgsm(trial: Trial) -> None:
    """One step to the edge of the ball along the loss gradient (Goodfellow et al., 2015)."""
    ascend(trial, trial.untargeted(), trial.images, cross_entropy, [1.0])
