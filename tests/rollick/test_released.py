"""Stored runs of every format version. They open, act as they did, and resume."""

import json
import lzma
import shutil

import numpy as np
import pytest

import rollick
from rollick.loading.stored_run import open_to_resume
from rollick.store.msgpack_files import load_with_version
from tests.data import samples
from tests.helpers import ROOT, metrics

SAMPLES = {path.name: path for path in sorted(ROOT.glob("tests/data/run-*/*"))}
# One for each algorithm of the release that wrote format 2, and what came after it.
ANSWERED = [name for name, path in SAMPLES.items() if (path / "answers.json").exists()]


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run = shutil.copytree(SAMPLES[name], tmp_path / name)
    # Large weights were replaced by a repeating pattern, which packs well, before the run answered.
    for packed in run.glob("checkpoints/*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
    return run


def assert_same_answers(run, only_actions=False):
    stored = json.loads((run / "answers.json").read_text())
    env = stored["env"] and rollick.make_env(stored["env"], **stored["env_args"])
    agent = rollick.load(run)
    if stored.get("sampled"):  # then its likeliest actions were recorded
        assert not agent.greedy
        agent.greedy = True
    found = samples.answers(agent, env, stored["answers"])
    for method in ["act"] if only_actions else found:
        expected = stored["answers"][method]
        if isinstance(expected[0][0], str):
            assert found[method] == expected
        else:
            np.testing.assert_allclose(found[method], expected, 1e-3, 1e-4, err_msg=method)


@pytest.mark.parametrize("name", ANSWERED)
def test_a_stored_run_of_each_algorithm_answers_as_it_did(run):
    assert_same_answers(run)
    if (run / "evaluation.json").exists():
        expected = json.loads((run / "evaluation.json").read_text())["return_mean"]
        assert rollick.evaluate(run, 20)["return_mean"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ANSWERED)
def test_a_stored_run_of_each_algorithm_resumes_as_the_same_policy(name, run):
    """With nothing to move the weights or the statistics, the new checkpoint answers as the old."""
    before = metrics(run)[-1]
    still = {"lr": 1e-12, "observation_statistics": "freeze"}
    more = 1 if name == "pqn-sample" else 50  # its network is large
    last = rollick.resume(run, steps=before["steps"] + more, settings=still).metrics
    assert last["updates"] > before["updates"] and last["skipped_updates"] == 0
    # Their values follow the data whatever `lr` is: by centring, a unit, batch norm and a horizon.
    moving = "mappo-sample", "rainbow-sample", "xqc-sample", "horizon"
    assert_same_answers(run, only_actions=name in moving)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ANSWERED])
def test_a_stored_run_scores_as_it_did_and_resumes(run):
    expected = json.loads((run / "evaluation.json").read_text())
    found = rollick.evaluate(run, 20, trust=True)
    assert found["return_mean"] == pytest.approx(expected["return_mean"])
    before = metrics(run)
    last = rollick.resume(run, steps=before[-1]["steps"] + 50).metrics
    assert last["updates"] > before[-1]["updates"] and last["skipped_updates"] == 0
    assert metrics(run)[: len(before)] == before


@pytest.mark.parametrize(
    ("name", "version"),
    [("memory", 1), ("sac", 1), ("tagged", 2)]
    + [(f"{algo}-sample", 2) for algo in ("dqn", "apex", "r2d2", "rainbow")],
)
def test_a_stored_replay_is_learned_from_without_a_new_warmup(run, version):
    assert load_with_version(run / "checkpoints/replay.msgpack", "replay", 99)[0] == version
    before = metrics(run)[-1]
    last = rollick.resume(
        run, steps=before["steps"] + 1, settings={"warmup": 90}, trust=True
    ).metrics
    assert last["updates"] > before["updates"]


@pytest.mark.parametrize(("name", "normalized"), [("ppo", True), ("sac", False), ("qmix", False)])
def test_a_setting_that_a_stored_run_lacks_takes_the_released_behaviour(run, normalized, caplog):
    assert open_to_resume(run, None, {})[0].normalize_rewards is normalized
    assert not caplog.text


@pytest.mark.parametrize("name", [f"{algo}-sample" for algo in ("appo", "impala", "a2c", "a3c")])
def test_a_stored_run_keeps_popart(run):
    assert open_to_resume(run, None, {}, trust=True)[0].popart


@pytest.mark.parametrize("name", ["memory", "streams", "self-play", "images", "board", "sets"])
def test_a_stored_run_gives_the_values_and_logits_that_it_did(name, run):
    agent = rollick.load(run)
    env = rollick.make_env(rollick.store.checkpoints.latest(run).settings["env"])
    for seed, (value, logits) in enumerate(json.loads((run / "outputs.json").read_text())):
        if name == "self-play":
            env.reset(seed=seed)
            env.step(seed)
            obs = {env.agent_selection: env.observe(env.agent_selection)}
            (found_value,), (found,) = agent.value(obs).values(), agent.logits(obs).values()
        else:
            obs, _ = env.reset(seed=seed)
            found_value, found = agent.value(obs), agent.logits(obs)
        assert found_value == pytest.approx(value, abs=1e-4)
        np.testing.assert_allclose(np.nan_to_num(found, neginf=-99), logits, atol=1e-4)
