"""ML-Agents' trainer files, as the settings that they come to."""

import math
import textwrap

import numpy as np
import pytest
from gymnasium import spaces

from policies.config import Weights
from policies.errors import UsageError
from policies.spaces import read_spec
from policies.spec import Batching, EnvSpec
from rollick.algorithms import resolve
from rollick.algorithms.groups import settings_of
from rollick.config import yaml_text
from rollick.store import checkpoints
from rollick.training.learner_builder import _opponent_pool
from tests.helpers import cli, metrics

VECTOR, CAMERA = spaces.Box(-1, 1, (4,)), spaces.Box(0, 255, (3, 40, 40), "uint8")
BUILD = {
    "Walker": (VECTOR, spaces.Box(-1, 1, (3,))),
    "Picker": (VECTOR, spaces.MultiDiscrete([2, 3])),
    "Watcher": (CAMERA, spaces.Discrete(2)),
}
SHOP = __file__.replace("config/test_ml_agents.py", "training/test_groups.py:Shop")


def translated(text, *names, env="unity:game", scene=(), **own):
    """For a build with eight agents of each behaviour."""
    groups = {name: read_spec((f"{name}_0",), *BUILD[name]) for name in names or ["Walker"]}
    env_spec = EnvSpec("parallel", groups, batched=Batching(8, True), **dict(scene))
    _, _, translation = resolve.check_layers([yaml_text.parse(textwrap.dedent(text), ""), own], env)
    checked = resolve.check(translation.for_build(env_spec))
    return resolve.resolve(checked, env_spec, atari=False, is_vector=False)


def assert_has(settings, **wanted):
    found = {}
    for key in wanted:
        found[key] = settings
        for name in key.split("__"):
            found[key] = getattr(found[key], name)
    assert found == {k: pytest.approx(x) if type(x) is float else x for k, x in wanted.items()}


def test_keys_left_out_have_the_defaults_of_ml_agents():
    ppo = translated("behaviors: {Walker: {}}")
    assert_has(ppo, algo="ppo", steps=500_000, lr=3e-4, lr_schedule="linear", gamma=0.99, lam=0.95)
    assert_has(ppo, batch_decisions=10_240, minibatch=1024, epochs=3, unroll=64, overlap=False)
    assert_has(ppo, clip=0.2, clip_final=0.5, entropy_weight=5e-3, entropy_final=2e-3)
    assert_has(ppo, model__hidden=(128, 128), normalize_observations=False, std_start=1 / 3)
    sac = translated("behaviors: {Walker: {trainer_type: sac}}")
    assert_has(sac, minibatch=128, replay_size=50_000, lr_schedule="constant", warmup=0, tau=0.005)
    assert_has(sac, updates_per_step=1.0, entropy_weight=1.0, normalize_rewards=False, n_step=1)


@pytest.mark.parametrize(
    ("behaviour", "own", "workers"),
    [
        ("{}", {}, 0),
        ("{threaded: true}", {}, 1),
        ("{trainer_type: sac}", {}, 1),
        ("{}", {"workers": 1}, 1),
        ("{}", {"address": "auto"}, 1),
        ("{}", {"max_workers": 3}, 3),
    ],
)
def test_one_build_that_takes_turns_with_the_learner_needs_no_ray(
    behaviour, own, workers, monkeypatch
):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert translated(f"behaviors: {{Walker: {behaviour}}}", **own).workers == workers


