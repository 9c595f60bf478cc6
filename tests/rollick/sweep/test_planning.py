"""What a sweep settles before Ray starts, and how it ranks. Nothing here starts Ray."""

import json
import re
import shutil
from pathlib import Path

import pytest

import rollick
from rollick.config.files import read_settings
from rollick.store import checkpoints
from rollick.sweep import manifest, report
from rollick.sweep.folder import Record, SweepFolder
from rollick.sweep.population import take_over
from rollick.sweep.schema import read_sweep
from rollick.sweep.trial_run import score_to_compare
from rollick.sweep.trials import plan_sweep, to_train
from tests.helpers import ENVS, ROOT, metrics, train

BASE = f"algo: ppo\nenv: {ENVS}:Counter\nsteps: 1000\n"
LR = "random: {lr: {log_uniform: [1e-5, 1e-2]}}"
CURRICULUM = {"curriculum": [{"env_args": {"length": 4}, "until": {"return_mean": 9}}, {}]}


@pytest.fixture
def plan(tmp_path):
    def planned(section, **overrides):
        (tmp_path / "sweep.yaml").write_text(f"{BASE}sweep: {{{section}}}\n")
        return plan_sweep(*read_sweep(tmp_path / "sweep.yaml", overrides))

    return planned


@pytest.fixture
def folder(tmp_path):
    return SweepFolder(str(tmp_path / "out"))


def test_a_grid_takes_dotted_and_nested_keys_with_every_seed(plan):
    grid = "{model.hidden: [[8], [8, 8]], env_args: {length: [2, 4]}}"
    sweep = plan(f"seeds: [3, 4], grid: {grid}", gamma=0.5)
    found = [
        (len(one["model"]["hidden"]), one["env_args"]["length"], one["seed"], one["gamma"])
        for one in (trial.settings for trial in sweep.trials)
    ]
    assert sorted(found) == [(a, b, c, 0.5) for a in (1, 2) for b in (2, 4) for c in (3, 4)]


def test_draws_stay_in_their_ranges_and_more_of_them_leave_the_first_alone(plan):
    ranges = (
        "random: {lr: {log_uniform: [1e-6, 1]}, gamma: {uniform: [0.999, 0.9999]}, "
        "epochs: {integers: [1, 2]}, model.hidden: {choice: [[4], [4, 4]]}}"
    )
    drawn = [trial.values for trial in plan(f"{ranges}, samples: 30").trials]
    assert [trial.values for trial in plan(f"{ranges}, samples: 5").trials] == drawn[:5]
    assert [trial.values for trial in plan(f"{ranges}, samples: 5", seed=1).trials] != drawn[:5]
    assert 8 < sum(one["lr"] < 1e-3 for one in drawn) < 22
    gammas = {one["gamma"] for one in drawn}
    assert len(gammas) > 20 and min(gammas) >= 0.999 and max(gammas) <= 0.9999
    assert {(one["epochs"], len(one["model.hidden"])) for one in drawn} == {
        (a, b) for a in (1, 2) for b in (1, 2)
    }


def test_the_metric_and_the_checks_follow_evaluation(plan):
    plain = plan(f"{LR}, early_stopping: true")
    evaluated = plan(f"{LR}, early_stopping: true", **{"eval.every_steps": 100})
    assert (plain.metric, plain.every_steps) == ("return_mean", 125)
    assert (evaluated.metric, evaluated.every_steps) == ("eval_return_mean", 200)


@pytest.mark.parametrize(
    ("section", "overrides", "every_steps"),
    [
        (f"{LR}, population: {{size: 2}}", {}, 100),
        ("seeds: [0]", CURRICULUM, 1000),
        ("seeds: [0], early_stopping: true", CURRICULUM, 125),
        ("seeds: [0], early_stopping: true", {"eval.every_steps": 50, "eval.parallel": True}, 50),
    ],
)
def test_trials_are_evaluated_where_their_own_returns_do_not_compare(
    plan, section, overrides, every_steps
):
    sweep = plan(section, **overrides)
    evaluation = to_train(sweep, sweep.trials[0])["eval"]
    assert sweep.metric == "eval_return_mean" and evaluation["every_steps"] == every_steps
    assert not evaluation.get("parallel")


def finish(folder, trials, lines):
    for (name, trial), line in zip(trials.items(), lines, strict=True):
        folder.write_record(name, Record(trial.values, "done"))
        folder.write(f"{name}/metrics.jsonl", json.dumps(line).encode())


def test_a_high_return_in_an_early_stage_does_not_win(plan, folder):
    sweep = plan("grid: {lr: [0.1, 0.2, 0.3]}, metric: return_mean", **CURRICULUM)
    trials = manifest.claim(folder, sweep, "a")
    finish(folder, trials, [{"stage": s, "return_mean": x} for s, x in [(0, 9), (1, 2), (1, 3)]])
    assert [one.values["lr"] for one in report.ranked(folder, sweep, trials)] == [0.3, 0.2, 0.1]


