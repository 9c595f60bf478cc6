"""What a sweep settles before Ray starts, and how it ranks. Nothing here starts Ray."""

import json
import re
import shutil

import pytest

import rollick
from rollick.config.files import read_settings
from rollick.store import checkpoints
from rollick.sweep import manifest, report
from rollick.sweep.folder import Record, SweepFolder
from rollick.sweep.population import take_over
from rollick.sweep.schema import read_sweep
from rollick.sweep.trials import plan_sweep
from tests.helpers import ENVS, ROOT, metrics, train

BASE = f"algo: ppo\nenv: {ENVS}:Counter\nsteps: 1000\n"
LR = "random: {lr: {log_uniform: [1e-5, 1e-2]}}"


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


def test_a_population_warns_of_rounds_that_cut_episodes(plan, caplog):
    plan(f"{LR}, population: {{size: 2}}", steps=10**7)
    assert "is reset after a round" not in caplog.text
    plan(f"{LR}, population: {{size: 2}}", envs_per_worker=4)
    assert "about 25 of its steps" in caplog.text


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
        ("sweep.json", b'{"version": 2}', "newer Rollick"),
        ("best.yaml", b"mine", "holds best.yaml, and no sweep"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(plan, folder, name, content, message):
    folder.write(name, content)
    with pytest.raises(rollick.UsageError, match=message):
        manifest.claim(folder, plan("seeds: [0]"), "a")
    assert folder.read(name) == content


def test_a_stored_sweep_of_version_1_continues(folder, monkeypatch):
    monkeypatch.chdir(ROOT)
    shutil.copytree("tests/data/sweep-1", folder.out)
    sweep = plan_sweep(*read_sweep(ROOT / "tests/data/sweep-1/sweep.yaml", {"steps": 100_000}))
    first = manifest.claim(folder, sweep, "a")["trial-000"]
    assert folder.record("trial-000") == Record(first.values, "done") and first.seed == 0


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
