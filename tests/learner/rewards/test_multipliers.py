"""The controller of the multipliers, on costs that answer it by a formula."""

import numpy as np
import pytest

from learner.rewards.multipliers import LARGEST, Multipliers


def controlled(limit, cost_at, ticks=100, lag=0.5):
    """The multipliers and the costs. The policy follows the multiplier with a `lag`."""
    multipliers, felt, found = Multipliers({"cost": limit}, period=1), 1.0, []
    spread = np.array([[0.9], [1.1]] * 2)
    for _ in range(ticks):
        felt += (1 - lag) * (multipliers.values[0] - felt)
        multipliers.add(cost_at(felt) * spread, 1)
        found.append((multipliers.values[0], cost_at(felt)))
    return np.array(found).T


@pytest.mark.parametrize("needed", [0.03, 1, 40])
@pytest.mark.parametrize("lag", [0, 0.8])
def test_it_settles_just_under_the_limit(needed, lag):
    _, costs = controlled(25, lambda felt: 50 * needed / (felt + needed), lag=lag)
    assert costs[-10:].min() > 21 and costs[-10:].max() < 24


def test_the_unit_of_a_cost_changes_nothing():
    one, other = (
        controlled(25 * unit, lambda felt, unit=unit: unit * 99 / (1 + felt), ticks=20)[0]
        for unit in (1e-9, 1e9)
    )
    np.testing.assert_allclose(one, other, rtol=1e-6)


def test_a_limit_far_away_has_no_price_and_one_out_of_reach_a_finite_one():
    assert controlled(25, lambda _: 1.0)[0][-1] == 0
    assert controlled(25, lambda _: 99.0)[0][-1] == pytest.approx(LARGEST)
    assert controlled(0, lambda _: 0.0)[0][-1] == pytest.approx(1)  # what keeps it at 0 stays
