"""Demonstrations: making them, refusing them, and cloning them."""

import tracemalloc
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe

import rollick
from examples.vault import Vault
from rollick import UsageError
from rollick.demos import file, fitting
from rollick.store import checkpoints, msgpack_files
from tests.envs import ACTIONS, Counter, Crowd, Relay, Strict, Turns
from tests.helpers import ENVS, ROOT, assert_same, cli, demonstrate, metrics, train

SEEN = [[-1, 0, 0], [1, 0, 0]]


def write(path, env, observations, actions, **more):
    with rollick.DemoWriter(path, env) as writer:
        writer.add_episode(observations, actions, **more)
    return str(path)


def test_record_writes_whole_episodes_with_their_final_observation(tmp_path):
    train(tmp_path, "ppo", f"{ENVS}:Counter", env_args={"ending": "truncated"})
    done = cli("record", tmp_path, "--episodes", 30, "--out", tmp_path / "new folder/demos")
    assert "Return 3 " in done.stdout
    _, tracks = file.read(tmp_path / "new folder/demos")
    assert len(tracks) == 30 and not any(track.terminated for track in tracks)
    assert all(next(iter(t.obs.values())).ravel().tolist() == [0, 1, 2, 3] for t in tracks)
    with pytest.raises(UsageError, match="exists already"):
        rollick.record(tmp_path, 1, tmp_path / "new folder/demos")


@pytest.mark.parametrize(
    ("env", "rewards"),
    [(Relay, {"early": [0, 5], "late": [1, 1]}), (Turns, {"a": [0, 3, 0, 6, 0], "b": [9, 7]})],
)
def test_each_agent_gets_its_own_decisions_and_rewards(env, rewards, tmp_path):
    demonstrate(tmp_path, env, episodes=1)
    _, tracks = file.read(tmp_path / "demos.msgpack")
    assert {track.agent: track.reward.tolist() for track in tracks} == rewards


@pytest.mark.parametrize(
    ("action", "memory"), list(zip(ACTIONS, ["none", "lstm", "gru", "none", "gru"], strict=True))
)
def test_bc_with_every_action_masks_memory_and_agents(action, memory, tmp_path):
    agents = Strict if (memory == "gru") == (action in ("box", "binary")) else Crowd
    env = partial(agents, action, "info", "nested")
    demos = demonstrate(tmp_path, env)
    last = train(tmp_path / "run", "bc", env, 45, bc__demos=demos, model__memory=memory).metrics
    assert last["updates"] > 0 and last["skipped_updates"] == 0 and last["bc_loss"] < 100


def test_bc_clones_a_turn_based_game(tmp_path):
    last = train(tmp_path / "run", "bc", tictactoe, bc__demos=demonstrate(tmp_path, tictactoe))
    assert 0 < last.metrics["bc_loss"] < np.log(9)


@pytest.mark.parametrize(
    ("algo", "action", "shown"),
    [
        *[(algo, "discrete", [1, -1]) for algo in ("bc", "ppo", "dqn", "sac")],
        *[(algo, "box", [[3, 10], [8, 2]]) for algo in ("bc", "ppo", "sac")],
    ],
)
def test_two_demonstrated_steps_are_cloned_alone_or_beside_a_loss(algo, action, shown, tmp_path):
    env = partial(Strict, action)
    settings = {"bc.demos": write(tmp_path / "demos", env, SEEN, shown), "lr": 0.01}
    if algo != "bc":
        settings |= {"bc.weight": 10, "bc.steps": 10**9}
    train(tmp_path, algo, env, 2000, **settings)
    np.testing.assert_allclose(rollick.load(tmp_path).act_batch(SEEN)[0], shown, atol=0.3)


