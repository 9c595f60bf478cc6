"""What is logged, and what `data=` reads from that."""

import contextlib
import errno
import http.client
import logging
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import rollick
from rollick.demos import fitting, service_files
from rollick.estimation import estimates
from rollick.serving import decision_log
from rollick.serving.deciding import plain
from rollick.serving.messages import Reward
from rollick.store import checkpoints, msgpack_files
from rollout.scripts import Script
from tests import envs, rules
from tests.helpers import ENVS, ROOT, train, wait_for
from tests.services import RULES, Client, logged, post, run_of, serving


def rule(folder, **options):
    """It answers 1 to a positive number, and otherwise 0."""
    return Client(f"{RULES}:sign", env=f"{RULES}:Three", log=folder, **options)


def demos_of(folder, env_spec=None):
    (demos,) = fitting.load(str(folder), env_spec or fitting.spaces_of(str(folder))).values()
    return demos


def episodes_of(folder):
    """Each as its (observation, reward) pairs, and then "end", "cut" or its final observation."""
    demos, episodes = demos_of(folder), []
    seen = demos.obs["observation"][:, 0].tolist()
    for row in range(len(seen)):
        if demos.first[row]:
            episodes.append([])
        if demos.live[row]:
            episodes[-1].append((seen[row], demos.reward[row].item()))
        else:
            cut = seen[row] if demos.followed[row - 1] else "cut"
            episodes[-1].append("end" if demos.terminated[row - 1] else cut)
    return episodes


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "rollick")
    return caplog


def test_a_decision_is_logged_as_it_was_answered(three, tmp_path):
    client = Client(three, greedy=True, explore=0.5, log=tmp_path)
    answers = [client.act([0.5, 0, at / 8], mask=[1, 0, 1]) for at in range(8)]
    for answer, entry in zip(answers, logged(tmp_path), strict=True):
        assert entry.mask == (True, False, True)
        for key in ("id", "action", "propensity", "version", "explored", "fallback"):
            assert getattr(entry, key) == answer[key]
        client.pay(answer, 2)
    demos = demos_of(tmp_path)
    assert demos.obs["observation"][demos.live].tolist() == [[0.5, 0, at / 8] for at in range(8)]
    assert demos.discrete[demos.live, 0].tolist() == [answer["action"] for answer in answers]
    assert demos.propensity[demos.live].tolist() == [answer["propensity"] for answer in answers]
    assert demos.mask[demos.live].tolist() == [[True, False, True]] * 8
    assert demos.terminated[demos.live].all() and demos.first.sum() == 8


def test_rewards_come_late_twice_and_in_any_order(tmp_path, warnings):
    client = rule(tmp_path)
    a1, b1, alone, a2, b2 = (
        client.act([at], episode=name) for at, name in enumerate(["a", "b", None, "a", "b"])
    )
    client.pay(a2, 40, terminated=True)
    client.pay(b2, 5, terminated=True)
    client.pay(alone, 30, terminated=False)
    client.pay(b1, 20)
    client.pay(b1, 20)
    later = rule(tmp_path)
    later.pay(a1, 0)
    later.pay(b2, 50, terminated=True)
    assert episodes_of(tmp_path) == [
        [(2, 30), "end"],
        [(0, 0), (3, 40), "end"],
        [(1, 20), (4, 50), "end"],
    ]
    assert warnings.messages == [
        f"{tmp_path}: 1 decisions got different rewards, and the last one holds."
    ]


def test_a_missing_reward_cuts_its_episode_and_is_never_0(tmp_path, warnings):
    client = rule(tmp_path)
    client.act([0])
    with pytest.raises(rollick.UsageError, match="1 have no reward yet"):
        demos_of(tmp_path)
    plays = {"gap": [1, 2, None, 4, 5], "first": [None, 2], "open": [1, 2]}
    for name, rewards in plays.items():
        for step, reward in enumerate(rewards):
            answer = client.act([10 + step], episode=name)
            if reward:
                client.pay(answer, reward, terminated=reward == 5)
    assert episodes_of(tmp_path) == [[(10, 1), (11, 2), 12], [(10, 1), (11, 2), "cut"]]
    assert warnings.messages == [
        f"{tmp_path}: 6 of 10 decisions are left out: 3 have no reward yet, "
        "3 follow a gap in their episode."
    ]


def test_steps_tell_repeated_requests_lost_ones_and_new_episodes(tmp_path):
    client = rule(tmp_path)
    for at, (step, reward) in enumerate([(0, 1), (1, None), (1, 2), (0, 3), (2, 4)]):
        answer = client.act([at], episode="same", step=step)
        if reward:
            client.pay(answer, reward)
    assert episodes_of(tmp_path) == [[(0, 1), (2, 2), "cut"], [(3, 3), "cut"]]