def test_every_section_arrives():
    settings = translated(
        """
        behaviors:
          Picker:
            max_steps: 1.5e6
            time_horizon: 1000
            threaded: true
            hyperparameters: {batch_size: 64, buffer_size: 512, beta: 0.01, epsilon: 0.3,
                              learning_rate_schedule: constant}
            network_settings:
              {normalize: true, hidden_units: 32, num_layers: 3,
               memory: {sequence_length: 16, memory_size: 24}}
            reward_signals:
              curiosity: {strength: 0.02, gamma: 0.9, encoding_size: 48}
              gail: {demo_path: a.demo, gamma: 0.8, use_vail: true}
            behavioral_cloning: {demo_path: b.demo, strength: 0.5, steps: 1000}
        env_settings: {num_envs: 3, seed: 7, env_args: [--level, 02], timeout_wait: 9}
        engine_settings: {time_scale: 5, no_graphics: true}
        checkpoint_settings: {run_id: first}
        environment_parameters: {wind.speed: 9.810}
        """,
        "Picker",
    )
    assert_has(settings, steps=1_500_000, unroll=16, overlap=True, workers=3, seed=7, gamma=0.9)
    assert_has(settings, clip=0.3, clip_final=1.0, entropy_final=1.0, out="results/first")
    assert_has(settings, entropy_weight=0.02)  # for each of two branches
    assert_has(settings, model__memory="lstm", model__memory_size=12, model__hidden=(32, 32, 32))
    assert_has(settings.rewards, env__weight=0.0, curiosity__weight=0.02, gail__gamma=0.8)
    assert_has(settings.rewards, curiosity__hidden=(48, 48), gail__actions=False, gail__vail=True)
    assert_has(settings.bc, demos="b.demo", weight=0.5, steps=1000, minibatch=64, sequence=16)
    assert settings.env_args == {
        "time_scale": 5,
        "no_graphics": True,
        "arguments": ["--level", "02"],
        "timeout_s": 9,
        "parameters": {"wind.speed": 9.81},
    }


def test_a_buffer_is_cut_into_equal_rollouts_within_the_time_horizon():
    text = "behaviors: {Walker: {time_horizon: 100, hyperparameters: {buffer_size: 2400}}}"
    assert translated(text).unroll == 100
    assert translated(text, workers=2).unroll == 75
    assert translated(text, workers=6).unroll == 50


TWO = """
    default_settings:
      hyperparameters: {learning_rate: 0.001}
      max_steps: 1000
    behaviors:
      Walker:
        hyperparameters: {learning_rate: 0.002, learning_rate_schedule: constant}
        reward_signals: {rnd: {}}
        max_steps: 3000
      Absent: {trainer_type: sac, init_path: old.pt}
"""


def test_behaviours_keep_their_own_settings_over_the_defaults():
    settings = translated(TWO, "Walker", "Picker")
    walker, picker = (settings_of(settings, name) for name in ("Walker", "Picker"))
    assert_has(walker, lr=0.002, lr_schedule="constant", steps=3000, rewards__rnd__lr=1e-4)
    assert_has(walker, clip_final=0.5, rewards__env__weight=1.0)  # from the defaults, as there
    assert_has(picker, lr=0.001, lr_schedule="linear", steps=1000, rewards__rnd=None)
    assert settings.steps == 4000


@pytest.mark.parametrize("names", [("Walker", "Picker"), ("Picker", "Walker")])
def test_ppo_and_sac_each_get_what_they_would_get_alone(names):
    text = """
        behaviors:
          Walker: {trainer_type: sac, time_horizon: 9, hyperparameters: {buffer_init_steps: 70}}
          Picker: {time_horizon: 32}
        """
    both = translated(text, *names)
    assert_has(both, algo="ppo", unroll=32)
    for name in names:
        alone, beside = translated(text, name).to_dict(), settings_of(both, name).to_dict()
        differ = {key for key in alone | beside if alone[key] != beside[key]}
        assert differ <= {"unroll", "workers"}


def test_aliases_are_read_within_a_limit():
    text = (
        "behaviors:\n  Walker: &a {max_steps: 5, threaded: true}\n  Picker: {<<: *a, max_steps: 7}"
    )
    assert_has(translated(text, "Picker"), steps=7, overlap=True)
    doubling = "".join(f"\n  b{n + 1}: &b{n + 1} [*b{n}, *b{n}]" for n in range(40))
    for rest, message in (f"b0: &b0 x{doubling}", "over 20,000 values"), ("a: &a [*a]", "no whole"):
        with pytest.raises(UsageError, match=message):
            translated(f"behaviors:\n  {rest}")


def test_our_own_settings_win_for_every_behaviour():
    settings = translated(TWO, "Walker", "Picker", lr=0.5, steps="2k")
    for name in "Walker", "Picker":
        assert_has(settings_of(settings, name), lr=0.5, steps=2000)
    assert translated(TWO, **{"behaviors.Walker.max_steps": 9}).steps == 9


