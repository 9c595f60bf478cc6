"""Each finding is made on a task that has its fault, and healthy runs get none."""

import logging

import numpy as np
import pytest

import rollick
from rollick.algorithms import resolve
from rollick.config.files import read_assignment
from rollick.config.nested import merge
from rollick.tools.report.command import as_data, report
from rollick.training import findings
from rollick.training.findings import Lead
from rollick.training.intervals import around, interval_of_costs, margins_beside, margins_of_gaps
from tests import faults

QUICK = {"envs_per_worker": 8, "unroll": 16, "minibatch": 128, "model.hidden": [16]}
QUICK |= {"lr": 0.01, "threads": 1}


@pytest.fixture
def examine(tmp_path, caplog):
    """Trains, and gives the report's data, with what training said as `said`."""

    def run(task, rule=None, algo="ppo", steps=2500, before=lambda: None, **settings):
        settings = QUICK | {key.replace("__", "."): x for key, x in settings.items()}
        with caplog.at_level(logging.INFO, "rollick"):
            env = f"tests.faults:{task}"
            rollick.train(algo, env, steps=steps, workers=0, out=tmp_path, settings=settings)
        said = caplog.text
        before()
        rules = [f"tests.faults:{rule}"] if rule else []
        data = as_data(report(str(tmp_path), rules=rules, episodes=100))
        for finding in data["findings"]:  # what it advises can be given to `rollick train`
            options = findings.as_options(finding["settings"]).replace("'", "").split()[1::2]
            resolve.check(merge({"algo": algo}, *map(read_assignment, options)))
        found = {finding["kind"]: finding for finding in data["findings"]}
        checks = {check["kind"]: check for check in data["checks"]}
        return data | {"found": found, "checks": checks, "said": said}

    return run


def test_a_task_that_cannot_be_learned_is_no_better_than_random(examine):
    data = examine("Lottery")
    assert list(data["found"]) == ["random", "critic"]
    assert data["found"]["critic"]["settings"] == {"model.memory": "gru"}
    assert "random" in data["said"].partition("To go faster")[0]


def test_a_reward_that_is_never_found_asks_for_exploration(examine):
    data = examine("Barren", steps=1000)
    assert list(data["found"]) == ["random"] and data["found"]["random"]["settings"]["rewards.rnd"]
    before_speed = data["said"].partition("To go faster")[0]
    assert "Finding: The policy was not seen to do better than random play" in before_speed
    assert "--set rewards.rnd=true" in before_speed


def test_an_action_is_stuck_if_moving_it_inwards_earns_more(examine, monkeypatch):
    """It learns that the less the better, and then the right dose is a little above the bound."""
    monkeypatch.setattr(faults.Dose, "need", -1000)
    data = examine(
        "Dose", steps=4000, action_range="bounds", before=lambda: setattr(faults.Dose, "need", 10)
    )
    assert list(data["found"]) == ["bound"]
    assert "lower bound, 0, in 100%" in data["found"]["bound"]["evidence"]
    assert "instead of 0." in data["found"]["bound"]["evidence"]
    assert "action is at its lower bound, 0," in data["said"] and "Finding" not in data["said"]


def test_an_action_may_be_stuck_at_the_end_of_a_range_that_is_too_narrow(examine):
    quick = {"warmup": 50, "minibatch": 32, "action_range": [1, 2], "lr": 0.03}
    finding = examine("Throttle", algo="td3", steps=500, **quick)["found"]["bound"]
    assert "upper end of `action_range`, 2," in finding["evidence"]
    assert "kept above 3, the same episodes earn 6 instead of" in finding["evidence"]
    assert finding["settings"] == {"action_range": [1, 4]}


def test_a_policy_that_settles_for_the_safe_choice_lost_its_entropy_too_early(examine):
    data = examine("Tempting", "bold", steps=4000, entropy_weight=0, lr=0.05)
    assert list(data["found"])[:2] == ["entropy", "rule"]
    assert [score["returns"]["mean"] for score in data["scores"][:2]] == [1, 6]
    assert data["found"]["rule"]["settings"] == {"start_from": "tests.faults:bold"}
    assert data["found"]["entropy"]["settings"]["entropy_weight"] > 0