def test_a_request_that_arrives_after_its_repeat_leaves_the_episode_whole(tmp_path, warnings):
    client = rule(tmp_path)
    for step, reward in (0, 1), (0, None), (1, 2), (2, 3), (1, None), (3, 4):
        answer = client.act([10 + step], episode="slow", step=step)
        if reward:
            client.pay(answer, reward, terminated=step == 3)
    assert episodes_of(tmp_path) == [[(10, 1), (11, 2), (12, 3), (13, 4), "end"]]
    assert "2 of 6 decisions are left out: 2 repeat a step" in warnings.text


def test_an_episode_goes_on_over_replicas_restarts_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(decision_log, "FILE_BYTES", 1)
    one, other = rule(tmp_path), rule(tmp_path)
    answers = [client.act([at], episode="a") for at, client in enumerate([other, one, one, other])]
    for at, answer in reversed(list(enumerate(answers))):
        rule(tmp_path).pay(answer, at + 1, terminated=at == 3)
    one.pay(one.act([9], episode="a"), 9, terminated=True)
    assert len(service_files.listed(tmp_path)) == 2 + 4 + 4 + 1
    assert episodes_of(tmp_path) == [[(0, 1), (1, 2), (2, 3), (3, 4), "end"], [(9, 9), "end"]]


def test_an_unknown_id_is_refused(tmp_path):
    client = rule(tmp_path / "ours")
    own, foreign = client.act([0])["id"], rule(tmp_path / "theirs").act([0])["id"]
    for unknown in ("1", "../theirs", foreign, own.replace("-1-", "-2-"), own[:-1], own + "\n"):
        assert client.refusal("/reward", id=unknown, reward=1)[:2] == (404, "id")
    unlogged = rule(None)
    assert "--log" in unlogged.refusal("/reward", id=unlogged.act([0])["id"], reward=1)[2]
    assert len(logged(tmp_path / "ours")) == 1


def test_only_a_last_record_may_be_broken(tmp_path):
    client = rule(tmp_path)
    (path,) = service_files.listed(tmp_path)
    ends = [path.stat().st_size]
    for at in range(3):
        client.act([at])
        ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(ends[1], ends[3] + 1):
        path.write_bytes(whole[:size])
        assert len(logged(tmp_path)) == sum(end <= size for end in ends[1:])
    path.write_bytes(whole[:-9] + bytes(4096))  # as after a power cut
    assert len(logged(tmp_path)) == 2
    restarted = rule(tmp_path)
    restarted.pay(restarted.act([7]), 8)
    assert episodes_of(tmp_path) == [[(7, 8), "end"]]
    for place in range(ends[1], ends[2]):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        with pytest.raises(rollick.UsageError, match="damaged"):
            list(service_files.entries(path))