def test_the_environment_is_the_files_or_else_the_editor():
    for section, wanted in ({"env_path": "a/b"}, "unity:a/b"), ({}, "unity:editor"):
        assert (
            resolve.check_layers([{"default_settings": {}, "env_settings": section}])[1] == wanted
        )


def lessons(values, thresholds, **criteria):
    ends = [{"behavior": "Walker", "threshold": one, **criteria} for one in thresholds]
    pairs = zip(values, [*ends, None], strict=True)
    return {"curriculum": [{"name": "l", "value": v, "completion_criteria": e} for v, e in pairs]}


def test_each_parameters_lessons_are_a_track_of_stages():
    parameters = {"a": lessons([1, 2, 3], [0.2, 0.6]), "b": lessons([4, 5], [0.4]), "c": 7}
    parameters["d"] = lessons([8, 9], [0], behavior="Absent")
    settings = translated("default_settings: {}", environment_parameters=parameters)
    assert settings.env_args["parameters"] == {"c": 7, "d": 8}
    above = [{"return_mean": math.nextafter(one, 1)} for one in (0.2, 0.6, 0.4)]
    assert [(one.track, one.env_args["parameters"], one.until) for one in settings.curriculum] == [
        ("a", {"a": 1}, above[0]),
        ("a", {"a": 2}, above[1]),
        ("a", {"a": 3}, {}),
        ("b", {"b": 4}, above[2]),
        ("b", {"b": 5}, {}),
    ]


def test_a_lessons_reward_is_over_the_longest_lesson_of_its_behaviour():
    parameters = {"a": lessons([1, 2], [0.2], min_lesson_length=5, signal_smoothing=False)}
    parameters["b"] = lessons([1, 2], [0.4], min_lesson_length=300)
    parameters["c"] = lessons([1, 2], [0.4], behavior="Picker")
    settings = translated(TWO, "Walker", "Picker", environment_parameters=parameters)
    found = [(one.min_episodes, one.window, one.smoothing) for one in settings.curriculum[::2]]
    assert found == [(5, 300, False), (300, 300, True), (1, 1, True)]


def test_self_play_keeps_its_pool_and_its_share_of_the_latest_policy():
    section = "{save_steps: 500, window: 4, swap_steps: 10, play_against_latest_model_ratio: 0.8}"
    settings = translated(f"default_settings: {{self_play: {section}}}")
    assert_has(settings, self_play=True, self_play_every_steps=500, eval__every_steps=None)
    pool = _opponent_pool(settings, lambda: Weights(0, 0, np.zeros(1)))
    drawn = [
        pool.with_opponent(Weights(step, step, np.full(1, step))).opponent.vector.item()
        for step in range(0, 10_000, 5)
    ]
    is_latest = np.array(drawn) == np.arange(0, 10_000, 5)
    assert is_latest.mean() == pytest.approx(0.8, abs=0.04)
    assert (is_latest[::2] != is_latest[1::2]).mean() < 0.02  # one draw holds for ten steps
    assert [one.vector.item() for one in pool.pool] == [0, 8000, 8500, 9000, 9500]


def test_the_sides_of_a_game_learn_in_turn_and_each_from_a_buffer_of_its_own():
    text = "default_settings: {trainer_type: poca, self_play: {save_steps: 30, team_change: %s}}"
    apart, mixed = {0: ("Walker",), 1: ("Picker",)}, dict.fromkeys((0, 1), ("Walker", "Picker"))
    settings = translated(text % 70, "Walker", "Picker", scene={"sides": apart})
    assert_has(settings, self_play_side_steps=70, batch_decisions=10_240, minibatch=1024)
    settings = translated(text % "null", "Walker", "Picker", scene={"sides": mixed})
    assert_has(settings, self_play_side_steps=150, batch_decisions=20_480, minibatch=2048)


def test_a_hypernetwork_is_refused_only_where_it_is_asked_for_and_has_a_goal():
    text = "default_settings: {network_settings: {goal_conditioning_type: %s}}"
    translated(text % "hyper", scene={"goals": ("Picker",)})
    translated(text % "none", scene={"goals": ("Walker",)})
    translated("{default_settings: {}, behaviors: {Walker: {}}}", scene={"goals": ("Walker",)})
    with pytest.raises(UsageError, match=r"honour `default_settings.*goal_conditioning_type`"):
        translated(text % "hyper", scene={"goals": ("Walker",)})


