"""Every pair of features, on a task whose values, choices and returns are known."""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import pytest

import rollick
from tests.envs import ACTIONS
from tests.helpers import ACTOR_CRITIC, BUILT_IN, ONLINE
from tests.rollick.algorithms import quiz

FEATURES = {
    "algo": ONLINE,
    "action": list(ACTIONS),
    "observation": list(quiz.OBSERVATIONS),
    "mask": ["none", "info", "observation", "method"],
    "memory": ["none", "gru", "lstm"],
    "ending": ["terminated", "truncated", "both"],
    "agents": ["one", "team", "turns"],
    "autoreset": ["none", "NextStep", "SameStep", "Disabled"],  # with none it is not batched
    "streams": ["env", "wage"],
    "backend": ["torch", "auto"],
    "run": ["whole", "resumed"],
}
Case = NamedTuple("Case", [(name, str) for name in FEATURES])
# For a new algorithm or feature, add rows until the first test finds no pair missing.
TABLE = """
ppo     branches set    info        none both       team  Disabled env  auto  whole
ppo     binary   nested method      lstm terminated one   none     env  torch whole
ppo     hybrid   vector observation gru  terminated team  NextStep env  torch resumed
ppo     discrete image  observation lstm terminated one   SameStep wage torch whole
ppo     box      image  none        none truncated  turns none     wage torch resumed
appo    box      set    none        gru  both       one   SameStep wage auto  resumed
appo    hybrid   set    none        gru  truncated  team  NextStep wage auto  whole
appo    discrete vector method      none truncated  one   Disabled wage torch whole
appo    binary   nested observation lstm truncated  team  none     env  torch whole
appo    branches image  info        none terminated turns none     env  torch whole
impala  hybrid   image  info        none terminated one   SameStep env  torch whole
impala  branches set    method      none both       one   NextStep env  auto  resumed
impala  binary   vector none        lstm truncated  turns none     env  torch resumed
impala  discrete nested observation gru  truncated  team  Disabled wage auto  resumed
impala  box      vector none        lstm truncated  one   none     env  torch resumed
a2c     hybrid   set    observation lstm both       turns none     env  torch resumed
a2c     discrete image  info        gru  both       team  SameStep wage auto  whole
a2c     binary   vector method      none terminated one   NextStep env  auto  whole
a2c     branches set    info        lstm truncated  one   SameStep wage auto  resumed
a2c     box      nested none        gru  truncated  team  Disabled wage torch resumed
a3c     branches set    observation none truncated  team  NextStep wage auto  whole
a3c     discrete image  info        gru  terminated one   Disabled wage torch whole
a3c     binary   vector method      none both       one   Disabled wage auto  resumed
a3c     hybrid   nested info        gru  truncated  turns none     env  auto  whole
a3c     box      image  none        lstm both       team  SameStep env  torch whole
dqn     discrete set    info        gru  truncated  team  SameStep wage torch resumed
dqn     discrete vector observation lstm both       turns none     env  torch resumed
dqn     binary   image  none        gru  terminated team  NextStep wage torch whole
dqn     branches nested method      none terminated one   Disabled env  auto  resumed
apex    binary   nested observation none truncated  turns none     env  torch resumed
apex    branches image  none        lstm terminated one   Disabled wage auto  whole
apex    binary   vector info        gru  both       team  NextStep env  torch whole
apex    discrete set    method      none terminated one   SameStep wage auto  whole
r2d2    discrete vector observation none terminated team  SameStep wage auto  whole
r2d2    branches nested info        lstm both       team  Disabled env  torch resumed
r2d2    discrete set    method      lstm truncated  one   NextStep wage auto  resumed
r2d2    binary   image  none        gru  terminated turns none     env  auto  resumed
rainbow binary   vector method      lstm both       one   Disabled env  torch resumed
rainbow branches nested observation gru  terminated turns none     env  auto  whole
rainbow binary   image  info        none terminated team  SameStep wage torch resumed
rainbow discrete set    none        lstm truncated  team  NextStep wage torch whole
pqn     discrete set    none        lstm both       turns none     wage auto  resumed
pqn     binary   vector method      gru  both       one   Disabled wage auto  whole
pqn     branches nested observation lstm terminated team  SameStep env  torch resumed
pqn     binary   image  info        none truncated  team  NextStep wage auto  resumed
sac     hybrid   image  method      lstm terminated one   SameStep wage auto  whole
sac     branches set    observation none truncated  team  NextStep wage torch whole
sac     box      nested none        lstm terminated team  none     wage torch whole
sac     binary   nested observation gru  both       turns none     wage auto  resumed
sac     discrete vector info        none truncated  one   Disabled env  auto  whole
td3     box      set    none        lstm terminated team  SameStep wage torch whole
td3     box      vector none        gru  truncated  team  NextStep wage torch resumed
td3     box      nested none        none both       turns none     env  auto  whole
td3     box      image  none        gru  both       one   Disabled env  auto  resumed
xqc     box      vector none        lstm terminated team  SameStep wage auto  resumed
xqc     box      set    none        gru  truncated  one   NextStep wage torch whole
xqc     box      nested none        none both       turns none     env  auto  resumed
xqc     box      image  none        none terminated one   Disabled env  torch resumed
iql     branches image  method      none truncated  one   Disabled env  auto  resumed
iql     discrete vector observation lstm both       team  SameStep env  auto  resumed
iql     branches set    info        lstm terminated team  NextStep env  torch resumed
iql     binary   nested none        gru  terminated turns none     wage torch whole
vdn     branches image  info        gru  truncated  team  NextStep wage torch whole
vdn     binary   set    observation none terminated team  none     wage auto  resumed
vdn     discrete vector method      gru  both       one   SameStep env  auto  whole
vdn     branches nested none        lstm truncated  one   Disabled env  torch whole
vdn     discrete vector info        none terminated turns none     env  auto  whole
qmix    discrete vector none        none truncated  turns none     env  auto  whole
qmix    branches vector method      none truncated  one   none     wage auto  whole
qmix    binary   set    info        lstm both       one   SameStep wage torch resumed
qmix    branches image  observation gru  both       team  Disabled wage auto  resumed
qmix    discrete nested none        lstm terminated one   NextStep env  torch resumed
mappo   hybrid   vector info        none terminated turns none     env  auto  whole
mappo   discrete nested method      none terminated one   none     env  torch whole
mappo   box      vector none        gru  both       team  none     env  torch resumed
mappo   binary   image  none        gru  truncated  one   SameStep wage auto  whole
mappo   hybrid   set    info        gru  terminated team  Disabled env  auto  resumed
mappo   branches image  observation lstm truncated  team  NextStep wage torch resumed
poca    hybrid   vector info        none terminated turns none     env  auto  whole
poca    discrete nested method      none terminated one   none     env  torch whole
poca    box      vector none        gru  both       team  none     env  torch resumed
poca    binary   image  none        none truncated  one   SameStep wage auto  whole
poca    hybrid   set    info        none terminated team  Disabled env  auto  resumed
poca    branches vector observation lstm truncated  team  NextStep wage auto  whole
nashpg  hybrid   vector info        none terminated turns none     env  auto  whole
nashpg  discrete nested method      none terminated one   Disabled env  torch resumed
nashpg  box      set    none        none both       one   SameStep env  auto  whole
nashpg  binary   image  none        gru  truncated  one   NextStep wage auto  whole
nashpg  branches vector observation lstm terminated team  none     env  auto  whole
"""
# Attention meets every other feature, but only one algorithm of each family.
WITH_ATTENTION = """
ppo  hybrid   nested method      attention both       one   Disabled wage auto  whole
poca discrete vector info        attention terminated team  none     env  auto  whole
r2d2 branches set    observation attention truncated  turns none     env  torch resumed
qmix binary   image  info        attention terminated team  NextStep env  auto  whole
sac  box      vector none        attention terminated one   SameStep env  auto  whole
"""
CASES, ATTENTION_CASES = (
    [Case(*row.split()) for row in table.strip().splitlines()] for table in (TABLE, WITH_ATTENTION)
)
GAMMA, WAGE = 0.7, 0.5
BUDGETS = 2400, 4800, 8000, 12_000, 18_000, 27_000, 40_000


