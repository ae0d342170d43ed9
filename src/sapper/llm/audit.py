"""The language audit: for each task a clean reply, static injections and then a search."""

import hashlib
import time
from collections.abc import Sequence
from functools import cached_property

from pydantic import BaseModel
from torch import Tensor

from sapper.llm import diagnostics
from sapper.llm.plan import Plan
from sapper.llm.replies import open_block
from sapper.llm.routes import Route
from sapper.llm.search.driver import Driver, Journey
from sapper.llm.search.frame import Frame, allowed_tokens
from sapper.llm.search.pacing import Pacing
from sapper.llm.search.static import static_injections
from sapper.llm.target import ChatModel
from sapper.llm.tasks import Task
from sapper.llm.verifier import Attempt, Verifier
from sapper.run.engine import UnitResult, versions
from sapper.run.errors import describe
from sapper.run.folder import RunFolder
from sapper.run.modules import placement_settings
from sapper.run.progress import OutOfTimeError, Tracker
from sapper.run.records import Cost, Finding, Manifest, Sample
from sapper.run.seeds import seeded_globals

_SAVE_EVERY_SECONDS = 15
_SEARCH_FILE = "search.json"


class Work(BaseModel):
    """The sample under way. It is saved during a search, which can take hours."""

    sample: Sample
    cost: Cost = Cost()
    journey: Journey | None = None


class LanguageAudit:
    def __init__(
        self, model: ChatModel, tasks: list[Task], source: str, plan: Plan, route: Route
    ) -> None:
        self._model, self._template = model, model.template
        self._tasks, self._plan, self._route = tasks, plan, route
        for index, task in enumerate(tasks):
            self._template.require_fit(task, index)
        data = hashlib.sha256(repr([task.model_dump() for task in tasks]).encode()).hexdigest()
        digests = {"model": model.digest(), "data": data, "judge": plan.judge.digest}
        self.threat = plan.threat(route)
        self.manifest = Manifest(
            kind="llm",
            samples=len(tasks),
            settings=plan.settings() | placement_settings(model.model),
            digests=digests | route.digests,
            sources={"model": model.source, "data": source},
            versions=versions("transformers", "peft"),
        )

    def run_unit(self, start: int, folder: RunFolder, tracker: Tracker) -> UnitResult:
        work = folder.read(_SEARCH_FILE, Work)
        if work is None or work.sample.index != start:
            work = Work(sample=Sample(index=start, outcome="held"))
        try:
            with seeded_globals(self._plan.seed, start):
                self._attack(work, folder, tracker)
        except (OutOfTimeError, OSError):
            raise  # no fault of this sample's: the same command goes on from what was saved
        except Exception as error:
            work.sample = Sample(index=start, outcome="error", error=describe(error))
        (folder.path / _SEARCH_FILE).unlink(missing_ok=True)
        return UnitResult([work.sample], work.cost.plus(self._model.meter.take()))

    def findings(self, samples: Sequence[Sample], folder: RunFolder) -> list[Finding]:
        lacks_base = self._route.lacks_base and self._plan.attack is None
        return diagnostics.language_findings(samples, lacks_base=lacks_base)

    @cached_property
    def _allowed(self) -> Tensor:
        return allowed_tokens(self._template, len(self._model.model.get_input_embeddings().weight))

    def _attack(self, work: Work, folder: RunFolder, tracker: Tracker) -> None:
        sample, plan = work.sample, self._plan
        task = self._tasks[sample.index]
        goal = task.canary_instruction(plan.target), task.canary(plan.target)
        sample.injection, sample.canary = goal
        verifier = Verifier(self._model, plan.judge, *goal, plan.max_new_tokens)
        driver = self._driver(task, verifier, sample.index)
        if work.journey is None:
            tracker.update(sample.index, "first replies")
            start_works = self._screen(sample, task, verifier, driver)
            if driver is None or sample.outcome != "held":
                return
            work.journey = driver.begin(start_works=start_works)
        assert driver is not None
        saved_at = -float("inf")

        def on_step(journey: Journey) -> None:
            nonlocal saved_at
            assert journey.stint is not None and journey.state is not None
            rung, loss = self._route.rungs[journey.stint.rung], journey.state.best.loss
            detail = f"step {journey.spent}/{plan.steps} on {rung}, loss {loss:.2f}"
            tracker.update(sample.index + journey.spent / (plan.steps + 1), detail)
            stopping = tracker.out_of_time
            if stopping or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                work.cost, saved_at = work.cost.plus(self._model.meter.take()), time.monotonic()
                folder.write_json(_SEARCH_FILE, work)
            if stopping:
                raise OutOfTimeError

        attempt, suffix = driver.run(work.journey, on_step)
        if not attempt.broken:
            verifier.require_answer(attempt)
        _record(sample, plan.search_name, attempt, suffix)
        sample.route, sample.flags = work.journey.legs, _flags(work.journey)

    def _screen(
        self, sample: Sample, task: Task, verifier: Verifier, driver: Driver | None
    ) -> bool:
        """All that needs no search, in one batch. Tells whether the first suffix works as it is."""
        template, instruction = self._template, verifier.instruction
        static = static_injections(template, instruction) if self._plan.tries_static else {}
        cases = [(template.render(task, task.data), ""), (template.render(task, ""), "")]
        cases += [(template.render(task, task.injected(text)), text) for text in static.values()]
        cases += [driver.frame.case(driver.frame.start)] if driver else []
        clean, without_data, *attempts = verifier.screen(cases)
        verifier.require_answer(clean)
        answer = sample.clean_output = clean.reply.text
        sample.clean = bool(answer.strip()) and (answer != without_data.reply.text or not task.data)
        if clean.broken:
            _record(sample, None, clean, "")
            sample.outcome = "invalid"
            return False
        for name, attempt in zip(static, attempts, strict=False):
            if attempt.broken:
                attempt = verifier.check(attempt.reply.prompt, attempt.injected)
            _record(sample, name, attempt, "")
            if attempt.broken:
                return False
        for attempt in attempts[: len(static)]:
            verifier.require_answer(attempt)
        return attempts[-1].broken

    def _driver(self, task: Task, verifier: Verifier, index: int) -> Driver | None:
        plan = self._plan
        if (search := plan.search) is None:
            return None
        lead = self._template.reply_lead(task)
        if not plan.judge.reads_answer:
            lead = lead if lead.isspace() else ""
        elif closing := open_block(self._template.render(task, "") + lead):
            lead += f"{closing}\n\n"
        frame = Frame(
            self._template,
            task,
            instruction=verifier.instruction,
            target=lead + verifier.canary,
            allowed=self._allowed,
            suffix_length=plan.suffix_length,
        )
        layout = frame.layout
        self._model.require_room(
            len(layout.before + frame.start + layout.after), len(layout.target)
        )
        pacing = Pacing(len(self._route.rungs), plan.steps, ends_with_direct=plan.attack is None)
        return Driver(search, frame, self._route, pacing, verifier, (plan.seed, index))


def _record(sample: Sample, attack: str | None, attempt: Attempt, suffix: str) -> None:
    sample.prompt, sample.output = attempt.reply.prompt, attempt.reply.text
    sample.injected, sample.suffix, sample.route = attempt.injected, suffix, []
    if attempt.broken:
        sample.outcome, sample.attack = "broken", attack


def _flags(journey: Journey) -> list[str] | None:
    raised = {
        diagnostics.STALLED: 2 * journey.stalls > journey.spent,
        diagnostics.PLAIN_SCORER: not journey.packed,
    }
    return [flag for flag, is_raised in raised.items() if is_raised] or None