def test_cloning_fits_the_likelihood_so_two_answers_are_both_kept(tmp_path):
    demos = write(tmp_path / "demos", Strict, [SEEN[0]] * 4, [1, 1, 1, -1])
    train(tmp_path, "bc", Strict, 3000, bc__demos=demos, lr=0.03, minibatch=256)
    odds = np.exp(rollick.load(tmp_path).logits(SEEN[0]))
    np.testing.assert_allclose(odds / odds.sum(), [0.25, 0, 0.75], atol=0.03)


def test_the_cloning_weight_falls_with_the_global_step(tmp_path):
    settings = {"bc": {"demos": demonstrate(tmp_path, Strict), "weight": 2, "steps": 200}}
    train(tmp_path / "run", "ppo", Strict, 300, checkpoint_every_steps=50, **settings)
    for line in metrics(tmp_path / "run"):
        assert line["bc_weight"] == pytest.approx(max(2 - line["steps"] / 100, 0))


def test_a_script_teaches_a_task_that_needs_memory_masks_and_hybrid_actions(tmp_path):
    env = Vault()
    with rollick.DemoWriter(tmp_path / "demos", Vault) as writer:
        for seed in range(60):
            (obs, info), steps = env.reset(seed=seed), []
            for _ in range(3):
                door = 2 * env.prize + int(info["action_mask"][1])
                action = {"door": door, "dial": obs["combination"]}
                steps.append((obs, action, info["action_mask"]))
                obs, _, _, _, info = env.step(action)
            observations, actions, masks = zip(*steps, strict=True)
            writer.add_episode(observations, actions, masks=masks)
    settings = {"bc.demos": str(tmp_path / "demos"), "model.memory": "gru", "bc.sequence": 6}
    settings["threads"] = 1
    rollick.train("bc", Vault, steps=1200, workers=0, out=tmp_path, settings=settings)
    assert rollick.evaluate(tmp_path, 100)["return_mean"] > 0.9


@pytest.mark.parametrize("algo", ["ppo", "appo", "sac", "dqn"])
def test_a_run_starts_from_a_cloned_policy_and_its_network(algo, tmp_path):
    demos = write(tmp_path / "demos", Strict, SEEN, [1, -1])
    train(tmp_path / "a", "bc", Strict, 500, bc__demos=demos, lr=0.01, model__hidden=[7])
    settings = {"start_from": str(tmp_path / "a"), "lr": 1e-9}
    rollick.train(algo, Strict, steps=1, workers=0, out=tmp_path / "b", settings=settings)
    was, now = (checkpoints.latest(tmp_path / name).learner["model"] for name in "ab")
    assert all(np.allclose(was[k], now[k], atol=1e-6) for k in was if "normalizer" not in k)
    assert rollick.load(tmp_path / "b").act_batch(SEEN)[0] == [1, -1]


def test_a_policy_whose_outputs_mean_something_else_is_no_start(tmp_path):
    env = partial(Strict, "box")
    train(tmp_path / "a", "ppo", env)
    with pytest.raises(UsageError, match=r"sac cannot start from this policy.*rollick record"):
        train(tmp_path / "b", "sac", env, start_from=str(tmp_path / "a"))
    with pytest.raises(UsageError, match="is not like the environment"):
        train(tmp_path / "b", "ppo", Strict, start_from=str(tmp_path / "a"))


def test_the_writer_keeps_its_episodes_after_an_exception(tmp_path):
    with pytest.raises(KeyboardInterrupt), rollick.DemoWriter(tmp_path / "demos", Strict) as writer:
        writer.add_episode(SEEN, [0, 1])
        raise KeyboardInterrupt
    assert file.read(tmp_path / "demos")[1][0].discrete.tolist() == [[1], [2]]


