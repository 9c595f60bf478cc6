from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from policies.errors import UsageError
from policies.parts import BadValue, follow
from policies.roles import Roles
from policies.spaces import read_spec
from policies.spec import EnvSpec
from rollout.envs.probe import probe
from tests.envs import ACTIONS, NESTED, NUMBER, PICTURE, Strict, draw
from tests.helpers import assert_same


def spec_of(seen=NUMBER, done=ACTIONS["discrete"], **options):
    return read_spec((None,), seen, done, **options)


@pytest.mark.parametrize(
    "space",
    [
        *ACTIONS.values(),
        spaces.Dict(b=spaces.Box(0, np.inf, (2,)), a=spaces.Discrete(2)),
        spaces.Box(-np.inf, np.inf, (2, 2)),
        spaces.Box(np.float32([-np.inf, 0.1, 3]), np.float32([-4, 0.3, 3])),
        spaces.Box(-2, 3, (2,), np.int16),
    ],
    ids=str,
)
def test_any_output_becomes_an_action_of_the_space(space):
    spec, rng = spec_of(done=space), np.random.default_rng(0)
    continuous = rng.normal(0, 5, (200, spec.continuous)).astype(np.float32)
    discrete = rng.integers(np.array(spec.branches, int), size=(200, len(spec.branches)))
    for action in spec.decode(continuous, discrete):
        assert space.contains(action)
        if isinstance(space, spaces.Box):
            assert action.dtype == space.dtype and np.isfinite(action).all()


def random_space(rng, depth=2):
    shape = tuple(rng.integers(1, 4, rng.integers(1, 3)).tolist())
    low, width = rng.integers(-5, 5, shape), rng.integers(1, 6, shape)
    kind = rng.integers(6 if depth else 4)
    if kind >= 4:
        children = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
        return (
            spaces.Tuple(children)
            if kind == 4
            else spaces.Dict(list(zip("zéa", children, strict=False)))
        )
    return [
        spaces.Discrete(width.flat[0], start=low.flat[0]),
        spaces.MultiDiscrete(width, start=low),
        spaces.MultiBinary(shape),
        spaces.Box(low, low + width, shape, rng.choice(["float32", "float64", "int32"]).item()),
    ][kind]


@pytest.mark.parametrize("seed", range(60))
def test_values_of_any_space_go_to_a_batch_and_back(seed):
    space = random_space(rng := np.random.default_rng(seed))
    spec, values = spec_of(space, space), [draw(space, rng) for _ in range(5)]
    assert EnvSpec.from_data(EnvSpec("single", {"g": spec}).to_data()).groups["g"] == spec
    for value, back in zip(values, spec.decode(*spec.encode_actions(values)), strict=True):
        assert space.contains(back)
        np.testing.assert_allclose(*(spaces.flatten(space, x) for x in (value, back)), atol=1e-5)
    for part, rows in zip(spec.parts, spec.encode(values).values(), strict=True):
        given = np.reshape([follow(value, part.path) for value in values], (5, -1))
        np.testing.assert_allclose(rows + (part.start or 0), given, atol=1e-6)


def test_offsets_and_bounds_are_honoured():
    assert spec_of().decode(np.zeros((3, 0)), np.array([[0], [1], [2]])) == [-1, 0, 1]
    box = spec_of(done=ACTIONS["box"]).decode(np.array([[-1, 0.5], [-9, 9]]), np.zeros((2, 0)))
    np.testing.assert_array_equal(box, [[2, 8], [2, 10]])
    seen = spec_of(seen=spaces.Discrete(3, start=-1)).encode([-1, 1])
    assert seen["observation"].tolist() == [[0], [2]]


def test_dict_entries_are_matched_by_name():
    obs = draw(NESTED, np.random.default_rng(0))
    declared_backwards = spaces.Dict(list(reversed(NESTED.spaces.items())))
    assert spec_of(declared_backwards) == spec_of(NESTED)
    assert_same(
        spec_of(NESTED).encode([obs]), spec_of(NESTED).encode([dict(reversed(obs.items()))])
    )


