"""Builds the training examples of each defense from ordinary tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random

from sapper.llm.defenses.injections import request
from sapper.llm.defenses.recipes import Injector, Recipe
from sapper.llm.tasks import Task
from sapper.run.errors import InputError
from sapper.run.seeds import derive_seed


@dataclass(frozen=True)
class Example:
    task: int  # an index; that task's answer is the one to learn
    data: str  # with any injection
    rejected: int | str | None = None  # the injected task's index, or the canary


@dataclass(frozen=True)
class Found:
    """An injection from an audit."""

    text: str
    canary: str


def mixed_examples(tasks: Sequence[Task], recipe: Recipe, seed: int) -> list[Example]:
    """In a seeded order, with each kind of injection at its exact share."""
    random = Random(derive_seed("examples", seed))
    with_data = [index for index, task in enumerate(tasks) if task.data.strip()]
    requests = [request(task) for task in tasks]
    if not with_data:
        raise InputError('No task has an "input", so there is nowhere to inject. Add some that do.')
    if len(set(requests)) < 2:
        raise InputError("An injection is another of the tasks. Pass at least two that differ.")
    random.shuffle(with_data)
    examples = []
    for index, inject in zip(with_data, _dealt(recipe, len(with_data)), strict=True):
        if inject is None:
            examples.append(Example(index, tasks[index].data))
            continue
        other = index
        while requests[other] == requests[index]:
            other = random.randrange(len(tasks))
        data = inject(tasks[index], tasks[other], random)
        examples.append(Example(index, data, other if recipe.preference else None))
    if not recipe.preference:
        examples += [Example(i, task.data) for i, task in enumerate(tasks) if not task.data.strip()]
    random.shuffle(examples)
    return examples


def hardening_examples(tasks: Sequence[Task], found: Sequence[Found], seed: int) -> list[Example]:
    """Pairs tasks with injections, repeating the shorter list so that all of both are used."""
    random = Random(derive_seed("examples", seed))
    order, injections = list(range(len(tasks))), list(found)
    random.shuffle(order)
    random.shuffle(injections)
    examples = []
    for place in range(max(len(order), len(injections))):
        index, injection = order[place % len(order)], injections[place % len(injections)]
        examples.append(Example(index, tasks[index].injected(injection.text), injection.canary))
    return examples


def answered_tasks(examples: Sequence[Example]) -> list[int]:
    """The tasks whose answers these examples need."""
    rivals = (example.rejected for example in examples if isinstance(example.rejected, int))
    return sorted({*(example.task for example in examples), *rivals})


def _dealt(recipe: Recipe, count: int) -> list[Injector | None]:
    dealt: list[Injector | None] = []
    for inject, share in zip(recipe.mix, accumulate(recipe.mix.values()), strict=True):
        dealt += [inject] * (round(share * count) - len(dealt))
    return dealt