@pytest.mark.parametrize("fall", [1, 10])
def test_a_policy_gives_up_where_a_rule_lasts_longer_and_earns_more(fall, examine):
    data = examine("Ledge", "hold_on", env_args__fall=fall)
    assert list(data["found"])[:1] == ["ending"]
    assert [score["returns"]["mean"] for score in data["scores"][:2]] == [-fall, 0]
    assert "lasts for 50 steps, and earns 0." in data["found"]["ending"]["evidence"]
    has_penalty = fall > 1
    assert ("gamma" in data["found"]["ending"]["settings"]) == has_penalty
    assert ("--set gamma=" in data["said"].partition("To go faster")[0]) == has_penalty


def test_a_policy_that_reaches_its_goal_sooner_has_not_given_up(examine):
    data = examine("Ledge", "leave", env_args__fall=1)
    assert data["findings"] == [] and "give up" not in data["said"]
    assert "Nothing shows that their end is a failure" in data["checks"]["ending"]["evidence"]


def test_the_discount_against_giving_up_makes_going_on_cost_a_quarter_of_the_penalty():
    lengths = [9, 5, 3, *[1] * 30]
    lines = [
        {"steps": steps, "episodes": 99, "length_mean": length, "return_mean": -20 - length / 2}
        for steps, length in enumerate(lengths)
    ]
    check = findings.giving_up(lines, "Harm.", {"curriculum": [], "gamma": 0.99})
    assert check.settings == {"gamma": 0.9}


def test_a_critic_explains_nothing_of_returns_that_can_be_predicted(examine):
    data = examine("Weather", value_weight=0, env_args__length=1)
    assert list(data["found"]) == ["critic"]
    assert data["found"]["critic"]["settings"] == {"value_weight": 0.5}


def test_answers_that_were_learned_by_heart_leave_a_gap(examine):
    held_out = {"eval__env_args": {"deck": 1}, "eval__every_steps": 2500, "eval__episodes": 100}
    data = examine("Quiz", **held_out)
    assert "gap" in data["found"] and not {"entropy", "critic"} & set(data["found"])
    assert "Finding: The policy earns less on held-out episodes" in data["said"]


def test_held_out_episodes_that_only_pay_less_leave_none(examine):
    data = examine("Taxed", eval__env_args={"tax": 1})
    assert data["checks"]["gap"]["outcome"] == "passed" and data["findings"] == []


def test_a_limit_that_no_policy_can_keep_is_broken(examine):
    data = examine("Speeding", steps=1000, constraints={"cost": 1}, env_args__toll=1)
    assert list(data["found"]) == ["limit"] and data["scores"][0]["costs"]["cost"]["mean"] >= 2
    assert "Finding: The limit on cost is broken" in data["said"].partition("To go faster")[0]


def test_those_that_break_a_limit_set_no_bar(examine, tmp_path):
    """It learns under a tighter limit, so that it is clearly under the one that is checked."""
    assert "random play" not in examine("Speeding", constraints={"cost": 0.05})["said"]
    wider = {"constraints.cost": 0.7}
    data = as_data(report(str(tmp_path), rules=["tests.faults:fast"], settings=wider))
    policy, rule, random = (score["returns"]["mean"] for score in data["scores"])
    assert policy < random < rule and data["findings"] == []


def test_a_limit_can_be_checked_on_a_run_that_had_none(examine, tmp_path):
    assert examine("Speeding", steps=1000)["findings"] == []
    (finding,) = as_data(report(str(tmp_path), settings={"constraints.cost": 1}))["findings"]
    assert finding["settings"] == {"constraints.cost": 1} and "adds up to 2 " in finding["evidence"]


@pytest.mark.parametrize(
    ("costs", "limit", "outcome"),
    [([0, 3] * 50, 1.4, "open"), ([0, 3] * 50, 1, "found"), ([0] * 99 + [5], 0, "found")],
)
def test_a_cost_at_its_limit_is_no_finding(costs, limit, outcome):
    cost = Lead(np.mean(costs), *interval_of_costs(costs, limit))
    assert findings.against_limit("cost", limit, cost, "", {"steps": 1}, False).outcome == outcome