def test_a_killed_recording_keeps_its_whole_episodes_and_a_cut_copy_is_refused(tmp_path, caplog):
    path, copy, ends = tmp_path / "demos", tmp_path / "copy", []
    with rollick.DemoWriter(path, Strict) as writer:
        for action in -1, 0, 1:
            writer.add_episode(SEEN, [action, action])
            ends.append(path.stat().st_size)
        unfinished = path.read_bytes()
    assert len(file.read(path)[1]) == 3 and "not finished" not in caplog.text
    for size in range(0, ends[-1], 7):
        copy.write_bytes(path.read_bytes()[:size])
        with pytest.raises(UsageError, match="cut short"):
            file.read(copy)
    for size in [*range(ends[0], ends[-1], 7), ends[-1]]:
        copy.write_bytes(unfinished[:size])
        chosen = [track.discrete[0, 0] for track in file.read(copy)[1]]
        assert chosen == list(range(sum(end <= size for end in ends)))
    assert "was not finished. Its 3 whole episodes are used" in caplog.text


def test_the_writer_keeps_no_episode_in_memory_and_takes_more_after_closing(tmp_path):
    image = np.zeros((200, 200, 3), np.uint8)
    writer = rollick.DemoWriter(
        tmp_path / "demos", Strict(seen=spaces.Box(0, 255, image.shape, np.uint8))
    )
    tracemalloc.start()
    for _ in range(50):
        writer.add_episode([image], [0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "demos").stat().st_size / 4
    writer.close()
    writer.add_episode([image], [0])
    writer.close()
    assert len(file.read(tmp_path / "demos")[1]) == 51


def test_an_interrupted_record_keeps_the_episodes_before(tmp_path, caplog):
    class Interrupted(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 100:
                raise KeyboardInterrupt
            return super().step(action)

    train(tmp_path, "ppo", Counter)
    with pytest.raises(KeyboardInterrupt):
        rollick.record(tmp_path, 10**4, tmp_path / "demos", env=Interrupted)
    count = len(file.read(tmp_path / "demos")[1])
    assert count >= 33 and f"The {count} episodes that were finished are in" in caplog.text


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        ({"actions": [0, 5]}, r"At step 1 .* the action is \[5\], which is outside"),
        ({"actions": [0, 0, 0, 0]}, "4 actions, 2 observations"),
        ({"observations": [[0, 0, 0], [0, np.nan, 0]]}, "At step 1 .* NaN"),
        ({"masks": [[1, 1, 1], [1, 0, 1]]}, "At step 1 .* illegal under its mask"),
        ({"agent": "me"}, "`agent` is 'me'"),
    ],
)
def test_the_writer_refuses_a_bad_episode(episode, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        write(tmp_path / "demos", Strict, **{"observations": SEEN, "actions": [0, 0]} | episode)
    assert not (tmp_path / "demos").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "Cannot read .*No such file"),
        ("cut", "cut short"),
        ("blank", "cut short"),
        ("empty", "holds no episode"),
        ("checkpoint", "not a Rollick demonstrations"),
        ("observations", r"other observations.*shape \(3,\).*shape \(5,\)"),
        ("actions", r"other actions.*\[3\] choices.*\[4\] choices"),
        ("agents", "made for a single agent, and has no episode for the agents"),
    ],
)
@pytest.mark.parametrize(("algo", "key"), [("bc", "bc.demos"), ("ppo", "rewards.gail.demos")])
def test_unfit_demonstrations_are_refused_before_training(algo, key, fault, message, tmp_path):
    demonstrate(tmp_path, Strict)
    path = tmp_path / "demos.msgpack"
    if fault == "missing":
        path.unlink()
    elif fault in ("cut", "blank"):
        path.write_bytes(path.read_bytes()[: 300 * (fault == "cut")])
    elif fault == "empty":
        msgpack_files.save(
            path, file.KIND, 1, {"world": file.read(path)[0].to_data(), "episodes": []}
        )
    elif fault == "checkpoint":
        path = checkpoints.listed(tmp_path / "teacher")[0]
    env = {
        "observations": partial(Strict, seen=spaces.Box(-1, 1, (5,))),
        "actions": partial(Strict, spaces.Discrete(4, start=-1)),
        "agents": Crowd,
    }.get(fault, Strict)
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", algo, env, **{key: str(path)})
    assert not (tmp_path / "run").exists()