@pytest.mark.parametrize(
    ("excesses", "order"),
    [([0, 0, 0, 0, 0, 0.5], [0.2, 0.1, 0.3]), ([1, 1, 3, 3, 2, 2], [0.1, 0.3, 0.2])],
)
def test_candidates_that_keep_the_limits_come_first(plan, folder, excesses, order):
    sweep = plan("seeds: [0, 1], grid: {lr: [0.1, 0.2, 0.3]}", constraints={"cost": 1})
    trials = manifest.claim(folder, sweep, "a")
    pairs = zip([1, 1, 2, 2, 9, 9], excesses, strict=True)
    finish(folder, trials, [{"eval_return_mean": x, "eval_limit_excess": e} for x, e in pairs])
    candidates = report.ranked(folder, sweep, trials)
    assert [one.values["lr"] for one in candidates] == order
    assert ("No candidate keeps the limits" in report.table(sweep, candidates)) == all(excesses)


@pytest.mark.parametrize(("mode", "best"), [("max", max), ("min", min)])
def test_so_they_do_while_they_train(mode, best):
    lines = [{"x": x, "limit_excess": excess} for x, excess in [(0, 0), (9, 1), (-9, 1), (0, 0.5)]]
    scores = [score_to_compare(line, "x", mode) for line in lines]
    assert best(scores) == 0 and best(scores[1:]) == scores[3]


def test_trials_under_other_limits_are_other_tasks(plan, folder):
    sweep = plan("grid: {constraints.cost: [1, 2]}")
    candidates = report.ranked(folder, sweep, manifest.claim(folder, sweep, "a"))
    assert [one.task for one in candidates] == [1, 2]
    with pytest.raises(rollick.UsageError, match="under different limits"):
        plan("grid: {constraints.cost: [1, 2]}, early_stopping: true")


@pytest.mark.parametrize("pinned", [False, True])
def test_each_task_is_ranked_apart(plan, folder, pinned):
    evaluation = {"eval.every_steps": 500} | ({"eval.env_args.length": 3} if pinned else {})
    sweep = plan("grid: {env_args.length: [2, 4], lr: [0.1, 0.2]}", **evaluation)
    trials = manifest.claim(folder, sweep, "a")
    scores = {(2, 0.1): 2, (2, 0.2): 1, (4, 0.1): 3, (4, 0.2): 4}
    lines = [{"eval_return_mean": scores[tuple(one.values.values())]} for one in trials.values()]
    finish(folder, trials, lines)
    names = report.write_best(folder, sweep, trials, report.ranked(folder, sweep, trials))
    best = [read_settings(Path(folder.place(name))) for name in names]
    found = [(one["env_args"]["length"], one["lr"]) for one in best]
    assert found == ([(4, 0.2)] if pinned else [(2, 0.1), (4, 0.2)])
    assert (folder.read("best.yaml") is not None) == pinned


@pytest.mark.parametrize(
    ("section", "overrides", "message"),
    [
        ("", {}, "needs a section such as"),
        ("seed: [0]", {}, "line 4: There is no setting `sweep.seed`. The nearest is `sweep.seeds`"),
        ("seeds: 3", {}, "it should be a list"),
        ("grid: {lr: 0.1}", {}, "`sweep.grid.lr` cannot be 0.1: list the values"),
        ("grid: {lr: [0.1, -1]}", {}, "with lr=-1: The setting `lr` cannot be -1"),
        ("grid: {learning_rate: [0.1]}", {}, "Did you mean `lr`?"),
        ("grid: {minibatch: [8, 9999]}", {"batch": 64}, "minibatch=9999: `minibatch` is larger"),
        ("grid: {algo: [ppo, sac], epochs: [1]}", {}, "`epochs` means nothing to sac"),
        ("grid: {seed: [0, 1]}", {}, "List the seeds in `sweep.seeds`"),
        ("grid: {lr: [0.1]}", {"lr": 1}, "Set `sweep.grid.lr` instead"),
        ("random: {lr: [0, 1]}", {}, "write one of {uniform"),
        ("random: {lr: {log_uniform: [0, 1]}}", {}, "must be above 0"),
        ("random: {lr: {uniform: [2, 1]}}", {}, "must be below the second"),
        (f"{LR}, samples: 9000, seeds: [0, 1]", {}, "18,000 trials"),
        ("seeds: [0], metric: eval_return_mean", {}, "needs `eval.every_steps`"),
        (f"{LR}, early_stopping: {{after_steps: 150}}", {"eval.every_steps": 100}, "a multiple"),
        (f"{LR}, population: true, seeds: [0]", {}, "`sweep.seeds` does not go with"),
        (f"{LR}, population: true, grid: {{lr: [1]}}", {}, "not within `sweep.random.lr`"),
        ("random: {model.hidden: {choice: [[4], [8]]}}, population: true", {}, "cannot vary"),
        (f"{LR}, population: {{size: 2}}, metric: return_mean", {}, "would miss longer episodes"),
        ("seeds: [0], early_stopping: true, metric: return_mean", CURRICULUM, "its own stage"),
        ("grid: {env_args.length: [2, 4]}, early_stopping: true", {}, "different environments"),
        (
            "grid: {env_args.length: [2]}, random: {env_args.length: {integers: [2, 4]}}, "
            "population: {size: 2}",
            {},
            "different environments",
        ),
    ],
)
def test_mistakes_are_named(plan, section, overrides, message):
    with pytest.raises(rollick.UsageError, match=re.escape(message)):
        plan(section, **overrides)