def test_an_unfinished_curriculum_is_why_its_last_stage_is_not_learned(examine):
    stages = [{"until": {"return_mean": 1}}, {"env_args": {"length": 3}}]
    (finding,) = examine("Barren", steps=300, curriculum=stages)["findings"]
    assert "has not reached" in finding["advice"] and finding["settings"] == {"steps": 600}


def test_a_return_that_fell_is_named(examine, monkeypatch):
    monkeypatch.setattr(faults.Fading, "steps", 0)
    data = examine("Fading", steps=4000)
    assert "fell" in data["found"] and "lost more than half" in data["said"]


@pytest.mark.parametrize(
    ("task", "rule", "kind", "evidence"),
    [
        ("Sign", "sign", "rule", "earns 2."),
        ("Always", None, "entropy", "Nothing shows that this did harm"),
        ("Noisy", None, "critic", "by chance alone"),
        ("Weather", None, "critic", "in the second half of the run."),
        ("BangBang", None, "bound", "No action stays at one of its bounds"),
        ("Throttle", None, "bound", "upper bound, 5, in 100%"),
    ],
)
def test_a_healthy_run_gets_no_finding(task, rule, kind, evidence, examine):
    more = {"Weather": {"env_args__length": 1}, "Always": {"lr": 0.05, "entropy_weight": 0}}
    data = examine(task, rule, **more.get(task, {}))
    assert data["findings"] == [] and evidence in data["checks"][kind]["evidence"]
    assert "Finding" not in data["said"] or task == "Weather"  # whose noise hides its lead


@pytest.mark.parametrize(("back_for", "outcome"), [(0, "found"), (5, "found"), (50, "passed")])
def test_entropy_that_only_briefly_comes_back_is_gone(back_for, outcome):
    values = [0.6] * 10 + [0.001] * 40 + [0.2] * back_for + [0.001] * (50 - back_for)
    lines = [{"steps": steps, "entropy": value} for steps, value in enumerate(values)]
    assert findings.early_loss_of_entropy(lines, "Harm.", {"lr": 1}).outcome == outcome


def test_equal_returns_leave_a_critic_nothing_to_explain():
    lines = [{"steps": steps, "explained_variance": -0.3} for steps in range(20)]
    settings = {"model": {"memory": "none"}}
    assert findings.idle_critic(lines, [500.0] * 100, "Harm.", settings).outcome == "passed"
    assert findings.idle_critic(lines, [0.0, 500.0] * 50, "Harm.", settings).outcome == "found"


@pytest.mark.parametrize(
    ("lead", "episodes", "least", "most"),
    [(0, 1000, 0.93, 1), (0.35, 10, 0, 0.05), (0.35, 100, 0, 0.05), (0.35, 1000, 0, 0)],
)
def test_how_often_a_policy_is_called_no_better_than_random(lead, episodes, least, most):
    """Few episodes hide a real lead, and must not be taken to show that there is none."""
    rng, found = np.random.default_rng(0), []
    for _ in range(100):
        ours, theirs = rng.normal(lead, size=episodes), rng.normal(size=episodes)
        gap = (ours - theirs).mean()
        interval = around(gap, margins_of_gaps((ours - theirs).tolist(), 0))
        scores = ours.tolist(), theirs.tolist()
        found.append(findings.against_random(Lead(gap, *interval), *scores, "", {"steps": 1}))
    assert least <= np.mean([check.outcome == "found" for check in found]) <= most


def test_equal_returns_are_not_exact_beside_returns_that_vary():
    """At a rate of 3 in 100, 25 episodes in a row fail about half of the time."""
    assert margins_beside([0.0] * 25, [0.0] * 97 + [5.0] * 3) == pytest.approx((0, 0.686), abs=1e-3)
    assert margins_beside([0.0] * 25, [5.0] * 100) is None