@pytest.mark.parametrize(
    ("shape", "layout", "stored"),
    [
        ((7, 7, 3), "auto", (3, 7, 7)),
        ((3, 7, 7), "auto", (3, 7, 7)),
        ((4, 84, 84), "auto", (4, 84, 84)),
        ((84, 84), "auto", (1, 84, 84)),
        ((2, 12, 10, 3), "auto", (6, 12, 10)),
        ((4, 1, 84, 84), "auto", (4, 84, 84)),
        ((4, 3, 12, 10), "auto", (12, 12, 10)),
        ((2, 8, 5, 5), "channels_first", (16, 5, 5)),
        ((5, 5, 8), "channels_last", (8, 5, 5)),
        ((8, 5, 5), "channels_first", (8, 5, 5)),
    ],
)
def test_images_stay_bytes_with_channels_first(shape, layout, stored):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    picture = space.sample()
    (encoded,) = spec_of(space, roles=Roles(layout)).encode([picture]).values()
    assert (encoded.shape, encoded.dtype) == ((1, *stored), np.uint8)
    np.testing.assert_array_equal(
        spec_of(space, roles=Roles(layout)).parts[0].restore(encoded)[0], picture
    )
    if shape == (7, 7, 3):
        np.testing.assert_array_equal(encoded[0, 2], picture[:, :, 2])


def test_a_table_is_a_table_where_the_user_says_so():
    space = spaces.Dict(jobs=spaces.Box(0, 1, (6, 5, 4)), view=PICTURE)

    def kinds(layout):
        return [part.kind for part in spec_of(space, roles=Roles(layout)).parts]

    assert kinds("auto") == ["image", "image"] and kinds("table") == ["vector", "vector"]
    assert kinds({"jobs": "table"}) == ["vector", "image"]
    assert kinds(spec_of(space, roles=Roles({"view": "table"})).parts) == ["image", "vector"]
    with pytest.raises(UsageError, match=r"names 'job', which is no key.*are: jobs, view"):
        probe("shop", partial(Strict, seen=space), Roles({"job": "table"}))


def test_planes_of_zeros_and_ones_are_not_scaled_as_bytes():
    assert spec_of(spaces.Box(0, 1, (8, 8, 2), np.uint8)).parts[0].dtype == "float32"


@pytest.mark.parametrize(
    ("space", "one", "other"),
    [
        (spaces.Text(5), "left", "right"),
        (spaces.Sequence(spaces.Discrete(3)), (1, 2), (1,)),
        (spaces.OneOf([NUMBER, NUMBER]), (0, np.zeros(1)), (0, np.ones(1))),
        (
            spaces.Graph(NUMBER, None),
            *(spaces.GraphInstance(np.ones((n, 1)), None, None) for n in (1, 2)),
        ),
    ],
)
def test_what_no_network_reads_is_left_out_while_it_is_constant(space, one, other):
    spec = spec_of(spaces.Dict(cue=space, x=NUMBER))
    one, other = ({"cue": cue, "x": [0.0]} for cue in (one, other))
    assert list(spec.encode([one, deepcopy(one)])) == ["observation['x']"]
    with pytest.raises(BadValue, match=r"observation\['cue'\] was .*FilterObservation") as caught:
        spec.encode([one, other])
    assert caught.value.index == 1
    with pytest.raises(BadValue, match="is now"):
        spec.encode_batch({"cue": (one["cue"], other["cue"]), "x": np.zeros((2, 1))}, 2)
    spec.encode([one, other], agents=["a", "b"])
    EnvSpec("single", {"g": spec}).afresh().groups["g"].encode([other])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"seen": spaces.Text(5)}, "nothing that Rollick can use"),
        ({"done": spaces.Dict(say=spaces.Text(5))}, r"action\['say'\] is Text"),
        ({"done": spaces.Discrete(10**9)}, "more than 1,000,000 choices"),
    ],
)
def test_unsupported_spaces_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        spec_of(**given)


def test_masks_may_be_joined_or_by_branch():
    spec = spec_of(done=spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3), c=NUMBER))
    forms = [
        [0, 2, 1, 0, 1],
        ([0, 1], np.array([True, False, True])),
        {"b": [1, 0, 1], "a": [0, 1]},
    ]
    assert spec.encode_masks(forms).tolist() == [[False, True, True, False, True]] * 3
    with pytest.raises(BadValue, match=r"has 4 entries, but the action space needs 5"):
        spec.encode_masks([[1, 1, 1, 1]])
    with pytest.raises(BadValue, match="allows nothing in branch 1") as caught:
        spec.encode_masks([forms[0], [1, 0, 0, 0, 0]])
    assert caught.value.index == 1
