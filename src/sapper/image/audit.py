"""The image audit: classify, attack what is right, and record what the verifier confirmed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapper.image import diagnostics
from sapper.image.attacks import ATTACKS, PRESETS, Attack
from sapper.image.data import ImageData, fit_classifier
from sapper.image.loading import ImageModel
from sapper.image.norms import Ball
from sapper.image.pilot import PILOT_IMAGES, Pilot
from sapper.image.trial import Trial
from sapper.image.verifier import Verifier, misclassified, unusable
from sapper.run.engine import UnitResult, versions
from sapper.run.errors import InputError, choose, describe
from sapper.run.folder import Arrays, RunFolder
from sapper.run.modules import digest_model, placement_settings
from sapper.run.progress import Tracker
from sapper.run.records import Finding, Manifest, Sample
from sapper.run.seeds import seeded_globals

# A unit's size follows from the model and not from a clock, so that reruns agree to the bit.
_UNIT_BATCHES = 32
_UNIT_PIXELS = {"cpu": 2**22}
_ACCELERATOR_UNIT_PIXELS = 2**24
_PILOT_FILE = "pilot.json"
_NAN_SCORES = "the model returned NaN or infinite scores"


@dataclass(frozen=True)
class Method:
    name: str
    run: Attack

    @classmethod
    def named(cls, preset: str | None, attack: str | None) -> "Method":
        if preset is not None and attack is not None:
            raise InputError(f"--preset {preset} and --attack {attack} conflict. Pass only one.")
        if attack is not None:
            return cls(attack, choose("--attack", attack, ATTACKS))
        return cls(preset or "fast", choose("--preset", preset or "fast", PRESETS))


class ImageAudit:
    def __init__(
        self, model: ImageModel, data: ImageData, ball: Ball, method: Method, seed: int
    ) -> None:
        digests = {"model": digest_model(model.module), "data": data.digest()}
        self._model, self._shape = fit_classifier(model, data)
        self._data, self._method, self._seed = data, method, seed
        self._verifier = Verifier(self._model, ball, seed)
        self._labels, class_names = data.labels(self._model.classes)
        pixels = _UNIT_PIXELS.get(self._model.device.type, _ACCELERATOR_UNIT_PIXELS)
        fitting = max(1, pixels // int(np.prod(self._shape)))
        self._unit_size = min(_UNIT_BATCHES * self._model.batch_size, fitting)
        self.threat = f"at {ball.name} eps {_radius_text(ball.eps)}"
        if method.name in ATTACKS:
            self.threat += f", against {method.name} alone"
        self.manifest = Manifest(
            kind="image",
            samples=len(data),
            settings={
                "norm": ball.name.lower(),
                "eps": ball.eps,
                "attack": method.name,
                "mean": model.mean,
                "std": model.std,
                "seed": seed,
                **placement_settings(model.module),
            },
            digests=digests,
            fingerprint=self._model.fingerprint,
            class_names=class_names,
            sources={"model": model.source, "data": data.source},
            versions=versions(),
        )

    def run_unit(self, start: int, folder: RunFolder, tracker: Tracker) -> UnitResult:
        tracker.update(start)
        stop = min(start + self._unit_size, len(self._data))
        samples, examples = self._contained(start, stop, self._pilot(folder).roughness)
        return UnitResult(samples, self._model.meter.take(), _stacked(examples))

    def findings(self, samples: Sequence[Sample], folder: RunFolder) -> list[Finding]:
        return diagnostics.image_findings(self._model, self._pilot(folder), samples)

    def _pilot(self, folder: RunFolder) -> Pilot:
        """Saved, so that every unit goes by the same measurements."""
        if saved := folder.read(_PILOT_FILE, Pilot):
            return saved
        pilot, stop, wanted = Pilot(), 0, PILOT_IMAGES
        while wanted and stop < len(self._data):
            start, stop = stop, min(stop + wanted, len(self._data))
            # Images that fail here fail again in their own unit, which records why.
            with suppress(Exception), seeded_globals(self._seed, start, "pilot"):
                _, trial = self._classify(start, stop)
                if len(trial.labels):
                    pilot.measure(trial)
                    wanted -= len(trial.labels)
        folder.write_json(_PILOT_FILE, pilot)
        return pilot

    def _contained(
        self, start: int, stop: int, roughness: float
    ) -> tuple[list[Sample], list[Arrays]]:
        """Halves the range on a failure, so that one bad image is one error."""
        try:
            with seeded_globals(self._seed, start):
                return self._attack(start, stop, roughness)
        except Exception as error:
            if stop - start == 1:
                sample = self._sample(start)
                sample.outcome, sample.error = "error", describe(error)
                return [sample], []
        middle = (start + stop) // 2
        left = self._contained(start, middle, roughness)
        right = self._contained(middle, stop, roughness)
        return left[0] + right[0], left[1] + right[1]

    def _sample(self, index: int) -> Sample:
        label = int(self._labels[index])
        return Sample(index=index, outcome="held", label=label, name=self._data.name(index))

    def _classify(self, start: int, stop: int) -> tuple[Tensor, Trial]:
        """The clean scores, and a trial of the images that the model gets right."""
        device = self._model.device
        images = self._data.images(start, stop, self._shape).to(device).contiguous()
        labels, indices = self._labels[start:stop].to(device), torch.arange(start, stop).to(device)
        scores = self._verifier.ask(images, indices, labels)
        right = ~misclassified(scores, labels) & ~unusable(scores)
        columns = (column[right] for column in (images, labels, indices, scores))
        return scores, Trial(self._verifier, *columns)

    def _attack(self, start: int, stop: int, roughness: float) -> tuple[list[Sample], list[Arrays]]:
        scores, trial = self._classify(start, stop)
        trial.roughness = roughness
        if len(trial.labels):
            self._method.run(trial)
        samples = [self._sample(index) for index in range(start, stop)]
        clean = zip(samples, scores.argmax(1).tolist(), unusable(scores).tolist(), strict=True)
        for sample, predicted, failed in clean:
            if failed:
                sample.outcome, sample.error = "error", _NAN_SCORES
                continue
            sample.clean, sample.predicted = predicted == sample.label, predicted
            sample.outcome = "held" if sample.clean else "invalid"
        examples = []
        for row, index in enumerate(trial.indices.tolist()):
            sample = samples[index - start]
            if row in trial.evidence:
                (image, sample.predicted), original = trial.evidence[row], trial.images[row]
                sample.outcome, sample.attack = "broken", self._method.name
                sample.distance = float(trial.ball.length((image - original)[None]))
                pixels = {"image": image.cpu().numpy(), "original": original.cpu().numpy()}
                examples.append({"index": np.array(index), **pixels})
            elif trial.had_unusable_scores[row]:
                sample.outcome, sample.error = "error", f"{_NAN_SCORES} under attack"
            elif not trial.had_gradient[row]:
                sample.flags = [diagnostics.NO_GRADIENT]
        return samples, examples


def _stacked(examples: list[Arrays]) -> Arrays | None:
    if not examples:
        return None
    return {key: np.stack([example[key] for example in examples]) for key in examples[0]}


def _radius_text(eps: float) -> str:
    """As people write it: 8/255, but 0.3."""
    levels = f"{eps * 255:g}"
    return f"{levels}/255" if len(levels) + 2 < len(f"{eps:g}") else f"{eps:g}"
