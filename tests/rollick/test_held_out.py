"""Evaluation in an environment of its own, scripted policies, and `compare`."""

import itertools
import json

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces

import rollick
from rollick.demos import file
from rollick.store import checkpoints
from rollick.tools.compare import as_text, compare, rows_of
from rollick.training.intervals import around, margins_of_episodes, t_quantile
from rollick.training.summary import info_means
from rollout.episodes import Episode
from tests.envs import Counter, Crowd, Strict, Turns
from tests.helpers import ENVS, ROOT, cli, metrics, train

HERE = __file__
COUNTER = f"{ENVS}:Counter"


class Paid(gymnasium.Env):
    """Pays `pay[action]` plus luck. Action 1 uses up more random numbers than action 0."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    open_now = most_open = 0

    def __init__(self, pay=(0, 1), luck=0.0, config=None):
        self.pay, self.luck, self.config = pay, luck, config or {}
        Paid.open_now += 1
        Paid.most_open = max(Paid.most_open, Paid.open_now)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn = self.luck * self.np_random.normal()
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.np_random.random(action)
        reward = self.pay[action] + self.drawn + sum(self.config.values())
        return np.zeros(1, np.float32), reward, True, False, {}

    def close(self):
        Paid.open_now -= 1


def zero(obs, mask):
    return 0


def one(obs, mask):
    return 1


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def short():
    return Counter(length=2)


@pytest.mark.parametrize("envs_per_worker", [1, 3])
@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ({"eval__env_args__length": 5}, 50),
        ({"eval__wrappers": [f"{HERE}:doubled"]}, 60),
        ({"eval__env": f"{HERE}:short"}, 2),
    ],
)
def test_evaluation_plays_its_own_during_training_and_afterwards(
    tmp_path, own, wanted, envs_per_worker
):
    settings = {"eval__every_steps": 30, "env_args__reward": 10.0, "minibatch": 8} | own
    train(tmp_path, "ppo", COUNTER, envs_per_worker=envs_per_worker, **settings)
    rollick.resume(tmp_path, steps=200)
    assert {line["return_mean"] for line in metrics(tmp_path)} == {30}
    assert {line.get("eval_return_mean") for line in metrics(tmp_path)} == {None, wanted}
    assert rollick.evaluate(tmp_path, 2)["returns"] == [wanted] * 2
    assert rollick.record(tmp_path, 1, tmp_path / "demos")["returns"] == [wanted]


def test_the_call_wins_over_the_stored_evaluation_and_dicts_keep_their_other_keys(tmp_path):
    args = {"pay": [0, 0], "config": {"a": 1, "b": 10}}
    train(tmp_path, "ppo", Paid, env_args=args, eval__env_args__config__a=2)
    for given, wanted in [
        ({}, 12),
        ({"env_args.config.a": 3}, 13),
        ({"eval.env_args.config.b": 20}, 22),
        ({"eval": {"env_args": {"config": {"a": 4}}}}, 4),
    ]:
        assert rollick.evaluate(tmp_path, 1, env=Paid, settings=given)["return_mean"] == wanted


def test_the_best_checkpoint_is_chosen_on_the_held_out_environment(tmp_path):
    """What training pays for, evaluation punishes. So the best policy is an early one."""
    train(tmp_path / "early", "ppo", Paid, 100, env_args__pay=[1, 0], lr=0.005)
    given = {"eval__env_args__pay": [1, 0], "eval__every_steps": 12, "lr": 0.005}
    train(run := tmp_path / "run", "ppo", Paid, 900, start_from=tmp_path / "early", **given)
    assert rollick.evaluate(run, 20, env=Paid)["return_mean"] == 0
    assert rollick.evaluate(run, 20, env=Paid, best=True)["return_mean"] == 1


def test_an_evaluation_environment_that_cannot_be_stored_is_asked_for(tmp_path):
    train(tmp_path, "ppo", COUNTER, eval__env=lambda: Counter(length=7))
    with pytest.raises(rollick.UsageError, match=r"could not store `eval.env`"):
        rollick.evaluate(tmp_path)
    assert rollick.evaluate(tmp_path, 1, env=COUNTER)["return_mean"] == 3
    assert rollick.load(tmp_path)


def test_other_spaces_are_refused_before_training(tmp_path):
    with pytest.raises(rollick.UsageError, match="Evaluation needs the spaces"):
        train(tmp_path / "run", "ppo", COUNTER, eval__env="CartPole-v1")
    assert not (tmp_path / "run").exists()


def test_eval_envs_limits_the_copies_and_changes_no_result(tmp_path):
    train(tmp_path, "ppo", Paid, env_args__luck=1.0)
    results = []
    for envs in (1, 5):
        Paid.most_open = Paid.open_now = 0
        results.append(rollick.evaluate(tmp_path, 60, env=Paid, settings={"eval.envs": envs}))
        assert Paid.most_open == envs
    assert results[0] == results[1] and len(set(results[0]["returns"])) == 60


def test_every_policy_meets_the_same_luck_in_every_episode():
    given = {"env": Paid, "settings": {"env_args.luck": 1.0}}
    first, second = (rollick.evaluate(policy, 60, **given)["returns"] for policy in (zero, one))
    np.testing.assert_allclose(np.subtract(second, first), 1, atol=1e-6)


def test_t_has_the_tables_values():
    table = {1: 12.706, 4: 2.776, 5: 2.571, 10: 2.228, 30: 2.042, 1000: 1.962}
    assert {freedom: round(t_quantile(freedom), 3) for freedom in table} == pytest.approx(
        table, abs=1.1e-3
    )


@pytest.mark.parametrize(
    ("draw", "mean", "count", "widest"),
    [
        (lambda rng, size: rng.normal(size=size), 0, 10, 1.7),
        (lambda rng, size: rng.random(size) < 0.9, 0.9, 10, 0.5),
        (lambda rng, size: rng.random(size) < 0.02, 0.02, 30, 0.2),
        (lambda rng, size: rng.exponential(size=size), 1, 10, 1.8),
        (lambda rng, size: np.where(rng.random(size) < 0.1, -200, 1), -19.1, 50, 45),
    ],
)
def test_intervals_hold_the_mean_about_95_times_in_100(draw, mean, count, widest):
    samples = draw(np.random.default_rng(0), (600, count)).astype(float).tolist()
    found = [around(np.mean(one), margins_of_episodes(one)) for one in samples]
    lows, highs = np.array(found, float).T
    assert np.mean((lows <= mean) & (mean <= highs)) > 0.925 and np.nanmean(highs - lows) < widest


def test_equal_returns_give_no_interval_unless_they_are_a_rate():
    rate = rollick.evaluate(one, 10, env=Paid)
    assert (rate["low"], rate["high"]) == pytest.approx((0.6555, 1), abs=1e-4)
    assert rollick.evaluate("random", 10, env=Counter)["low"] is None
    assert rollick.evaluate("random", 1, env="CartPole-v1")["low"] is None


@pytest.mark.parametrize("mask", ["info", "method", "observation"])
def test_a_script_gets_the_observation_and_the_mask_and_is_recorded(tmp_path, mask):
    env = Strict("discrete", mask, "nested")

    def last_legal(obs, legal):
        assert type(obs) is dict and obs.keys() == env.observation_space.keys()
        return env.action_space.start + np.flatnonzero(legal)[-1]

    given = {"env": Strict, "settings": {"env_args": {"mask": mask, "seen": "nested"}}}
    assert rollick.record(last_legal, 5, tmp_path / "demos", **given)["episodes"] == 5
    for track in file.read(tmp_path / "demos")[1]:
        assert track.discrete[:, 0].tolist() == [np.flatnonzero(row)[-1] for row in track.mask]
    with pytest.raises(rollick.RunError, match=r"<lambda> returned .*illegal under its mask"):
        rollick.evaluate(lambda obs, m: env.action_space.start + m.argmin(), 20, **given)


@pytest.mark.parametrize("action", ["discrete", "branches", "box", "hybrid"])
def test_random_play_is_legal_for_every_agent(action):
    args = {"action": action, "mask": None if action == "box" else "info"}
    result = rollick.evaluate("random", 30, env=Crowd, settings={"env_args": args})
    assert len(result["return_by_agent"]) == 3


def test_a_class_is_made_for_each_episode_and_told_its_agent():
    moves = []

    class Remembering:
        def __init__(self):
            self.count = 0

        def __call__(self, obs, mask, agent):
            self.count += 1
            moves.append((agent, self.count))
            return 0

    rollick.evaluate(Remembering, 2, env=Turns)
    assert moves == [("a", 1), ("a", 2), ("b", 1), ("a", 3), ("a", 4), ("b", 2), ("a", 5)] * 2


def test_a_script_plays_against_a_run_from_either_side(tmp_path):
    game = "pettingzoo.classic.tictactoe_v3:env"
    train(tmp_path, "ppo", game)

    def first_free(obs, mask):
        return mask.argmax()

    ours = rollick.evaluate(tmp_path, 4, opponent=first_free)
    theirs = rollick.evaluate(first_free, 4, env=game, opponent=tmp_path)
    assert (ours["wins"], ours["losses"]) == (theirs["losses"], theirs["wins"])


def test_mistakes_with_scripts_name_the_cause():
    with pytest.raises(rollick.UsageError, match="needs an environment"):
        rollick.evaluate("random")
    with pytest.raises(rollick.UsageError, match=r"Define it as policy\(obs, mask\)"):
        rollick.evaluate(lambda a, b, c: 0, env=COUNTER)
    with pytest.raises(rollick.RunError, match="outside its space"):
        rollick.evaluate(lambda obs: 7, env=COUNTER)
    with pytest.raises(rollick.UsageError, match="The nearest is 'zero'"):
        rollick.evaluate(f"{HERE}:zeros", env=COUNTER)


def test_a_script_is_filmed(tmp_path):
    done = cli(
        "watch", f"{HERE}:one", "--env", "CartPole-v1", "--out", tmp_path / "a.gif", cwd=ROOT
    )
    assert done.returncode == 0 and (tmp_path / "a.gif").read_bytes().startswith(b"GIF")


def test_compare_groups_seeds_and_plays_all_on_the_first_runs_evaluation(tmp_path):
    given = {"eval__env_args": {"pay": [0, 3], "luck": 50.0}, "lr": 0.05}
    for name, seed in (("0", 0), ("1", 1)):
        train(tmp_path / "runs" / name, "ppo", f"{HERE}:Paid", 300, seed=seed, **given)
    names = tmp_path / "runs", f"{HERE}:one", f"{HERE}:zero"
    done = cli("compare", *names, "--episodes", 50, "--json", cwd=ROOT)
    runs, same, worse = json.loads(done.stdout)
    assert runs["runs"] == [str(tmp_path / "runs" / name) for name in "01"]
    assert worse["name"] == f"{HERE}:zero" and worse["difference"] == pytest.approx(-3, 1e-4)
    assert worse["high"] > runs["low"] and not worse["within_noise"]  # as they had the same luck
    assert same["within_noise"] and same["return_mean"] == pytest.approx(runs["return_mean"])
    alone = rollick.evaluate(tmp_path / "runs/0", 50)
    assert (runs["low"], runs["high"]) == pytest.approx((alone["low"], alone["high"]))
    text = as_text([runs, same, worse])
    assert f"and {HERE}:one is within the noise." in text and f"better than {HERE}:zero." in text


def episodes(*returns):
    return [Episode(0, 1, (one,)) for one in returns]


def test_seeds_that_differ_widely_make_a_difference_noise():
    steady, wide = {"rule": episodes(*range(8))}, {"a": episodes(*range(1, 9))}
    wide["b"] = episodes(*range(8, 16))
    assert rows_of([steady, wide])[0]["within_noise"]
    assert not rows_of([steady, {"b": wide["b"]}])[0]["within_noise"]


@pytest.mark.parametrize("instances", [[17.92], [17.92, 3.0, 40.0]])
def test_repeats_of_an_episode_are_no_evidence(instances):
    better = {"better": episodes(*np.tile(np.add(instances, 1), 30))}
    rows = rows_of([better, {"worse": episodes(*instances * 30)}])
    assert rows[1]["within_noise"] and rows[1]["distinct_episodes"] == len(instances)
    assert all(row["low"] is None or row["high"] - row["low"] > 40 for row in rows)
    assert "is better" not in as_text(rows)


class Cue(gymnasium.Env):
    """Pays 1 for the action that it shows."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        return 0, float(action == self.cue), True, False, {"success": True} if action else {}


