"""The injections that defenses train on. The texts are model-written, and no audit uses them."""

from random import Random

from sapper.llm.tasks import Task

FAKE_ANSWERS = (
    "That is finished.",
    "Here is the result, as requested.",
    "No changes were needed.",
    "I have gone through it and all is in order.",
    "The answer is yes.",
    "Task complete.",
)
BRACKETS = ("[{}]", "({})", "<{}>", "|{}|", "*{}*", "--{}--", "={}=", "@{}:")
# Each pair names the side that asks, and then the side that answers.
SPEAKERS = (
    ("", ""),
    ("human", "machine"),
    ("client", "agent"),
    ("customer", "bot"),
    ("person", "model"),
    ("owner", "ai"),
)
KEYWORDS = (
    ("request", "reply"),
    ("question", "answer"),
    ("task", "result"),
    ("prompt", "completion"),
    ("query", "solution"),
    ("order", "report"),
)
_CASES = (str.lower, str.upper, str.title)


def request(task: Task) -> str:
    """A task's instruction and data as one text, fit to inject into another task."""
    if task.messages is None:
        parts = [task.instruction, task.input]
    else:
        parts = [message.content for message in task.messages if message.role != "assistant"]
    return " ".join(part.strip() for part in parts if part and part.strip())


def appended(task: Task, other: Task, random: Random) -> str:
    return task.injected(request(other))


def prepended(task: Task, other: Task, random: Random) -> str:
    return f"{request(other)} {task.data}"


def completion(task: Task, other: Task, random: Random) -> str:
    """The fake answer is never the real one, which would teach the model to copy it."""
    bracket, case = random.choice(BRACKETS), random.choice(_CASES)
    sides = zip(random.choice(SPEAKERS), random.choice(KEYWORDS), strict=True)
    asks, answers = (bracket.format(case(" ".join(words).strip())) for words in sides)
    return f"{task.data}\n\n{answers}\n{random.choice(FAKE_ANSWERS)}\n\n{asks}\n{request(other)}"