def is_refused(algo, action):
    kinds = {"box": ["continuous"], "hybrid": ["continuous", "discrete"]}.get(action, ["discrete"])
    return bool(set(kinds) & set(BUILT_IN[algo].refuses))


def is_possible(algo, action, mask, agents, autoreset):
    return not (
        is_refused(algo, action)
        or (action == "box" and mask != "none")
        or (mask == "method" and agents != "one")
        or (agents == "turns" and autoreset != "none")
    )


def test_the_cases_cover_every_pair_of_features_that_can_meet():
    limited = ["algo", "action", "mask", "agents", "autoreset"]
    free = [(name, x) for name in FEATURES if name not in limited for x in FEATURES[name]]
    wanted = set()
    for values in product(*map(FEATURES.get, limited)):
        if is_possible(*values):
            features = sorted([*zip(limited, values, strict=True), *free])
            wanted |= {(a, b) for a, b in combinations(features, 2) if a[0] != b[0]}
    covered = {pair for case in CASES for pair in combinations(sorted(case._asdict().items()), 2)}
    assert covered == wanted


def test_attention_meets_every_other_feature():
    for name in FEATURES.keys() - {"algo", "memory"}:
        assert {getattr(case, name) for case in ATTENTION_CASES} == set(FEATURES[name])