def test_time_horizons_may_differ_where_the_buffer_fills_first():
    text = "behaviors: {Walker: {time_horizon: 1280}, Picker: {time_horizon: 5000}}"
    assert translated(text, "Walker", "Picker").unroll == 10_240 / 8


def test_progress_is_a_share_of_the_behaviours_own_steps():
    parameters = {"a": lessons([1, 2], [0.25], measure="progress", min_lesson_length=300)}
    for names, metric in (["Walker"], "steps"), (["Picker", "Walker"], "Walker/steps"):
        stage = translated(TWO, *names, environment_parameters=parameters).curriculum[0]
        assert (stage.until[metric], stage.min_episodes) == (751, 300)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{hyperparameters: {lamda: 1}}", "Watcher.hyperparameters.lamda`.*`lambd`"),
        ("{hyperparameters: {tau: 0.1}}", "no key `behaviors.Watcher.hyperparameters.tau`"),
        ("{network_settings: {memory: {memory_size: 3}}}", "memory.memory_size` cannot be 3"),
        ("{reward_signals: {gail: {}}}", "gail.demo_path` is missing"),
        ("{trainer_type: dqn}", "trainer_type` cannot be 'dqn'"),
        ("{init_path: a.pt}", "honour `behaviors.Watcher.init_path`"),
        ("{hyperparameters: {shared_critic: true}}", "honour .*shared_critic"),
        ("{hyperparameters: {epsilon: 0.05}}", "honour .*epsilon_schedule"),
        ("{network_settings: {vis_encode_type: resnet}}", "honour .*vis_encode_type"),
        ("{network_settings: {deterministic: true}}", "honour .*deterministic"),
        ("{behavioral_cloning: {demo_path: a, samples_per_update: 9}}", "honour .*samples_per"),
        ("{time_horizon: 5}", "Watcher.time_horizon` is 5, and Walker has 64"),
        ("{trainer_type: poca}", "Watcher.trainer_type` is poca, and Walker has ppo"),
        ("{self_play: {team_change: 9}}", "honour .*team_change"),
        ("{self_play: {}}", "Watcher.self_play` is True"),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(section, message):
    with pytest.raises(UsageError, match=message):
        translated(f"behaviors: {{Walker: {{}}, Watcher: {section}}}", "Walker", "Watcher")


def test_the_behaviours_of_poca_stop_together():
    text = "{default_settings: {trainer_type: poca}, behaviors: {Picker: {max_steps: 5}}}"
    assert translated(text, "Walker", "Picker", steps=9).steps == 9
    with pytest.raises(UsageError, match=r"Picker.max_steps` is 5, and Walker has 500000"):
        translated(text, "Walker", "Picker")


def test_a_behaviour_needs_settings():
    with pytest.raises(
        UsageError, match="has the behaviour Picker, and the trainer file only Walk"
    ):
        translated("behaviors: {Walker: {}}", "Picker")


def test_the_command_trains_from_a_file_and_names_the_line_of_a_refusal(tmp_path):
    file, out = tmp_path / "trainer.yaml", tmp_path / "run"
    text = """
        default_settings:
          hyperparameters: {batch_size: 8, buffer_size: 16, num_epoch: 1}
          time_horizon: 6
        behaviors:
          group_0: {max_steps: 32}
          group_1:
            max_steps: 32
            network_settings: {hidden_units: 9, deterministic: true}
        """
    file.write_text(textwrap.dedent(text))
    command = "train", file, "--env", SHOP, "--workers", 0, "--out", out, "--resume"
    assert "trainer.yaml, line 9: Rollick cannot honour" in cli(*command).stderr
    file.write_text(textwrap.dedent(text).replace("true", "false"))
    assert cli(*command).returncode == 0
    learner = checkpoints.latest(out).learner
    assert learner["model"]["policy.group_1.head.last.weight"].shape == (3, 9)
    assert [own["updates"] for own in learner["groups"].values()] == [4, 4]
    assert cli(*command, "--set", "behaviors.group_1.max_steps=48").returncode == 0
    assert metrics(out)[-1]["group_1/steps"] == 48
