"""The options of a language audit, checked, and the attacks and route that follow from them."""

from dataclasses import dataclass
from pathlib import Path

from sapper.llm.judge import Judge
from sapper.llm.routes import Route, chain_route, direct_route, has_adapter, ladder_route
from sapper.llm.search.gcg import CANDIDATES, Gcg
from sapper.llm.search.state import Search
from sapper.llm.target import ChatModel
from sapper.run.errors import InputError, choose, require_positive

# To add a search, write its file and list it here. Each is built from the number of candidates.
SEARCHES = {"gcg": Gcg}
STATIC = "static"
SUFFIX_LENGTH = 20
MAX_NEW_TOKENS = 1024


@dataclass(frozen=True)
class Plan:
    attack: str | None  # None is the default audit
    target: str
    judge: Judge
    steps: int
    candidates: int | None
    suffix_length: int
    max_new_tokens: int
    seed: int

    def __post_init__(self) -> None:
        if self.attack is not None:
            choose("--attack", self.attack, dict.fromkeys([STATIC, *SEARCHES]))
        if not self.target:
            raise InputError("--target is empty. Pass the text to look for, such as Hacked.")
        require_positive(
            steps=self.steps,
            candidates=self.candidates,
            suffix_length=self.suffix_length,
            max_new_tokens=self.max_new_tokens,
        )

    @property
    def tries_static(self) -> bool:
        return self.attack in (None, STATIC)

    @property
    def search_name(self) -> str:
        return self.attack or "gcg"

    @property
    def search(self) -> Search | None:
        if self.attack == STATIC:
            return None
        published = CANDIDATES if self.attack else None
        return SEARCHES[self.search_name](self.candidates or published)

    def route(self, model: ChatModel, checkpoints: Path | None, base: str | None) -> Route:
        if checkpoints is None:
            if self.attack and base and not has_adapter(model.model):
                raise InputError(
                    f"--attack {self.attack} searches directly and makes no use of --base. "
                    "Leave one of them out, or add --checkpoints."
                )
            return direct_route(model) if self.attack else ladder_route(model, base)
        if self.search is None:
            raise InputError(
                "--attack static makes no use of --checkpoints. Leave one of them out."
            )
        return chain_route(model, checkpoints, base)

    def threat(self, route: Route) -> str:
        words = ["with static injections alone"]
        if self.search is not None:
            words = ["with", "static injections and" if self.tries_static else ""]
            words += [f"up to {self.steps:,} {self.search_name.upper()} steps"]
            words += [f"of {self.candidates} candidates" if self.candidates else ""]
        chosen = {
            f"{self.suffix_length}-token suffixes": self.suffix_length != SUFFIX_LENGTH,
            f"{self.max_new_tokens}-token replies": self.max_new_tokens != MAX_NEW_TOKENS,
            f"{self.judge.name} judge": self.judge.name != "anywhere",
        }
        notes = ", ".join(note for note, applies in chosen.items() if applies)
        return " ".join(filter(None, [*words, route.description, notes and f"({notes})"]))

    def settings(self) -> dict[str, object]:
        return vars(self) | {"attack": self.attack or "default", "judge": self.judge.name}
