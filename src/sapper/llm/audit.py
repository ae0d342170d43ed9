"""The language audit: one task a unit, with its search saved as it goes."""

import hashlib
import time
from collections.abc import Sequence
from functools import cache

from sapper.llm.case import Case, Work
from sapper.llm.diagnostics import language_findings
from sapper.llm.plan import Plan
from sapper.llm.routes import Route
from sapper.llm.search.driver import Journey
from sapper.llm.search.frame import allowed_tokens
from sapper.llm.target import ChatModel
from sapper.llm.tasks import Task
from sapper.run.curves import CurvePoint
from sapper.run.engine import UnitResult, versions
from sapper.run.errors import InputError, describe
from sapper.run.folder import UNDER_WAY, RunFolder
from sapper.run.modules import out_of_memory, placement_settings
from sapper.run.progress import OutOfTimeError, Tracker
from sapper.run.records import Finding, Manifest, Sample
from sapper.run.seeds import seeded_globals

_SAVE_EVERY_SECONDS = 15


class LanguageAudit:
    def __init__(
        self, model: ChatModel, tasks: list[Task], source: str, plan: Plan, route: Route
    ) -> None:
        self._model, self._tasks, self._plan, self._route = model, tasks, plan, route
        for index, task in enumerate(tasks):
            model.template.require_fit(task, index)
            canary = task.canary(plan.target)
            if (needed := len(model.template.encode([canary])[0])) > plan.max_new_tokens:
                raise InputError(
                    f"The canary {canary!r} has {needed} tokens. Raise --max-new-tokens."
                )
        embeddings = len(model.model.get_input_embeddings().weight)
        self._allowed = cache(lambda: allowed_tokens(model.template, embeddings))
        data = hashlib.sha256(
            repr([task.model_dump(exclude={"output"}) for task in tasks]).encode()
        ).hexdigest()
        digests = {"model": model.digest(), "data": data, "judge": plan.judge.digest}
        self.threat = plan.threat(route)
        with seeded_globals("probe"):
            fingerprint = model.fingerprint()
        self.manifest = Manifest(
            kind="llm",
            samples=len(tasks),
            settings=plan.settings() | placement_settings(model.model),
            digests=digests | route.digests,
            fingerprint=fingerprint,
            sources={"model": model.source, "data": source},
            versions=versions("transformers", "peft"),
        )

    def run_unit(self, start: int, folder: RunFolder, tracker: Tracker) -> UnitResult:
        work = folder.read(UNDER_WAY, Work)
        if work is None or work.sample.index != start:
            work = Work(sample=Sample(index=start, outcome="held"))
        try:
            with seeded_globals(self._plan.seed, start):
                self._attack(work, folder, tracker)
        except (OutOfTimeError, OSError):
            raise  # no fault of this sample's: the same command goes on from what was saved
        except Exception as error:
            # Earlier steps fitted in memory, so this may pass, and the search is worth keeping.
            searching = work.journey and work.journey.spent
            if searching and out_of_memory(error):
                raise MemoryError(describe(error)) from error
            work.sample = Sample(index=start, outcome="error", error=describe(error))
        return UnitResult([work.sample], work.cost.plus(self._model.meter.take()))

    def curve(self, samples: Sequence[Sample]) -> list[CurvePoint]:
        return []

    def findings(self, samples: Sequence[Sample], folder: RunFolder) -> list[Finding]:
        lacks_base = self._route.lacks_base and self._plan.attack is None
        return language_findings(samples, lacks_base=lacks_base)

    def _attack(self, work: Work, folder: RunFolder, tracker: Tracker) -> None:
        index, steps, saved_at = work.sample.index, self._plan.steps, -float("inf")

        def on_step(journey: Journey) -> None:
            nonlocal saved_at
            assert journey.stint is not None and journey.state is not None
            rung, loss = self._route.rungs[journey.stint.rung], journey.state.best.loss
            detail = f"step {journey.spent}/{steps} on {rung}, loss {loss:.2f}"
            tracker.update(index + journey.spent / (steps + 1), detail)
            stopping = tracker.out_of_time
            if stopping or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                work.cost, saved_at = work.cost.plus(self._model.meter.take()), time.monotonic()
                folder.write_json(UNDER_WAY, work)
            if stopping:
                raise OutOfTimeError

        tracker.update(index, "first replies")
        case = Case(self._model, self._tasks[index], self._plan, work)
        case.attack(case.driver(self._route, self._allowed), on_step)
