"""To add a search, write its file and list it here."""

from collections.abc import Callable
from dataclasses import dataclass

from sapper.llm.search import beast, gcg
from sapper.llm.search.problem import Search


@dataclass(frozen=True)
class SearchKind:
    """A search with its published settings."""

    build: Callable[[int], Search]  # from the number of candidates
    candidates: int
    suffix_length: int
    patience: int  # steps without progress after which a rung is left
    glance_every: int  # how often a reply is generated while the loss is low
    edits: bool = False  # whether it edits a given suffix, and so takes starts and several tasks


SEARCHES = {
    "gcg": SearchKind(gcg.Gcg, gcg.CANDIDATES, 20, patience=250, glance_every=5, edits=True),
    "beast": SearchKind(beast.Beast, beast.CANDIDATES, 40, patience=50, glance_every=1),
    "beast-fixed": SearchKind(beast.FixedBeast, beast.CANDIDATES, 100, patience=50, glance_every=1),
}