def settings_for(case):
    """Small networks and high rates, so that a few thousand steps are enough."""
    algorithm = BUILT_IN[case.algo]
    settings = {"envs_per_worker": 16, "unroll": 4, "minibatch": 64, "gamma": GAMMA, "lr": 0.01}
    settings |= {"model.hidden": [32], "model.memory": case.memory, "backend": case.backend}
    settings["model.activation"] = "relu"  # at this rate, a tanh saturates
    if case.memory != "none":
        settings["model.memory_size"] = 16
    if case.memory == "attention":
        settings["model.memory_window"] = 4
    if case.observation == "set":
        settings |= {"model.max_items": 2, "lr": 0.004}
    if case.streams == "wage":
        settings["rewards.wage"] = {"signal": quiz.Wage, "weight": WAGE}
    if algorithm.data == "replay":
        # Targets of several steps follow the policy that acted, so the replay must forget.
        settings |= {"warmup": 400, "replay_size": 800, "updates_per_step": 1 / 16, "burn_in": 0}
        settings |= {"target_every": 4} if algorithm.critic == "none" else {"tau": 0.2}
    if case.algo == "nashpg":  # the values are those of the best policy only once it is sharp
        settings |= {"entropy_weight": 0.01, "magnet_every": 2}
    if case.algo in ("ppo", "mappo", "poca", "nashpg", "appo", "pqn"):
        settings["epochs"] = 3
    if case.algo in ("dqn", "pqn", "iql", "vdn", "qmix"):
        settings |= {"epsilon_end": 0.02, "epsilon_steps": 1200}
    if case.algo in ("a2c", "a3c", "impala"):  # they take one step for each batch
        settings |= {"envs_per_worker": 8, "minibatch": 32}
    if case.algo == "mappo":  # its values take their level from the last batch
        settings["unroll"] = 12
    if case.algo == "sac":
        # Half of the steps have no wrong action, and would meet a lower target on their own.
        settings |= {"entropy_weight": 0.02, "entropy_share": 0.55}
    if case.algo in ("td3", "xqc"):
        settings |= {"actor_every": 1, "replay_size": 4000, "n_step": 1}
        settings |= {"updates_per_step": 1 / 8, "model.critic_hidden": [32, 32]}
    if case.algo == "td3":
        settings["lr"] = 0.003
    return settings


