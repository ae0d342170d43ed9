"""What an audit returns."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from sapper.run.errors import InputError
from sapper.run.folder import Arrays, RunFolder
from sapper.run.records import Sample
from sapper.run.summary import Summary


class Report(Summary):
    """The fields of report.json, and the evidence in the run's folder."""

    folder: Path = Field(exclude=True)

    @classmethod
    def of(cls, folder: RunFolder) -> "Report":
        folder.manifest()
        summary = folder.read("report.json", Summary)
        if summary is None:
            raise InputError(
                f"{folder.path} has no report.json yet. Run its audit command again to finish it."
            )
        return cls(**dict(summary), folder=folder.path)

    @property
    def page(self) -> Path:
        return self.folder / "report.html"

    @property
    def broken(self) -> list[int]:
        """The indices of the broken samples."""
        return [record.index for record in self.records() if record.outcome == "broken"]

    def records(self) -> list[Sample]:
        """The lines of samples.jsonl."""
        return RunFolder(self.folder).samples()

    def examples(self) -> Iterator[Arrays]:
        """The `index`, `image` and `original` arrays of broken images, a unit at a time."""
        return RunFolder(self.folder).examples()
