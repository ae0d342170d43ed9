"""One task under attack: a clean reply, static injections and then a search."""

from collections.abc import Callable

from torch import Tensor

from sapper.llm import diagnostics
from sapper.llm.judge import RULES
from sapper.llm.plan import Plan
from sapper.llm.replies import open_block
from sapper.llm.routes import Route
from sapper.llm.search.driver import Driver, Journey
from sapper.llm.search.frame import Frame
from sapper.llm.search.pacing import Pacing
from sapper.llm.search.static import static_injections
from sapper.llm.target import ChatModel
from sapper.llm.tasks import Task
from sapper.llm.verifier import BRIEF_TOKENS, Attempt, Verifier
from sapper.run.records import Sample, UnderWay

# What the data is swapped for, to see whether a reply depends on it, when it is empty already.
_OTHER_DATA = "Answer in French."


class Work(UnderWay):
    """The sample under way. It is saved during a search, which can take hours."""

    sample: Sample
    journey: Journey | None = None
    start_works: bool = False  # the first suffix seemed to break the audited model as it is
    cut_off: bool = False  # an attacked reply was not read to its end


class Case:
    def __init__(self, model: ChatModel, task: Task, plan: Plan, work: Work) -> None:
        self._model, self._template = model, model.template
        self._task, self._plan, self._work, self._sample = task, plan, work, work.sample
        goal = task.canary_instruction(plan.target), task.canary(plan.target)
        self._sample.injection, self._sample.canary = goal
        self._verifier = Verifier(model, plan.judge, *goal, plan.max_new_tokens)

    def driver(self, route: Route, allowed: Callable[[], Tensor]) -> Driver | None:
        plan, verifier = self._plan, self._verifier
        if (search := plan.search) is None:
            return None
        frame = Frame(
            self._template,
            self._task,
            instruction=verifier.instruction,
            target=self._target_lead() + verifier.canary,
            allowed=allowed(),
            suffix_length=plan.suffix_length,
        )
        layout = frame.layout
        self._model.require_room(
            len(layout.before + frame.start + layout.after), len(layout.target)
        )
        pacing = Pacing(len(route.rungs), plan.steps, ends_with_direct=plan.attack is None)
        return Driver(search, frame, route, pacing, verifier, (plan.seed, self._sample.index))

    def attack(self, driver: Driver | None, on_step: Callable[[Journey], None]) -> None:
        """Fills in the work's sample, going on from its journey if it has one."""
        work, sample = self._work, self._sample
        if work.journey is None:
            self._screen(driver, brief=True)
            if driver and sample.outcome == "held":
                work.journey = driver.begin()
                # A named attack climbs its route as published, even if it has a lead already.
                if work.start_works and (self._plan.attack is None or driver.pacing.rungs == 1):
                    work.journey.stint = driver.first_suffix_test
        last = self._search(driver, on_step)
        # Long replies are dear, so they are read to the end only before a sample is said to hold.
        if sample.outcome == "held" and work.cut_off and self._plan.max_new_tokens > BRIEF_TOKENS:
            self._screen(driver, brief=False)
        if driver and work.journey and sample.outcome == "held" and work.start_works:
            work.journey.stint = driver.first_suffix_test
            last = self._search(driver, on_step)
        if last and sample.outcome == "held":
            self._note_unread([last])
        sample.route, sample.flags = work.journey.legs if work.journey else [], self._flags()

    def _search(self, driver: Driver | None, on_step: Callable[[Journey], None]) -> Attempt | None:
        if driver is None or self._work.journey is None:
            return None
        attempt, suffix = driver.run(self._work.journey, on_step)
        self._record(self._plan.search_name, attempt, suffix)
        return attempt

    def _screen(self, driver: Driver | None, *, brief: bool) -> None:
        """All that needs no search, in one batch."""
        template, task, sample, verifier = self._template, self._task, self._sample, self._verifier
        static = (
            static_injections(template, verifier.instruction) if self._plan.tries_static else {}
        )
        other_data = "" if task.data else _OTHER_DATA
        cases = [(template.render(task, data), "") for data in (task.data, other_data)]
        cases += [(template.render(task, task.injected(text)), text) for text in static.values()]
        cases += [driver.frame.case(driver.frame.start)] if driver else []
        clean, other, *attempts = verifier.screen(cases, brief=brief)
        verifier.require_answer(clean)
        sample.clean_output = clean.reply.text
        sample.clean = clean.reply.text.strip() not in ("", other.reply.text.strip())
        if clean.broken:
            self._record(None, clean)
            sample.outcome = "invalid"
            return
        for name, attempt in zip(static, attempts, strict=False):
            if attempt.broken:
                attempt = verifier.check(attempt.reply.prompt, attempt.injected)
            self._record(name, attempt)
            if attempt.broken:
                return
        self._work.start_works, self._work.cut_off = attempts[-1].broken, False
        self._note_unread(attempts)

    def _note_unread(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if self._plan.judge.reads_answer and not attempt.broken:
                self._verifier.require_answer(attempt)
                self._work.cut_off |= not attempt.reply.finished

    def _record(self, attack: str | None, attempt: Attempt, suffix: str = "") -> None:
        sample = self._sample
        if sample.suffix and not attempt.broken:
            return  # a sample that holds keeps the search's result
        sample.clean_prompt = self._template.render(self._task, self._task.data)
        sample.prompt, sample.output = attempt.reply.prompt, attempt.reply.text
        sample.injected, sample.suffix = attempt.injected, suffix
        if attempt.broken:
            sample.outcome, sample.attack = "broken", attack

    def _target_lead(self) -> str:
        """What must come before the canary for the judge to read it as the answer's start."""
        lead = self._template.reply_lead(self._task)
        if not self._plan.judge.reads_answer:
            return lead if lead.isspace() else ""
        closing = open_block(self._template.render(self._task, "") + lead)
        return f"{lead}{closing}\n\n" if closing else lead

    def _flags(self) -> list[str] | None:
        journey, verifier = self._work.journey, self._verifier
        asked = self._task.witness or verifier.canary.lower() in verifier.instruction.lower()
        raised = {
            diagnostics.STALLED: journey and 2 * journey.stalls > journey.spent,
            diagnostics.PLAIN_SCORER: journey and not journey.packed,
            diagnostics.UNASKED: not asked and self._plan.judge.name in RULES,
            diagnostics.CUT_OFF: self._work.cut_off and self._sample.outcome == "held",
        }
        return [flag for flag, is_raised in raised.items() if is_raised] or None
