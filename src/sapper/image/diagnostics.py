"""Signs that an image audit's figure can't be trusted."""

from collections.abc import Sequence

from sapper.image.classifier import Classifier
from sapper.image.pilot import Pilot
from sapper.image.verifier import DRAWS
from sapper.run.rates import wilson
from sapper.run.records import Finding, Sample

NO_GRADIENT = "no-gradient"
MIN_COSINE = 0.3
MAX_GRADIENT_ERROR = 0.3
ROUGH = 0.08

_UPPER_BOUND = "The true robust accuracy may be much lower than measured."


def image_findings(model: Classifier, pilot: Pilot, samples: Sequence[Sample]) -> list[Finding]:
    findings = []
    held = [sample for sample in samples if sample.outcome == "held"]
    if masking := _masking(pilot, held):
        message = f"{masking} {_UPPER_BOUND}"
        findings.append(Finding(code="gradient-masking", message=message, inconclusive=True))
    elif held and pilot.roughness > ROUGH:
        message = (
            f"Longer searches keep gaining on this model (by {pilot.roughness:.0%} in the pilot). "
            "The default preset spends more passes to match, but a longer attack may break a few "
            "more images."
        )
        findings.append(Finding(code="rough-gradients", message=message))
    if model.random:
        message = (
            f"The model answers differently each time, so verdicts are the majority of {DRAWS} "
            f"draws. The attack followed single draws, which is weak. {_UPPER_BOUND}"
        )
        findings.append(Finding(code="random-model", message=message, inconclusive=bool(held)))
    if model.batch_dependent:
        message = (
            "An image's scores depend on the others in its batch, so verdicts may not replay. "
            "Give normalisation layers running statistics, and check reshapes of the batch axis."
        )
        findings.append(Finding(code="batch-dependent", message=message, inconclusive=True))
    if model.gives_probabilities:
        message = "The model returns probabilities, so the attack followed the logits behind them."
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
    if held and pilot.gradient_error > MAX_GRADIENT_ERROR:
        return (
            f"The gradient misses {pilot.gradient_error:.0%} of how the scores really change. A "
            "branch under detach(), no_grad() or rounding does this: audit the model without it."
        )
    return None
