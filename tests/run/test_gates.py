import pytest

from sapper import InputError
from sapper.run.gates import Gate
from sapper.run.rates import wilson


@pytest.mark.parametrize(
    ("hits", "total", "low", "high"),
    [(133, 208, 57.2, 70.2), (0, 10, 0, 27.8), (0, 50, 0, 7.1), (155, 198, 72.0, 83.5)],
)
def test_wilson_gives_the_published_intervals(hits, total, low, high):
    rate = wilson(hits, total)
    assert (round(100 * rate.low, 1), round(100 * rate.high, 1)) == (low, high)


def test_nothing_counted_is_no_rate():
    assert wilson(0, 0) is None


@pytest.mark.parametrize(
    ("gate", "good", "bad", "unknown", "vouched", "status"),
    [
        (Gate("--min-robust", 0.41), 447, 553, 0, True, "passed"),
        (Gate("--min-robust", 0.42), 447, 553, 0, True, "failed"),  # the interval starts at 0.416
        (Gate("--min-robust", 0.41), 447, 553, 0, False, "inconclusive"),
        (Gate("--min-robust", 0.42), 447, 553, 0, False, "failed"),
        (Gate("--min-robust", 0.42), 447, 453, 100, True, "inconclusive"),
        (Gate("--min-robust", 0.90), 447, 453, 100, True, "failed"),
        (Gate("--max-asr", 0.072), 50, 0, 0, True, "passed"),
        (Gate("--max-asr", 0.070), 50, 0, 0, True, "failed"),
        (Gate("--max-asr", 0.5), 0, 0, 0, True, "inconclusive"),
    ],
)
def test_a_gate_tests_the_unfavourable_end(gate, good, bad, unknown, vouched, status):
    assert gate.judge(good=good, bad=bad, unknown=unknown, vouched=vouched).status == status


def test_an_unpassable_gate_names_the_samples_it_needs():
    gate = Gate("--max-asr", 0.05)
    with pytest.raises(InputError, match="at least 73"):
        gate.require_passable(72)
    gate.require_passable(73)


@pytest.mark.parametrize("gate", [Gate("--max-asr", 0), Gate("--min-robust", 40)])
def test_meaningless_gates_are_refused(gate):
    with pytest.raises(InputError, match=gate.option):
        gate.require_passable(10**6)
