import pytest

from sapper import InputError
from sapper.llm.routes import Route
from sapper.llm.search.pacing import Pacing, Phase, Stint, shared_between
from sapper.llm.selection import Entry, parse_rule


def route(rungs):
    return Route("chain" if rungs > 1 else "direct", [None] * rungs)


def walk(pacing, used):
    """Each stint with the steps that it took. The audited model's use all that they have."""
    spent, found, stint, took = 0, [], None, 0
    while stint := pacing.after(stint, spent, took):
        took = (
            pacing.stage_steps(stint) if pacing.is_final(stint) else used(pacing.stage_steps(stint))
        )
        found.append((stint, took))
        spent += took
    return found


@pytest.mark.parametrize("steps", [1, 7, 150, 1500, 50_000])
@pytest.mark.parametrize("rungs", [1, 2, 27, 900])
@pytest.mark.parametrize("tasks", [1, 10])
def test_a_route_spends_its_budget_and_keeps_a_share_for_the_final_model(steps, rungs, tasks):
    found = walk(Pacing([Phase(route(rungs), steps)], tasks), lambda allowed: allowed)
    places = [stint.rung for stint, _ in found]
    assert sum(took for _, took in found) == steps
    assert places == sorted(places) and (places[0], places[-1]) == (0, rungs - 1)
    assert sum(took for stint, took in found if stint.rung == rungs - 1) >= steps / 4
    assert [stint.tasks for stint, _ in found] == [*range(1, tasks + 1)] * len(set(places))


@pytest.mark.parametrize("steps", [1, 2, 8, 40, 150, 500, 1500])
def test_the_default_leaves_most_of_a_small_budget_to_the_audited_model(steps):
    pacing = Pacing(shared_between(route(1), [route(27), route(21)], steps))
    found = walk(pacing, lambda allowed: allowed)
    assert sum(took for _, took in found) == steps
    on_the_model = sum(took for stint, took in found if pacing.is_final(stint))
    assert on_the_model >= steps * (0.8 if steps <= 500 else 0.47)


def test_rungs_are_skipped_only_when_steps_are_short():
    assert len(walk(Pacing([Phase(route(27), 1500)]), lambda allowed: 5)) == 27
    assert len(walk(Pacing([Phase(route(27), 150)]), lambda allowed: allowed)) <= 8


def test_a_stint_saved_without_its_phase_is_on_the_first_climb():
    pacing = Pacing(shared_between(route(1), [route(27), route(21)], 1500))
    stint = Stint.model_validate({"rung": 25, "allowance": 30, "afresh": False})
    assert len(pacing.phase_of(stint).route.rungs) == 27
    assert pacing.after(stint, 900).allowance == 0


# The loss drops at steps 3 and 70, and the gradient peaks at 3, 9 and 70.
LOG = [
    Entry(step, 2.0 - (step >= 3) - (step >= 70) / 2, {3: 5.0, 9: 2.0, 70: 3.0}.get(step, 0.1))
    for step in range(1, 126)
]


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        ("freq:50", [50, 100, 125]),
        ("step:3,60", [1, 2, 3, 60, 120, 125]),
        ("loss:0.4", [3, 53, 70, 120, 125]),
        ("grad:2", [3, 9, 70, 125]),
        ("top:2", [3, 70, 125]),
        ("all", list(range(1, 126))),
    ],
)
def test_selection_rules(rule, steps):
    assert parse_rule(rule).pick(LOG) == steps
    assert str(parse_rule(rule)) == rule


@pytest.mark.parametrize("rule", ["best", "freq", "freq:0", "step:3", "grad:x", "all:1", "top:nan"])
def test_a_bad_rule_lists_the_good_ones(rule):
    with pytest.raises(InputError, match="step:UNTIL,EVERY"):
        parse_rule(rule)
