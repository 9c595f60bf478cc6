"""The run folder: what is written, what opens again, and what continues."""

import json
import shutil
from functools import partial

import gymnasium
import msgpack
import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollick
from rollick import UsageError
from rollick.store import checkpoints, msgpack_files, records
from rollick.store import folder as run_folder
from tests.envs import Strict
from tests.helpers import ENVS, assert_same, metrics, small

STRICT = f"{ENVS}:Strict"


def train(out, algo="ppo", steps=200, env=STRICT, **settings):
    values = small(algo, **{"checkpoint_every_steps": 50} | settings)
    return rollick.train(algo, env, steps=steps, workers=0, out=out, settings=values)


def weights(out):
    return checkpoints.latest(out).learner["model"]


def test_the_folder_holds_settings_metrics_events_and_the_newest_checkpoints(tmp_path):
    last = train(tmp_path, steps=400).metrics
    lines = metrics(tmp_path)
    assert lines[-1] == last and last["steps"] >= 400 and last["episodes"] > 0
    promised = {"steps", "updates", "time_s", "episodes", "return_mean", "workers", "policy_lag"}
    assert all(promised <= line.keys() for line in lines)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("episodes")
    assert [(e.step, e.value) for e in events] == [(m["steps"], m["episodes"]) for m in lines]
    assert len(checkpoints.listed(tmp_path)) == checkpoints.KEPT
    assert checkpoints.latest(tmp_path).learner["steps"] == last["steps"]


@pytest.mark.parametrize("algo", ["ppo", "qmix", "sac"])
def test_the_stored_settings_repeat_the_run_and_another_seed_does_not(algo, tmp_path):
    train(tmp_path / "a", algo)
    config = yaml.safe_load((tmp_path / "a/config.yaml").read_text())
    assert "out" not in config
    rollick.train(settings=config, out=tmp_path / "b")
    assert_same(weights(tmp_path / "a"), weights(tmp_path / "b"))
    rollick.train(settings=config, seed=1, out=tmp_path / "c")
    with pytest.raises(AssertionError):
        assert_same(weights(tmp_path / "a"), weights(tmp_path / "c"))


def test_a_folder_that_holds_a_run_is_refused_and_untouched(tmp_path):
    train(tmp_path)
    before = metrics(tmp_path)
    with pytest.raises(UsageError, match="already holds a run"):
        train(tmp_path)
    with run_folder.locked(tmp_path), pytest.raises(UsageError, match="Another process"):
        rollick.resume(tmp_path, steps=1000)
    assert metrics(tmp_path) == before


def test_a_moved_run_resumes_its_schedules_and_writes_nothing_to_the_old_place(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new place"
    values = small("ppo", lr=0.01, checkpoint_every_steps=200)
    stop = lambda line: line["steps"] >= 200  # noqa: E731
    half = rollick.train(
        "ppo", STRICT, steps=400, workers=0, out=old, settings=values, callback=stop
    ).metrics
    seen = checkpoints.latest(old).learner["model"]
    shutil.move(old, new)
    lines = []
    rollick.resume(new, settings={"checkpoint_every_steps": 10}, callback=lines.append)
    assert 200 <= half["steps"] < lines[0]["steps"] < 260 and not old.exists()
    assert lines[0]["lr"] == pytest.approx(0.01 * (1 - lines[0]["steps"] / 400))
    assert all(lines[0][key] >= half[key] for key in ("updates", "episodes", "time_s"))
    (count,) = [name for name in seen if name.endswith("normalizer.count")]
    assert (seen[count], weights(new)[count]) == (half["steps"], lines[-1]["steps"])
    assert rollick.evaluate(new, 2)["episodes"] == 2


def test_resume_passes_over_a_damaged_checkpoint_and_sets_newer_metrics_aside(tmp_path, caplog):
    train(tmp_path)
    newest, older, _ = checkpoints.listed(tmp_path)
    newest.write_bytes(newest.read_bytes()[:-10])
    (tmp_path / "checkpoints/step-9.msgpack.partial").write_bytes(b"half")
    lost = metrics(tmp_path)[-1]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 9')
    rollick.resume(tmp_path, steps=300)
    assert f"Using {older.name}" in caplog.text and "did not finish" in caplog.text
    steps = [line["steps"] for line in metrics(tmp_path)]
    assert steps == sorted(steps) and lost not in metrics(tmp_path)
    assert json.dumps(lost) in (tmp_path / "metrics.superseded.jsonl").read_text()


@pytest.mark.parametrize("saved", [False, True, None])
def test_replay_is_saved_or_refilled_before_learning(saved, tmp_path, caplog):
    before = train(tmp_path, "apex", save_replay=saved, warmup=100).metrics
    after = rollick.resume(tmp_path, steps=before["steps"] + 40).metrics
    assert (after["updates"] > before["updates"]) == (saved is not False)
    assert ("was not saved, so it is refilled" in caplog.text) == (saved is False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"model.hidden": [4]}}, "`hidden` cannot change"),
        ({"env": partial(Strict, "box")}, "is not like the environment that this run learned in"),
    ],
)
def test_resume_refuses_another_network_or_other_spaces(change, message, tmp_path):
    train(tmp_path)
    with pytest.raises(UsageError, match=message):
        rollick.resume(tmp_path, steps=400, **change)


def test_resume_refuses_a_layout_that_reads_images_in_another_way(tmp_path):
    train(tmp_path, steps=20, env="tests.rollick.store.test_folder:pictures")
    rollick.resume(tmp_path, steps=20, settings={"model.image_layout": "channels_last"})
    with pytest.raises(UsageError, match="`image_layout` cannot change"):
        rollick.resume(tmp_path, steps=20, settings={"model.image_layout": "channels_first"})


def pictures():
    space = gymnasium.spaces.Box(0, 255, (7, 7, 3), np.uint8)
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda _: space.sample(), space)


def test_a_run_of_a_lambda_asks_for_its_environment(tmp_path):
    train(tmp_path, env=lambda: Strict())
    with pytest.raises(UsageError, match="Pass it again: --env"):
        rollick.evaluate(tmp_path)
    assert rollick.evaluate(tmp_path, 3, env=STRICT)["episodes"] == 3


def test_any_damage_to_a_checkpoint_gets_a_message(tmp_path):
    train(tmp_path, steps=20)
    (path,) = checkpoints.listed(tmp_path)
    path.with_name(checkpoints.BEST).unlink()
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for at in [*range(60), *rng.integers(len(whole), size=100)]:
        flipped = whole[:at] + bytes([whole[at] ^ rng.integers(1, 256)]) + whole[at + 1 :]
        for damaged in (whole[:at], flipped):
            path.write_bytes(damaged)
            with pytest.raises(UsageError, match=r"is damaged|format version"):
                rollick.load(tmp_path)


def test_an_unknown_format_version_is_refused(tmp_path):
    train(tmp_path)
    path = checkpoints.listed(tmp_path)[0]
    path.write_bytes(msgpack.packb(msgpack.unpackb(path.read_bytes()) | {"version": 99}))
    with pytest.raises(UsageError, match=r"format version 99.*Upgrade Rollick"):
        rollick.load(tmp_path)


def test_an_array_of_objects_is_never_read(tmp_path):
    pointer = msgpack.ExtType(records.ARRAY, msgpack.packb(["|O", [1], b"\1" * 8]))
    msgpack_files.save(tmp_path / "file", "checkpoint", 1, {"settings": pointer})
    with pytest.raises(UsageError, match="is damaged"):
        rollick.load(tmp_path / "file")
