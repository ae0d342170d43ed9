"""The output folder of a defense: what it was asked for, who may write to it, and its result."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from sapper.llm.defenses.workers import Workers
from sapper.run.errors import InputError, as_input_error
from sapper.run.folder import RunFolder

MANIFEST = "defense.json"
_LOCK = ".lock"


class Defense(BaseModel):
    """A finished training run. `folder` loads as a model, and serves as `--checkpoints`."""

    folder: Path = Field(default=Path(), exclude=True)
    steps: int
    examples: int
    skipped: int  # examples left out, as too long or with a blank answer
    learning_rate: float
    first_loss: float
    last_loss: float
    checkpoints: list[int]


class Request(BaseModel):
    settings: dict[str, Any]
    digests: dict[str, str]
    result: Defense | None = None


class Output(RunFolder):
    @property
    def scratch(self) -> Path:
        """What only resuming needs."""
        return self.path / ".resume"

    @contextmanager
    def held(self, asked: Request, workers: Workers) -> Iterator[None]:
        """Hold the folder for this run, or refuse without changing anything in it."""
        self._require_free_or(asked)
        workers.wait()
        with ExitStack() as stack:
            if workers.is_main:
                with as_input_error(f"{self.path} can't be written to", "Pass another --out."):
                    self.path.mkdir(parents=True, exist_ok=True)
                    try:
                        stack.enter_context(FileLock(self.path / _LOCK, blocking=False))
                    except Timeout:
                        raise InputError(
                            f"{self.path} is in use by another process. "
                            "Wait for it, or pass another --out."
                        ) from None
                self._require_free_or(asked)  # another process may have got here first
                if not (self.path / MANIFEST).exists():
                    self.write_json(MANIFEST, asked)
            workers.wait()
            try:
                yield
            except InputError:
                # Nothing was trained, so the mended command may use the same folder.
                if workers.count == 1 and self._holds_only(MANIFEST, self.scratch.name):
                    shutil.rmtree(self.scratch, ignore_errors=True)
                    (self.path / MANIFEST).unlink()
                raise

    def result(self) -> Defense | None:
        saved = self.read(MANIFEST, Request)
        return (
            saved.result.model_copy(update={"folder": self.path})
            if saved and saved.result
            else None
        )

    def _require_free_or(self, asked: Request) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Pass a new or empty folder as --out.")
        if saved := self.read(MANIFEST, Request):
            if change := _first_change(saved, asked):
                raise InputError(
                    f"{self.path} holds another training run: {change}. "
                    "Pass another --out, or repeat the earlier command to resume that run."
                )
        elif not self._holds_only(f"{MANIFEST}.partial"):
            raise InputError(
                f"{self.path} holds files that are not from sapper defend. "
                "Pass a new or empty folder as --out."
            )

    def _holds_only(self, *names: str) -> bool:
        return all(file.name in (_LOCK, *names) for file in self.path.glob("*"))


def _first_change(saved: Request, asked: Request) -> str | None:
    for name, value in asked.settings.items():
        if (before := saved.settings.get(name)) != value:
            was, now = ("the default" if v is None else v for v in (before, value))
            return f"its --{name.replace('_', '-')} is {was}, not {now}"
    for name in sorted(saved.digests | asked.digests):
        if saved.digests.get(name) != asked.digests.get(name):
            return f"it was made with a different --{name}"
    return None
