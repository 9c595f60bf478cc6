"""The `.demo` files of ML-Agents."""

import numpy as np
import pytest

import rollick
from rollick.demos import fitting
from tests.demo_files import record, write_demo

HYBRID = {"action_spec": {"num_continuous_actions": 1, "discrete_branch_sizes": [3]}}
DISCRETE = {"action_spec": {"discrete_branch_sizes": [2]}}


def hybrid(amount, choice):
    return {"continuous_actions": [amount], "discrete_actions": [choice]}


def rows_of(reference):
    (demos,) = fitting.load(reference, fitting.spaces_of(reference)).values()
    return demos


def three_episodes():
    """One terminates, one is cut with empty sensors, and one is under way when recording ends."""
    return [
        record([[1.0]], hybrid(0, 0), action_mask=b"\1\0\1"),
        record([[2.0]], hybrid(0.25, 1), reward=1, action_mask=b"\1\0\1"),
        record([[3.0]], hybrid(4, 2), reward=2, group_reward=0.5, done=True),
        record([[4.0]], hybrid(0, 0)),
        record([[0.0]], hybrid(-0.5, 1), reward=3, done=True, max_step_reached=True),
        record([[5.0]], hybrid(0, 0)),
        record([[6.0]], hybrid(0.75, 2), reward=4),
    ]


def test_an_observation_gets_the_action_and_the_reward_of_the_record_after_it(tmp_path):
    demos = rows_of(write_demo(tmp_path / "a.demo", three_episodes(), **HYBRID))
    (obs,), live = demos.obs.values(), demos.live
    assert obs[:, 0].tolist() == [1, 2, 3, 4, 0, 5, 6]
    assert obs[live, 0].tolist() == [1, 2, 4, 5]
    assert demos.continuous[live, 0].tolist() == [0.25, 1, -0.5, 0.75]
    assert demos.discrete[live, 0].tolist() == [1, 2, 1, 2]
    assert demos.reward[live].tolist() == [1, 2.5, 3, 4]
    assert demos.terminated[live].tolist() == [False, True, False, False]
    assert demos.followed[live].tolist() == [True, True, False, True]
    assert demos.mask[:2].tolist() == [[False, True, False], [False, True, True]]


@pytest.mark.parametrize(("space", "field"), [(0, "discrete"), (1, "continuous")])
def test_an_older_file_has_its_actions_in_one_list(tmp_path, space, field):
    records = [record([[1.0]], {"vector_actions_deprecated": [x, 1]}) for x in (0, 1, 0)]
    sizes = {"vector_action_size_deprecated": [2] if space else [2, 2]}
    file = write_demo(
        tmp_path / "a.demo", records, vector_action_space_type_deprecated=space, **sizes
    )
    assert getattr(rows_of(file), field)[:2].tolist() == [[1, 1], [0, 1]]


def follows_sign(path, behaviour, flipped=False):
    signs = np.random.default_rng(len(path.name)).integers(2, size=60)
    actions = [0, *(signs[:-1] != flipped).astype(int)]
    pairs = zip(signs, actions, strict=True)
    records = [record([[sign - 0.5]], {"discrete_actions": [action]}) for sign, action in pairs]
    return write_demo(path, records, behaviour, **DISCRETE)


def test_a_folder_is_cloned_without_a_build_and_each_behaviour_from_its_own_files(tmp_path):
    follows_sign(tmp_path / "a.demo", "Same")
    follows_sign(tmp_path / "bb.demo", "Same")
    follows_sign(tmp_path / "ccc.demo", "Other", flipped=True)
    (tmp_path / "a.demo.meta").write_text("Unity keeps one beside each asset")
    settings = {"data": tmp_path, "minibatch": 32, "model.hidden": [8], "lr": 0.05}
    rollick.train("bc", steps=60, workers=0, out=tmp_path / "run", settings=settings)
    seen = {"obs_0": np.array([0.5], np.float32)}
    agent = rollick.load(tmp_path / "run")
    for name, wanted in ("Same_0", 1), ("Other_0", 0):
        actions, _ = agent.act({name: seen}, mask={name: [1, 1]})
        assert actions[name]["discrete"].item() == wanted


def test_our_own_format_may_still_have_that_suffix(tmp_path):
    with rollick.DemoWriter(tmp_path / "a.demo", "CartPole-v1") as writer:
        writer.add_episode(np.zeros((2, 4)), [1])
    assert rows_of(str(tmp_path / "a.demo")).discrete[0].item() == 1


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    file = tmp_path / "a.demo"
    write_demo(file, three_episodes(), **HYBRID)
    whole = file.read_bytes()
    for size in range(len(whole) - whole[0]):  # the copy of the metadata may be missing
        file.write_bytes(whole[:size])
        with pytest.raises(rollick.UsageError, match=r"a\.demo is (cut short|damaged)"):
            rows_of(str(file))


def test_no_damaged_byte_gives_any_other_error_than_ours(tmp_path):
    file, refused = tmp_path / "a.demo", 0
    write_demo(file, three_episodes(), **HYBRID)
    whole = file.read_bytes()
    for at in range(len(whole)):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            rows_of(str(file))
        except rollick.UsageError as error:
            assert "a.demo" in str(error)
            refused += 1
    assert refused > len(whole) / 2  # a changed float cannot be told


@pytest.mark.parametrize(
    ("last", "steps", "message"),
    [
        (record([[np.nan]], hybrid(0, 0)), None, "at step 7, .* holds NaN"),
        (record([[1.0, 2.0]], hybrid(0, 0)), None, "at step 7, .* has 2 numbers"),
        (record([[1.0]], hybrid(0, 3)), None, "at step 7, the action .* is outside"),
        (record([[1.0]], hybrid(0, 0)), 0, "without closing a recording"),
    ],
)
def test_a_wrong_step_is_named(tmp_path, last, steps, message):
    file = write_demo(tmp_path / "a.demo", [*three_episodes(), last], steps=steps, **HYBRID)
    with pytest.raises(rollick.UsageError, match=message):
        rows_of(file)
