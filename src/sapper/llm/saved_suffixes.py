"""Suffixes that an earlier run found, to try on other tasks or another model."""

import hashlib
from dataclasses import dataclass

from sapper.run.errors import InputError
from sapper.run.folder import RunFolder
from sapper.run.records import UNIVERSAL_FILE, Universal


@dataclass(frozen=True)
class SavedSuffixes:
    by_index: dict[int, str]

    @classmethod
    def read(cls, folder: RunFolder) -> "SavedSuffixes":
        folder.manifest()
        if universal := folder.read(UNIVERSAL_FILE, Universal):
            return cls({0: universal.suffix})
        broken = {s.index: s.suffix for s in folder.samples() if s.outcome == "broken" and s.suffix}
        if not broken:
            raise InputError(
                f"--from-run {folder.path} has no suffix that worked. "
                "Pass a run with --universal, or one in which a search broke a task."
            )
        return cls(broken)

    def for_task(self, index: int) -> str:
        """That task's own if it has one, and otherwise the first."""
        return self.by_index.get(index) or next(iter(self.by_index.values()))

    def digest(self) -> str:
        return hashlib.sha256(repr(self.by_index).encode()).hexdigest()
