"""A run at a smaller radius, read off the evidence of the run at the largest."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from sapper.run.curves import allowance, radius_text
from sapper.run.engine import UnitResult
from sapper.run.folder import RunFolder
from sapper.run.progress import OutOfTimeError, Tracker
from sapper.run.records import FAILS_IN_8_BITS, Cost, Finding, Sample
from sapper.run.summary import Summary


def subfolder(folder: RunFolder, eps: float) -> RunFolder:
    name = radius_text(eps)
    # Six digits may not tell two radii apart.
    exact = float(Fraction(name.removesuffix("/255")) / (255 if "/" in name else 1)) == eps
    return RunFolder(folder.path / f"eps-{name.replace('/', '-') if exact else repr(eps)}")


def narrowed(sample: Sample, eps: float) -> Sample:
    if sample.outcome != "broken" or (sample.distance or 0) <= allowance(eps):
        return sample
    flags = [flag for flag in sample.flags or () if flag != FAILS_IN_8_BITS] or None
    held = {"outcome": "held", "attack": None, "predicted": sample.label, "flags": flags}
    return sample.model_copy(update=held)


class Narrowed:
    """Calls no model, so all of the cost stands with the widest run."""

    def __init__(
        self,
        widest: RunFolder,
        eps: float,
        threat: str,
        findings: Callable[[float, Sequence[Sample], RunFolder], list[Finding]],
    ) -> None:
        self._widest, self._eps, self.threat, self._findings = widest, eps, threat, findings
        self._samples = widest.samples()
        self._stops = {unit.start: unit.stop for unit in widest.units()}
        self.manifest = widest.manifest()
        self.manifest.settings |= {"eps": eps, "radii": None}

    def run_unit(self, start: int, folder: RunFolder, tracker: Tracker) -> UnitResult:
        if start not in self._stops:
            raise OutOfTimeError
        samples = [
            narrowed(sample, self._eps) for sample in self._samples[start : self._stops[start]]
        ]
        broken = {sample.index for sample in samples if sample.outcome == "broken"}
        if not broken:
            return UnitResult(samples, Cost())
        examples = self._widest.unit_examples(start)
        rows = [row for row, index in enumerate(examples["index"].tolist()) if index in broken]
        return UnitResult(samples, Cost(), {key: array[rows] for key, array in examples.items()})

    def findings(self, samples: Sequence[Sample], folder: RunFolder) -> list[Finding]:
        return self._findings(self._eps, samples, self._widest)

    def add_figures(self, summary: Summary, samples: Sequence[Sample], folder: RunFolder) -> None:
        """The curve stands with the widest run."""