def test_a_sweep_that_has_begun_may_only_grow(plan, folder):
    first = manifest.claim(folder, plan("grid: {lr: [0.1, 0.2]}"), "a")
    folder.write_record("trial-001", Record(first["trial-001"].values))
    grown = manifest.claim(folder, plan("seeds: [1, 0], grid: {lr: [0.3, 0.2]}"), "b")
    assert len(grown) == 4 and (grown["trial-001"].values, grown["trial-001"].seed) == (
        {"lr": 0.2},
        0,
    )
    with pytest.raises(rollick.UsageError, match=r"trial-001, with lr=0\.2, seed=0"):
        manifest.claim(folder, plan("grid: {lr: [0.1]}"), "c")
    with pytest.raises(rollick.UsageError, match="`steps` is 1000, and now it is 5"):
        manifest.claim(folder, plan("grid: {lr: [0.2]}", steps=5), "d")
    assert manifest.is_shared(folder, "b") and not manifest.is_shared(folder, "a")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sweep.json", b"{", "is damaged"),
        ("sweep.json", b'{"version": 3}', "newer Rollick"),
        ("best.yaml", b"mine", "holds best.yaml, and no sweep"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(plan, folder, name, content, message):
    folder.write(name, content)
    with pytest.raises(rollick.UsageError, match=message):
        manifest.claim(folder, plan("seeds: [0]"), "a")
    assert folder.read(name) == content


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_sweep_continues(folder, monkeypatch, version):
    monkeypatch.chdir(ROOT)
    shutil.copytree(f"tests/data/sweep-{version}", folder.out)
    given = read_sweep(Path(folder.place("sweep.yaml")), {"steps": 100_000})
    sweep = plan_sweep(*given, manifest.begun_in(folder))
    first = manifest.claim(folder, sweep, "a")["trial-000"]
    assert folder.record("trial-000") == Record(first.values, "done") and first.seed == 0
    assert manifest.begun_in(folder) == version


def test_a_sweep_that_began_in_version_1_keeps_its_metric(tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(f"{BASE}sweep: {{{LR}, population: {{size: 2}}}}")
    assert plan_sweep(*read_sweep(file, {}), begun_in=1).metric == "return_mean"


@pytest.mark.parametrize(("mode", "best"), [("max", 0.2), ("min", 0.1)])
def test_neither_a_lucky_seed_nor_an_incomplete_candidate_wins(plan, folder, tmp_path, mode, best):
    sweep = plan(f"seeds: [0, 1], grid: {{lr: [0.1, 0.2, 0.3]}}, mode: {mode}")
    trials = manifest.claim(folder, sweep, "a")
    for name, score in zip(trials, [9, 0, 5, 6, 99, 99], strict=True):
        status = "failed" if name == "trial-005" else "done"
        folder.write_record(name, Record(trials[name].values, status))
        folder.write(f"{name}/metrics.jsonl", json.dumps({"return_mean": score}).encode())
    report.write_best(folder, sweep, trials, report.ranked(folder, sweep, trials))
    assert read_settings(tmp_path / "out/best.yaml")["lr"] == best


def test_a_member_takes_over_a_run_that_is_behind_its_own(folder, tmp_path):
    donor, member = tmp_path / "out/donor", tmp_path / "out/member"
    steps = train(donor, "ppo", f"{ENVS}:Counter", steps=50).metrics["steps"]
    ahead = train(member, "ppo", f"{ENVS}:Counter", steps=200, seed=1).metrics["steps"]
    own = (member / "metrics.jsonl").read_text()
    folder.write_record("donor", Record({}, "done", history=[{"steps": 0}]))
    assert take_over(folder, "donor", "member", []) == (ahead, [])
    folder.write_record("donor", Record({}, history=[{"steps": 0}]))
    assert take_over(folder, "donor", "member", []) == (steps, [{"steps": 0}])
    assert checkpoints.listed(member)[0].read_bytes() == checkpoints.listed(donor)[0].read_bytes()
    assert metrics(member) == metrics(donor)
    assert (member / "metrics.superseded.jsonl").read_text() == own
