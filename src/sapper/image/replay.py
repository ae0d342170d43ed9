"""Tests an image run's saved examples again."""

import torch

from sapper.image.classifier import Classifier
from sapper.image.loading import ImageModelSource, load_image_model
from sapper.image.norms import make_ball
from sapper.image.verifier import Verifier, misclassified
from sapper.run.errors import InputError, as_input_error
from sapper.run.folder import Arrays, RunFolder
from sapper.run.modules import borrowed
from sapper.run.replay import Verification


def replay_images(
    folder: RunFolder, model: ImageModelSource, *, device: str | None, dtype: str | None
) -> Verification:
    settings = folder.manifest().settings
    module = load_image_model(
        model, mean=settings["mean"], std=settings["std"], device=device, dtype=dtype
    ).module
    labels = {s.index: s.label or 0 for s in folder.samples() if s.outcome == "broken"}
    problems: dict[int, str | None] = dict.fromkeys(labels, "its image is missing from examples/")
    verifier = None
    with borrowed(module):
        for arrays in folder.examples():
            with as_input_error(f"{folder.path}/examples is damaged", "Restore it from a copy."):
                arrays = _claimed(arrays, labels)
            if not len(arrays["index"]):
                continue
            if verifier is None:
                ball = make_ball(settings["norm"], settings["eps"])
                classifier = Classifier(module, arrays["image"].shape[1:])
                verifier = Verifier(classifier, ball, settings["seed"])
            problems |= _problems(verifier, arrays, labels)
    return Verification.of(problems)


def _claimed(arrays: Arrays, labels: dict[int, int]) -> Arrays:
    """Leaves out the examples of a unit that was cut off before its samples were saved."""
    rows = [row for row, index in enumerate(arrays["index"].tolist()) if index in labels]
    return {key: arrays[key][rows] for key in ("index", "image", "original")}


def _problems(verifier: Verifier, arrays: Arrays, known: dict[int, int]) -> dict[int, str | None]:
    device = verifier.model.device
    indices, images, originals = (torch.from_numpy(array).to(device) for array in arrays.values())
    labels = torch.tensor([known[index] for index in indices.tolist()], device=device)
    if int(labels.max()) >= verifier.model.classes:
        raise InputError(
            f"The run has label {int(labels.max())}, but --model scores {verifier.model.classes} "
            "classes. Pass the model that was audited, or another build of it."
        )
    broken, _ = verifier.check(images, originals, indices, labels)
    allowed = verifier.ball.contains(images, originals)
    wrong_anyway = misclassified(verifier.ask(originals, indices, labels), labels)
    problems: dict[int, str | None] = {}
    for row, index in enumerate(indices.tolist()):
        problems[index] = None
        if not allowed[row]:
            problems[index] = "its image is outside the threat model"
        elif not broken[row]:
            problems[index] = "the model is not fooled by its image"
        elif wrong_anyway[row]:
            problems[index] = "the model is wrong with no attack"
    return problems