def test_what_cannot_be_logged_is_not_answered(tmp_path):
    client = Client(f"{RULES}:Counting", env=f"{RULES}:Three", log=tmp_path)
    client.pay(client.act([1], episode="a"), 1)
    log = client.service.log
    file = log._file

    class Full:
        truncate = file.truncate

        def write(self, content):
            file.write(content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")

    log._file = Full()
    status, _, error = client.refusal(observation=[2], episode="b")
    assert status == client.get("/health").status_code == 503 and "No space" in error
    log._file = file
    client.pay(client.act([3], episode="a"), 3, terminated=True)
    assert episodes_of(tmp_path) == [[(1, 1), (3, 3), "end"]] and not client.service.episodes


def test_a_folder_holds_one_kind_of_decision_in_a_known_version(three, tmp_path):
    rule(tmp_path / "a")
    with pytest.raises(rollick.UsageError, match=r"other observations.*another folder"):
        Client(three, log=tmp_path / "a")
    Client(three, log=tmp_path / "b")
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.raises(rollick.UsageError, match="other observations"):
        demos_of(tmp_path / "a")
    newer = service_files.path_of(tmp_path, "newer")
    msgpack_files.save(newer, service_files.KIND, service_files.VERSION + 1, {})
    with pytest.raises(rollick.UsageError, match="Upgrade Rollick"):
        demos_of(tmp_path)


def test_the_stored_sample_is_read():
    """A rule that explores half of the time. Its second episode lacks its last reward."""
    env_spec, (track,) = fitting.reader_of(str(ROOT / "tests/data/service-log-1"))(None)
    assert env_spec.table.observation[1].values == ("summer", "winter", "spring")
    assert track.lengths.tolist() == [2, 1] and track.terminated.tolist() == [True, False]
    assert track.obs["observation['numbers']"][:, 0].tolist() == [1, 2, 2, 3, 4]
    assert track.obs["observation['categories']"][:, 0].tolist() == [0, 1, 1, 2, 0]
    assert track.reward.tolist() == [1.5, -2, 3] and track.has_final.tolist() == [False, True]
    is_rules = track.discrete[:, 0] == [0, 2, 1]
    np.testing.assert_allclose(track.propensity, np.where(is_rules, 2 / 3, 1 / 6))


def test_a_new_category_is_learned_and_left_out_for_a_policy_that_lacks_it(
    shop, tmp_path, warnings
):
    client = Client(shop, fallback=f"{RULES}:nothing", explore=0.9, log=tmp_path / "log")
    best = {"spring": "box", "winter": "nothing"}
    for season in ["spring", "winter", "Spring"] * 60:
        answer = client.decide({"stock": 2, "season": season})
        is_best = answer["action"]["order"] == best[season.lower()]
        client.service.reward(Reward(id=answer["id"], reward=float(is_best)))
    assert demos_of(tmp_path / "log", checkpoints.latest(shop).env_spec).live.sum() == 60
    assert "120 have a category that the policy cannot take" in warnings.text
    settings = {"data": str(tmp_path / "log"), "model.hidden": [16], "threads": 1, "lr": 0.01}
    rollick.train("cql", steps=200, workers=0, out=tmp_path / "run", settings=settings)
    agent = rollick.load(tmp_path / "run")
    assert {s: agent.act({"stock": 2, "season": s})[0]["order"] for s in best} == best
    Client(tmp_path / "run", log=tmp_path / "log")  # and it may go on in that log

    players = {"old": checkpoints.latest(shop), "rule": Script("rule", rules.nothing)}
    rows = estimates.compare(players, str(tmp_path / "log"), seed=0)
    assert [row["episodes"] for row in rows] == [60] * 3 and rows[1]["best"]
    players["new"] = checkpoints.latest(tmp_path / "run")
    with pytest.raises(rollick.UsageError, match="know different categories"):
        estimates.compare(players, str(tmp_path / "log"), seed=0)


def test_all_players_get_the_same_episodes_of_a_log_that_grows(tmp_path):
    client = Client("random", env=f"{RULES}:Three", log=tmp_path)
    for _ in range(6):
        client.pay(client.decide([1]), 1)

    def while_it_serves(obs):
        client.pay(client.decide([1]), 100)
        return 0

    players = {"rule": Script("rule", while_it_serves), "random": Script("random")}
    rows = estimates.compare(players, str(tmp_path), seed=0)
    assert [(row["episodes"], row["logged_undiscounted_return_mean"]) for row in rows] == [
        (6, 1)
    ] * 3


def test_nested_observations_and_continuous_actions_are_read_back(tmp_path):
    arguments = {"action": "hybrid", "mask": "info", "seen": "nested"}
    client = Client("random", env=f"{ENVS}:Strict", settings={"env_args": arguments}, log=tmp_path)
    env = envs.Strict(**arguments)
    looks = [env.reset(seed=seed) for seed in range(3)]
    sent = [{"observation": plain(obs), "mask": plain(info["action_mask"])} for obs, info in looks]
    answers = [client.act(**one, episode=1) for one in sent]
    for answer in answers[:2]:
        client.pay(answer, 1)
    demos, spec = demos_of(tmp_path), fitting.spaces_of(str(tmp_path)).spec_of(None)
    np.testing.assert_equal(demos.obs, spec.encode([obs for obs, _ in looks]))
    assert demos.mask.tolist() == [one["mask"][0] for one in sent] and demos.propensity is None
    for (choice, (amounts, _)), answer in zip(
        spec.decode(demos.continuous, demos.discrete)[:2], answers, strict=False
    ):
        assert choice == answer["action"][0]
        np.testing.assert_allclose(amounts, answer["action"][1][0], rtol=1e-6)


def test_a_narrowed_range_is_explored_and_read_back_on_either_scale(tmp_path):
    run = run_of(tmp_path / "run", spaces.Box(0, 100, (1,)), steps=1, action_range=[10, 20])
    client = Client(run, explore=1, log=tmp_path / "log")
    answers = [client.act([0, 0, 0]) for _ in range(5)]
    for answer in answers:
        client.pay(answer, 1)
    amounts = np.array([answer["action"] for answer in answers])
    assert amounts.min() >= 10 and amounts.max() <= 20
    for env_spec, centre, half in (None, 50, 50), (checkpoints.latest(run).env_spec, 15, 5):
        demos = demos_of(tmp_path / "log", env_spec)
        np.testing.assert_allclose(centre + half * demos.continuous[demos.live], amounts, rtol=1e-5)


def test_sets_of_other_sizes_are_padded(tmp_path):
    roles = {"model__sets": ["observation"], "model__pick": "observation"}
    train(tmp_path / "run", "ppo", f"{RULES}:Items", 24, **roles)
    client = Client(tmp_path / "run", fallback=f"{RULES}:last_item", log=tmp_path / "log")
    for rows, action in ([[9, 9]] * 2, 1), ([[-9, 9]] * 2, 2), ([[9, 9]] * 5, 4):
        answer = client.act(rows, mask=[1] * (len(rows) + 1))
        assert answer["action"] == action
        client.pay(answer, 1)
    demos = demos_of(tmp_path / "log")
    assert demos.discrete[demos.live, 0].tolist() == [1, 5, 4]
    assert demos.obs["observation"][2, :, 0].tolist() == [-9, -9, 0, 0, 0]
    assert demos.mask[2].tolist() == [1, 1, 0, 0, 0, 1]


def test_a_run_is_estimated_on_its_own_log_of_larger_sets(tmp_path):
    roles = {"model__sets": ["observation"], "model__pick": "observation"}
    train(run := tmp_path / "run", "ppo", f"{RULES}:Items", 24, **roles)
    client, rng = Client(run, greedy=False, log=tmp_path / "log"), np.random.default_rng(0)
    for rows in (2, 3, 7) * 12:
        client.pay(client.act(rng.uniform(1, 2, (rows, 2))), rows)
    found = rollick.evaluate(run, data=tmp_path / "log", greedy=False)
    weighted = found["effective_sample_size"], found["importance_sampling_mean"]
    assert weighted == pytest.approx((36, 4), rel=1e-4)


def test_each_of_several_agents_has_its_own_episodes(tmp_path):
    client = Client("random", env=f"{ENVS}:Crowd", log=tmp_path)
    for step in range(2):
        answer = client.act({"a": [step, 0, 0], "late": [9, 0, 0], "other": step}, episode=1)
        for at, own in enumerate(answer["id"].values()):
            client.pay({"id": own}, 10 * at + step, terminated=step == 1)
    _, tracks = fitting.reader_of(str(tmp_path))(None)
    found = {track.agent: track.reward.tolist() for track in tracks}
    assert found == {"a": [0, 1], "late": [10, 11], "other": [20, 21]}
    assert len(fitting.load(str(tmp_path), fitting.spaces_of(str(tmp_path)), True)) == 2


def test_every_answered_decision_survives_kill_9(three, tmp_path):
    answered = []

    def ask(port):
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                answered.append(post(port, "/act", observation=[0, 0, 0])[1])

    with serving(tmp_path, three, "--log", tmp_path / "log", "--explore", 0.5) as (process, port):
        listening = psutil.Process(process.pid).net_connections()
        assert [one.laddr for one in listening if one.status == "LISTEN"] == [("127.0.0.1", port)]
        status, refusal = post(port, "/act", observation=[0.123456789] * 500_000)
        assert (status, refusal["field"]) == (413, "body")
        with ThreadPoolExecutor(3) as pool:
            asking = [pool.submit(ask, port) for _ in range(3)]
            try:
                wait_for(lambda: len(answered) > 100, every=0.001)
            finally:
                process.send_signal(signal.SIGKILL)
        assert [one.result() for one in asking] == [None] * 3
    found = {entry.id: entry.action for entry in logged(tmp_path / "log")}
    assert all(found[answer["id"]] == answer["action"] for answer in answered)
    Client(three, log=tmp_path / "log").pay(answered[-1], 3)
    assert episodes_of(tmp_path / "log") == [[(0, 3), "end"]]


def test_an_estimate_keeps_to_the_masks_of_a_run_that_learned_without(three, tmp_path):
    """Its favourite action pays 3, and is forbidden every other time. Its next one pays 1."""
    client = Client(three, greedy=True, log=tmp_path)
    for at in range(40):
        answer = client.act([0, 0, 0], mask=[1, at % 2, 1])
        client.pay(answer, [0, 3, 1][answer["action"]])
    found = rollick.evaluate(three, data=tmp_path, greedy=True)
    assert (found["agreement"], found["importance_sampling_mean"]) == (1, 2)
    assert found["return_mean"] == pytest.approx(2) and not found["doubts"]
