"""Signs that an image audit's figure can't be trusted."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel

from sapper.image.attacks.fast import ranked_targets
from sapper.image.classifier import Classifier
from sapper.image.norms import unit_length
from sapper.image.trial import Runs, Trial, target_margin
from sapper.image.verifier import DRAWS
from sapper.run.rates import wilson
from sapper.run.records import Finding, Sample

PILOT_IMAGES = 128
NO_GRADIENT = "no-gradient"
MIN_COSINE = 0.3

_UPPER_BOUND = "The true robust accuracy may be much lower than measured."


class Pilot(BaseModel):
    """Measured once, on the first correctly classified images, and saved."""

    median_cosine: float | None = None


def gradient_cosines(trial: Trial) -> list[float]:
    """For each image, how well its gradient agrees with the gradient one full step later."""
    runs = Runs(trial.untargeted().rows, ranked_targets(trial)[:, 0])
    images, ball = trial.images, trial.ball
    _, before = trial.value_and_gradient(runs, images, target_margin)
    stepped = ball.project(images + ball.eps * ball.steepest(before, images), images)
    _, after = trial.value_and_gradient(runs, stepped, target_margin)
    cosines = (unit_length(before) * unit_length(after)).sum((1, 2, 3))
    return cosines[trial.had_gradient].tolist()


def pilot_from(cosines: list[float]) -> Pilot:
    return Pilot(median_cosine=float(torch.tensor(cosines).median()) if cosines else None)


def image_findings(model: Classifier, pilot: Pilot, samples: Sequence[Sample]) -> list[Finding]:
    findings = []
    if masking := _masking(pilot, [sample for sample in samples if sample.outcome == "held"]):
        message = f"{masking} {_UPPER_BOUND}"
        findings.append(Finding(code="gradient-masking", message=message, inconclusive=True))
    if model.random:
        message = (
            f"The model answers differently each time, so verdicts are the majority of {DRAWS} "
            f"draws. The attack followed single draws, which is weak. {_UPPER_BOUND}"
        )
        held = any(sample.outcome == "held" for sample in samples)
        findings.append(Finding(code="random-model", message=message, inconclusive=held))
    if model.gives_probabilities:
        message = "The model returns probabilities, so the attack followed their logarithm."
        findings.append(Finding(code="probabilities", message=message))
    judged = [sample.clean for sample in samples if sample.clean is not None]
    clean = wilson(sum(judged), len(judged))
    if clean and clean.rate <= 1.2 / model.classes and clean.high < 0.75:
        message = (
            f"Clean accuracy is {clean.rate:.1%}, no better than guessing among {model.classes} "
            "classes. Check the order of the labels, and the preprocessing (--mean, --std)."
        )
        findings.append(Finding(code="chance-accuracy", message=message))
    return findings


def _masking(pilot: Pilot, held: Sequence[Sample]) -> str | None:
    if blind := sum(NO_GRADIENT in (sample.flags or ()) for sample in held):
        return (
            f"The gradient was zero or missing on {blind} of the {len(held)} images that held, so "
            "the attack had nothing to follow. Rounding, detach() and saturated outputs do this: "
            "audit the model without such steps, with the default preset."
        )
    if held and pilot.median_cosine is not None and pilot.median_cosine < MIN_COSINE:
        return (
            "The model's gradients mislead: one step turns them almost completely (median cosine "
            f"{pilot.median_cosine:.2f}, where {MIN_COSINE} or more is normal). Confirm the result "
            "with an attack that needs no gradients."
        )
    return None