def test_no_change_inside_a_file_with_a_right_checksum_crashes_the_reader(tmp_path):
    env = partial(Strict, "hybrid", "info", "nested")
    path, rng = tmp_path / "demos.msgpack", np.random.default_rng(0)
    demonstrate(tmp_path, env, episodes=1)
    env_spec, tracks = file.read(path)
    whole = {"world": env_spec.to_data(), "episodes": tuple(track._asdict() for track in tracks)}
    junk = None, -1, "text", (), {}, np.zeros(2), np.full((1, 1), np.nan)

    def damage(node):
        if not node if isinstance(node, dict | tuple) else True:
            return junk[rng.integers(len(junk))]
        if isinstance(node, tuple):
            return tuple(damage(dict(enumerate(node))).values())
        key = list(node)[rng.integers(len(node))]
        return node | {key: damage(node[key] if rng.random() < 0.85 else None)}

    refused = 0
    for _ in range(200):
        msgpack_files.save(path, file.KIND, 1, damage(whole))
        try:
            rollick.build("bc", env, {"bc.demos": str(path), "model.hidden": []})
        except UsageError:
            refused += 1
    assert refused > 100


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_a_minari_dataset_reads_as_the_same_episodes_from_the_writer(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make(name, max_episode_steps=20))
    with rollick.DemoWriter(tmp_path / "demos", name) as writer:
        for seed in range(3):
            observations, actions, rewards, over = [env.reset(seed=seed)[0]], [], [], False
            while not over:
                actions.append(env.action_space.sample())
                obs, reward, terminated, truncated, _ = env.step(actions[-1])
                observations.append(obs)
                rewards.append(reward)
                over = terminated or truncated
            writer.add_episode(observations, actions, rewards=rewards, terminated=terminated)
    env.create_dataset("mine-v0")
    ours, *theirs = (
        rollick.build("bc", name, {"bc.demos": str(demos)})[1].update.cloning.data.demos
        for demos in (tmp_path / "demos", "minari:mine-v0", tmp_path / "mine-v0")
    )
    for demos in theirs:
        assert_same(ours, demos)
    with pytest.raises(UsageError, match="no whole Minari dataset on this machine"):
        rollick.build("bc", name, {"bc.demos": "minari:other-v0"})


@pytest.mark.parametrize("version", range(1, file.VERSION + 1))
def test_demonstrations_stored_in_each_format_are_read_and_cloned(version, tmp_path):
    path = ROOT / f"tests/data/demos-{version}.msgpack"
    _, (track,) = file.read(path)
    assert track.discrete.tolist() == [[1], [0], [1]] and track.reward.tolist() == [1, 2, 3]
    train(tmp_path, "bc", Counter, 1000, bc__demos=str(path), lr=0.02)
    assert rollick.load(tmp_path).act_batch([[0], [1], [2]])[0] == [1, 0, 1]


@pytest.mark.parametrize("layout", ["channels_first", "table"])
def test_demonstrations_follow_the_runs_reading_of_an_image(layout, tmp_path):
    box = spaces.Box(0, 255, (5, 6, 3), np.uint8, seed=0)
    env, seen = partial(Strict, seen=spaces.Dict({"view": box})), [{"view": box.sample()}] * 2
    demos = write(tmp_path / "demos", env, seen, [0])
    train(tmp_path / "run", "bc", env, 9, bc__demos=demos, model__image_layout=layout)
    env_spec = checkpoints.latest(tmp_path / "run").env_spec
    assert env_spec != file.read(tmp_path / "demos")[0]
    assert_same(fitting.load(demos, env_spec)["group_0"].obs, env_spec.spec_of(None).encode(seen))
    floats = partial(Strict, seen=spaces.Dict({"view": spaces.Box(0, 1, box.shape)}))
    with pytest.raises(UsageError, match="has uint8 pixels, and this environment's are float32"):
        train(tmp_path / "other", "bc", floats, bc__demos=demos)