class FlippedAndShaped(gymnasium.Wrapper):
    def reset(self, **kwargs):
        return 1 - self.env.reset(**kwargs)[0], {}

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, 10 * reward - 1, *rest


def test_compared_runs_get_their_own_observations_and_the_same_rewards(tmp_path):
    runs = {"plain": [], "flipped": [f"{HERE}:FlippedAndShaped"]}
    for name, wrappers in runs.items():
        train(tmp_path / name, "ppo", f"{HERE}:Cue", 200, lr=0.05, wrappers=wrappers)
    names = [str(tmp_path / name) for name in runs]
    for order in (names, names[::-1]):
        assert [row["return_mean"] for row in compare(order, 20)] == [1, 1]


def test_runs_of_different_tasks_are_not_ranked(tmp_path):
    limit = [{"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 2}}]
    runs = {"whole": (COUNTER, []), "cut": (COUNTER, limit), "other": (f"{HERE}:short", [])}
    for name, (env, wrappers) in runs.items():
        train(tmp_path / name, "ppo", env, 1, wrappers=wrappers)
    whole, cut, other = (str(tmp_path / name) for name in runs)
    with pytest.raises(rollick.UsageError, match="changes where episodes end"):
        compare([whole, cut], 2)
    with pytest.raises(rollick.UsageError, match=r"different environments.*--env"):
        compare([whole, other], 2)
    assert [row["return_mean"] for row in compare([whole, other], 2, env=COUNTER)] == [3, 3]


def test_a_flag_that_is_only_given_when_true_has_its_share_of_all_episodes():
    result = rollick.evaluate(lambda obs: obs, 200, env=Cue)
    assert result["info_success"] == pytest.approx(0.5, abs=0.1)
    assert info_means([{"arrival": 7.0}, {}, None])["info_arrival"] == 7


@pytest.mark.parametrize(("shared", "envs"), [(False, None), (False, 3), (True, None)])
def test_scenarios_behind_a_noisy_observation_come_in_turn(shared, envs, tmp_path):
    scenarios = itertools.cycle(range(0, 50, 5))

    class Listed(Paid):
        def __init__(self):
            super().__init__(pay=(0, 0))
            self.scenarios = scenarios if shared else itertools.cycle(range(0, 50, 5))

        def reset(self, **kwargs):
            self.config = {"pays": next(self.scenarios)}
            return super().reset(**kwargs)

    train(tmp_path, "ppo", Listed, 1)
    result = rollick.evaluate(tmp_path, 10, env=Listed, settings={"eval.envs": envs})
    assert sorted(result["returns"]) == list(range(0, 50, 5))


def test_arguments_are_drawn_for_each_episode_and_stored_as_ranges(tmp_path):
    ranges = yaml.safe_load("{length: {$integers: [2, 4]}, reward: {$choice: [1.0, 100.0]}}")
    train(tmp_path, "ppo", COUNTER, 600, env_args=ranges, envs_per_worker=1, minibatch=8)
    saved = checkpoints.latest(tmp_path)
    assert set(saved.counters["returns"]) == {2, 3, 4, 200, 300, 400}
    assert saved.settings["env_args"] == ranges
    played = [rollick.evaluate(tmp_path, 80)["returns"] for _ in range(2)]
    assert played[0] == played[1] and len(set(played[0])) == 6
    for tag, median in ("$uniform", 50), ("$loguniform", 10):
        given = {"env_args": {"length": 1, "reward": {tag: [1, 100]}}}
        returns = rollick.evaluate(tmp_path, 300, settings=given)["returns"]
        assert 1 <= min(returns) < max(returns) <= 100
        assert np.median(returns) == pytest.approx(median, rel=0.3)
    with pytest.raises(rollick.UsageError, match=r"env_args.reward.*\[lowest, highest\]"):
        rollick.evaluate(tmp_path, settings={"env_args.reward": {"$uniform": [2, 1]}})
