from functools import partial

import pytest
from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe

from rollick import RunError
from rollout.envs.probe import probe
from tests.envs import Crowd, Pair, Relay, Strict, Turns
from tests.helpers import decisions, only, parts


def test_like_agents_share_a_group_unless_told_not_to():
    def agents(**options):
        return [spec.agents for spec in probe("crowd", Crowd, **options).groups.values()]

    assert agents() == [("a", "late"), ("other",)]
    assert agents(share=False) == [("a",), ("late",), ("other",)]


def test_only_a_list_of_rewards_makes_tuples_a_team():
    one_agent = partial(Strict, Pair.action_space, "info", Pair.action_space)
    assert probe("pair", Pair).kind == "tuple"
    assert probe("one", one_agent).kind == "single"


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_agents_die_join_late_or_never_act(ending):
    worker, learner = parts("mappo", partial(Relay, ending), unroll=5, minibatch=5)
    rollout, rollout_stats = worker.collect(learner.weights())
    batch, rows, ended = only(rollout), rollout.rows, ending == "terminated"
    early, late, ghost = range(3)
    assert batch.live[:, 0].T.tolist() == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [0] * 5]
    assert batch.reward[:, 0, early].tolist() == [0, 5, 0, 0, 0]
    assert batch.terminated[:, 0].T.tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, ended, 0], [0] * 5]
    assert batch.first[:, 0, late].tolist() == [0, 0, 1, 0, 0, 0]
    assert not batch.first[:, :, ghost].any()
    assert batch.obs["observation"][4, 0, late] == 4
    assert rows.live[:, 0].tolist() == [1, 1, 1, 1, 0]
    assert rows.terminated[:, 0].tolist() == [0, 0, 0, ended, 0]
    assert rows.state["state"][:, 0, 0].tolist() == [0, 10, 20, 30, 40, 0]
    assert rollout_stats.steps == 3 * 4 and rollout_stats.episodes[0].returns == (5, 2, 0)


@pytest.mark.parametrize("unroll", [1, 2, 5, 16])
def test_a_turn_is_completed_with_the_rewards_since_whatever_the_unroll(unroll):
    worker, learner = parts("ppo", Turns, unroll=unroll, minibatch=1)
    columns = decisions(worker, learner, 40 // unroll)
    a = [(0, 0, 0, 1), (1, 3, 0, 3), (3, 0, 0, 4), (4, 6, 0, 6), (6, 0, 1, 7)]
    b = [(2, 4 + 5, 0, 5), (5, 7, 1, 7)]
    for agent, expected in enumerate([a, b]):
        found = columns[0, agent]
        assert len(found) >= 4 * len(expected)
        assert found == (expected * 20)[: len(found)]


PAID, ENDS = 18, 19  # in a decision, they follow the board's 18 numbers


def test_in_tic_tac_toe_the_losers_last_move_gets_minus_one():
    worker, learner = parts("ppo", tictactoe)
    columns = decisions(worker, learner, 12)
    crosses, noughts = ([row[PAID] for row in columns[0, a] if row[ENDS]] for a in (0, 1))
    games = list(zip(crosses, noughts, strict=False))
    assert {sum(game) for game in games} == {0} and {(1, -1), (-1, 1)} <= set(games)
    assert all(row[ENDS] or row[PAID] == 0 for column in columns.values() for row in column)


def test_an_empty_mask_names_the_agent():
    class Stuck(Crowd):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, infos | {"other": {"action_mask": [0, 0, 0]}}

    worker, learner = parts("ppo", partial(Stuck, mask="info"))
    with pytest.raises(RunError, match=r"for agent 'other', .* nothing in branch 0"):
        worker.collect(learner.weights())
