"""The values of arguments come back from a run's files as they went in."""

import collections
import dataclasses
import datetime
import enum
import math
import random
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import yaml

from rollick import UsageError
from rollick.algorithms import resolve
from rollick.config.files import HEADER, read_settings, to_yaml
from rollick.config.nested import merge
from rollick.config.values import decode, encode, tags_in
from rollick.store import checkpoints, msgpack_files

Point = collections.namedtuple("Point", "x y")


class Mode(enum.IntEnum):
    EASY = 1
    HARD = 2


class Sides(enum.Flag):
    LEFT = 1
    RIGHT = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    vehicles: object = 3
    goal: object = (1, 2)


@dataclasses.dataclass
class Scaled:
    length: float

    def __post_init__(self):
        self.length *= 100
        self.half = self.length / 2


class Model(pydantic.BaseModel):
    size: tuple[int, int] = (1, 2)


TEXTS = ["", " a ", "010", "089", "1e3", "1.10", "1:30", "no", "on", "null", "~", "2024-01-01", "="]
TEXTS += [
    "<<",
    "a.b",
    "$tuple",
    "$ref",
    "é\x85\u2028",
    "5\xa0",
    "a\n#b\n",
    "*x",
    "\U0001f600",
    "\udc80",
]
KEYS = [*TEXTS, 0, 8, -1, 2**70, 1.5, None, True, (1, "a"), Mode.HARD, b"k", frozenset({1})]
LEAVES = [
    *KEYS,
    *(math.nan, math.inf, -math.inf, -0.0, 1e16, 1e-7, 1000.0, 0.1 + 0.2, 1 + 2j, False),
    *(np.float64(0.1), np.float32(0.1), np.uint64(2**63), np.int8(-3), np.True_, np.str_("a")),
    *(np.float16("nan"), np.datetime64("2024-01-01"), np.dtype("f4"), np.float32, np.array(2)),
    *(np.zeros((0, 3)), np.eye(2, dtype="f4"), np.arange(300.0).reshape(3, -1).T, np.array(["a"])),
    *(np.zeros(2, [("a", "i4"), ("b", "f8")]), np.arange(3, dtype=">i2")),
    *(range(1, 9, 2), slice(None, 3), bytearray(b"\0\xff"), Decimal("1.10"), Fraction(1, 3)),
    *(Path("maps/a b"), PureWindowsPath("C:/a"), datetime.date(2024, 1, 2), datetime.time(9, 30)),
    *(datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(hours=-1)),
    *(
        Sides.LEFT | Sides.RIGHT,
        Scaled(2.0),
        Model(),
        Config,
        math.sqrt,
        collections.Counter("aab"),
    ),
]


def random_value(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAVES)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(KEYS, len(items))
    pairs = list(zip(keys, items, strict=True))
    first = items[0] if items else None
    return rng.choice(
        [
            *(items, tuple(items), set(keys), collections.deque(items, 5), dict(pairs)),
            *(collections.OrderedDict(pairs), collections.defaultdict(list, pairs)),
            *(Point(first, 1), Config(first), SimpleNamespace(a=first)),
        ]
    )


def assert_identical(one, other):
    assert type(one) is type(other)
    if isinstance(one, np.ndarray | np.generic):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert repr(one.tolist()) == repr(other.tolist())
    elif isinstance(one, set | frozenset):
        assert_identical(sorted(one, key=repr), sorted(other, key=repr))
    elif isinstance(one, dict):
        assert_identical(list(one.items()), list(other.items()))
    elif isinstance(one, list | tuple | collections.deque):
        for pair in zip(one, other, strict=True):
            assert_identical(*pair)
    elif isinstance(one, Config):
        assert_identical(one.vehicles, other.vehicles)
    elif isinstance(one, Scaled | SimpleNamespace):
        assert_identical(vars(one), vars(other))
    else:
        assert repr(one) == repr(other)


@pytest.mark.parametrize("seed", range(3))
def test_settings_survive_a_round_trip(seed, tmp_path):
    rng = random.Random(seed)
    given = [*LEAVES, *(random_value(rng) for _ in range(100))]
    settings = {"algo": "ppo", "env_args": {f"a{n}": encode(x) for n, x in enumerate(given)}}
    (tmp_path / "config.yaml").write_text(HEADER + to_yaml(settings))
    msgpack_files.save(tmp_path / "saved", "checkpoint", 2, settings)
    for read in (
        read_settings(tmp_path / "config.yaml"),
        yaml.safe_load((tmp_path / "config.yaml").read_text()),
        checkpoints.with_lists(msgpack_files.load(tmp_path / "saved", "checkpoint", 2)),
    ):
        found = resolve.check(merge(read)).to_dict()["env_args"]
        assert_identical([decode(value, "a") for value in found.values()], given)


def test_plain_values_are_stored_as_they_are():
    plain = {"a": [1, 2.5, None, {"b.c": "1e3", 4: True}]}
    assert encode(plain) == plain and decode(plain, "a") is plain


def cycle():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        object(),
        np.array([{}]),
        cycle(),
        iter([1]),
        datetime.datetime(2024, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC")),
        dataclasses.make_dataclass("Local", ["a"])(1),
    ],
)
def test_what_cannot_be_stored_is_marked_and_the_rest_is_kept(value):
    plain = encode({"kept": (1,), "lost": value})
    assert decode(plain["kept"], "a") == (1,)
    assert {key for key, tag, _ in tags_in(plain) if tag == "$missing"} == {"lost"}
    with pytest.raises(UsageError, match=r"could not store `env_args.a.lost`.*Give it again"):
        decode(plain, "env_args.a")


def test_a_stored_value_calls_only_a_class_of_records(tmp_path):
    with pytest.raises(UsageError, match="is not a dataclass"):
        decode({"$class": "os:mkdir", "path": str(tmp_path / "made")}, "a")
    assert not (tmp_path / "made").exists()