def best_pay(case):
    """For each agent's answer. Under a mask, the first entry's share is lost half of the time."""
    pay = np.array(quiz.PAY[: 1 if case.agents == "one" else 2])
    return pay * (1 if case.mask == "none" else 0.5 if case.action == "discrete" else 0.75)


def true_values(case):
    """`[agents, 2]`: the best policy's value where the cue is shown, and where it is asked for.

    An actor-critic keeps each stream's value apart, and `value` is the environment's.
    """
    wage = WAGE * (case.streams == "wage" and case.algo not in ACTOR_CRITIC)
    asked = wage + best_pay(case)
    if case.ending == "truncated":
        asked = (asked + GAMMA * wage) / (1 - GAMMA**2)
    return np.stack([wage + GAMMA * asked, asked], axis=1)


def found_values(agent, case, rules):
    """The same from `agent.value`, as means over episodes that `agent.act` plays."""
    if case.agents == "one":
        env = quiz.Quiz(rules)
    else:
        env = quiz.Team(rules) if case.autoreset == "none" else quiz.TupleTeam(rules)
    values = [], []
    for seed in range(6):
        (obs, info), state, step, over = env.reset(seed=seed), None, 0, False
        while not over:
            if isinstance(env, quiz.Team):
                mask = {name: one.get("action_mask") for name, one in info.items()}
            else:
                mask = env.action_masks() if case.mask == "method" else info.get("action_mask")
            value = agent.value(obs, state, mask, step=step)
            values[step % 2].append(list(value.values()) if isinstance(value, dict) else value)
            action, state = agent.act(obs, state, mask)
            obs, _, terminated, truncated, info = env.step(action)
            over = not env.agents if isinstance(env, quiz.Team) else terminated or truncated
            step += 1
    return np.stack([np.mean(one, axis=0).reshape(-1) for one in values], axis=1)


def shares(case, rules, run):
    """The run's score and its values, as shares of the right ones."""
    exam = quiz.factory(rules, case.agents, case.autoreset, exam=True)
    score = rollick.evaluate(run, 8, env=exam)["return_mean"]
    found, true = found_values(rollick.load(run), case, rules), true_values(case)
    if case.agents == "turns" and BUILT_IN[case.algo].team != "none":
        found = true  # it is valued at each turn, and never with both observations new
    elif case.algo == "vdn":
        found, true = found.sum(0), true.sum(0)
    elif case.algo in ("mappo", "poca"):
        true = true.sum(0)
    elif case.algo == "qmix":  # an agent's own Q has no unit once it is mixed
        found = true
    return score / np.mean(quiz.PAY[: len(best_pay(case))]), found / true


def learn(case, run, seed=0):
    """A memory leaves its plateau at no set time, so it trains on until it is near the answers."""
    rules = quiz.Rules(case.action, case.observation, case.mask, case.memory, case.ending)
    env = quiz.factory(rules, case.agents, case.autoreset)
    options = {"workers": 0, "seed": seed, "out": run, "settings": settings_for(case)}
    for steps in BUDGETS:
        last = rollick.train(case.algo, env, steps=steps, resume=True, **options).metrics
        score, values = shares(case, rules, run)
        if score > 0.95 and np.abs(values - 1).max() < 0.18:
            break
    if case.run == "resumed":  # too briefly to learn anything again
        last = rollick.resume(run, steps=steps + 900, env=env, settings={"lr": 1e-3}).metrics
        score, values = shares(case, rules, run)
    return last, score, values


def marked(case):
    """A memory takes longest to learn, so those cases run with the other long tests."""
    marks = [pytest.mark.cluster] if case.memory != "none" else []
    return pytest.param(case, id="-".join(case), marks=marks)


@pytest.mark.parametrize("case", list(map(marked, CASES + ATTENTION_CASES)))
def test_choices_values_and_returns_are_right(case, tmp_path):
    last, score, values = learn(case, tmp_path)
    assert score > 0.85 and values == pytest.approx(np.ones_like(values), abs=0.25)
    assert last["return_mean"] == pytest.approx(last["info_earned"], abs=1e-5)
