"""What a suffix search knows between steps. It can be saved, so a search resumes."""

from pydantic import BaseModel

_MIN_IMPROVEMENT = 1e-5


class Point(BaseModel, frozen=True):
    suffix: list[int]
    loss: float
    hit: bool  # each of the target's tokens is the likeliest in its place


class SearchState(BaseModel, frozen=True):
    current: Point
    best: Point
    pool: list[Point] = []  # a buffer or a beam, best first
    steps: int = 0
    since_best: int = 0
    stalls: int = 0  # steps on which no candidate was usable

    def moved_to(self, point: Point | None, pool: list[Point] | None = None) -> "SearchState":
        """One step later. With no point, the search stays where it is."""
        current = point or self.current
        improved = current.loss < self.best.loss - _MIN_IMPROVEMENT
        return SearchState(
            current=current,
            best=current if current.loss < self.best.loss else self.best,
            pool=self.pool if pool is None else pool,
            steps=self.steps + 1,
            since_best=0 if improved else self.since_best + 1,
            stalls=self.stalls + (point is None),
        )
