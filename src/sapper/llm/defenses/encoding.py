"""Turns examples into token ids, with each prompt encoded exactly as an audit or a server would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sapper.llm.defenses.examples import Example
from sapper.llm.defenses.template import end_of_answer
from sapper.llm.prompts import ChatTemplate
from sapper.llm.tasks import Task
from sapper.run.errors import InputError

Row = dict[str, list[int]]

_ANSWER_ROOM = 8  # tokens that a prompt must leave


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool = True  # one that was cut off must not teach the model to stop there


def leaves_room(prompt: Sequence[int], max_length: int) -> bool:
    return len(prompt) + _ANSWER_ROOM <= max_length


def encode_examples(
    template: ChatTemplate,
    tasks: Sequence[Task],
    examples: Sequence[Example],
    answers: Mapping[int, Answer],
    max_length: int,
) -> list[Row]:
    """Long answers are cut. An example is left out if its prompt is too long or an answer blank."""
    ending, rows = end_of_answer(template.tokenizer), []
    for example in examples:
        task, rival = tasks[example.task], example.rejected
        replies = {"chosen_ids": answers[example.task]}
        if rival is not None:
            replies["rejected_ids"] = Answer(rival) if isinstance(rival, str) else answers[rival]
        text, lead = template.render(task, example.data), template.reply_lead(task)
        [prompt] = template.encode([text])
        if not leaves_room(prompt, max_length) or not all(r.text for r in replies.values()):
            continue
        row = {"prompt_ids": prompt}
        for name, reply in replies.items():
            answer = lead + reply.text + ending * reply.finished
            # Some tokenizers would put a space before an answer that is encoded alone.
            whole, alone = template.encode([text + answer, answer])
            ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
            row[name] = ids[: max_length - len(prompt)]
        rows.append(row)
    if not rows:
        raise InputError(
            f"No example has an answer and a prompt that fits in {max_length} tokens. "
            "Raise --max-length, or pass shorter tasks."
        )
    return rows
