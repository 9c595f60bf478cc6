"""Plays an environment at random, and says what Rollick sees in it and what is wrong."""

import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from policies.errors import RunError, UsageError
from policies.spec import BadValue, Spec, World, follow
from rollick.environments import EnvSource
from rollout.games import GAMES, Game, Moment
from rollout.masks import find_mask
from rollout.probe import probe
from rollout.ticks import crashed, finite_rewards

MOST_STEPS, MOST_S = 20_000, 5.0
# An episode that outlasts this much random play counts as endless.
ENDLESS_STEPS = 2000
REPEATED_EPISODES, REPEATED_STEPS = 4, 50
MASK_PLACES = {"observation": "the observation", "info": "info", "method": "action_masks()"}
PROTOCOLS = {
    "single": "Gymnasium, one agent",
    "tuple": "Gymnasium, a tuple of agents",
    "parallel": "PettingZoo, parallel",
    "turns": "PettingZoo, turn-based",
}


class Checkup:
    """`faults` spoil training; `notes` may be intended. Each fault is told once."""

    def __init__(self, source: EnvSource) -> None:
        self.source = source
        self.facts: list[str] = []
        self.notes: list[str] = []
        self.faults: dict[object, str] = {}

    def run(self) -> "Checkup":
        with self._catching():
            self.world = probe(self.source.name, self.source)
            self.facts += _described(self.source.name, self.world)
            self._play()
            self._repeat()
        return self

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, RunError, BadValue) as error:
            self.faults["stop"] = str(error)
        except Exception as error:
            self.faults["stop"] = str(crashed(self.source.name, error))

    def _game(self, env: Any) -> Game:
        return (GAMES | {"single": _Solo})[self.world.kind](env, self.world)

    def _play(self) -> None:
        rng, lengths, returns = np.random.default_rng(0), list[int](), list[float]()
        with closing(self.source()) as env:
            game, deadline = self._game(env), time.monotonic() + MOST_S
            moment, steps, score, stepping_s, truncated = game.reset(0), 0, 0.0, 0.0, False
            while steps < MOST_STEPS and time.monotonic() < deadline:
                self._inspect(env, moment)
                actions, began = self._random(moment, rng), time.perf_counter()
                moment = game.step(actions)
                stepping_s, steps = stepping_s + time.perf_counter() - began, steps + 1
                score += self._reward(moment) / len(self.world.agents)
                if not moment.live:
                    self._inspect(env, moment)
                    lengths.append(steps - sum(lengths))
                    returns.append(score)
                    truncated |= any(agent not in moment.terminated for agent in actions)
                    moment, score = game.reset(None), 0.0
            limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self.facts.append(f"Speed: {steps / stepping_s:,.0f} steps a second, on one core.")
        if lengths:
            self.facts.append(
                f"Random play: return {np.mean(returns):.4g} and length {np.mean(lengths):.4g}, "
                f"over {len(lengths):,} episodes."
            )
        fix = "Return truncated=True at a limit, or wrap it in gymnasium.wrappers.TimeLimit."
        if limit:
            self.facts.append(f"Time limit: {limit:,} steps.")
        elif not lengths and steps >= ENDLESS_STEPS:
            self.faults["limit"] = f"No time limit: no episode ended in {steps:,} steps. {fix}"
        elif not truncated:
            self.notes.append(f"No time limit was seen. Can a policy play for ever? {fix}")

    def _reward(self, moment: Moment) -> float:
        try:
            return float(finite_rewards(list(moment.rewards.values())).sum())
        except BadValue as error:
            self.faults.setdefault("reward", f"{error}.")
            return 0.0

    def _inspect(self, env: Any, moment: Moment) -> None:
        for agent in moment.obs.keys() & set(self.world.agents):
            space = env.observation_space
            space = space(agent) if callable(space) else space if agent is None else space[agent]
            who = "" if agent is None else f"For agent {agent!r}, "
            for part in self.world.spec_of(agent).parts:
                try:
                    part.encode([moment.obs[agent]])
                    _within(part.name, *(follow(x, part.path) for x in (space, moment.obs[agent])))
                except BadValue as error:
                    self.faults.setdefault((part.name, "space" in str(error)), f"{who}{error}.")

    def _random(self, moment: Moment, rng: np.random.Generator) -> dict[Any, Any]:
        live = [agent for agent in self.world.agents if agent in moment.live]
        return {a: _random_action(self.world.spec_of(a), moment.masks.get(a), rng) for a in live}

    def _repeat(self) -> None:
        first, again, other = map(self._fingerprints, (1, 1, 2))
        fix = "Call super().reset(seed=seed), and draw only from self.np_random."
        if first != again:
            self.faults["seed"] = f"The seed is ignored: the same one gave other episodes. {fix}"
        elif first == other and len(set(first)) > 2:
            self.faults["seed"] = f"The seed is ignored: two gave the same episodes. {fix}"
        elif len({*first, *other}) == 1:
            self.notes.append(
                "Nothing in it seems random: the same actions gave the same episodes."
            )

    def _fingerprints(self, seed: int) -> list[int]:
        """Of the starts of a new environment's first episodes, each played in the same way."""
        sums = []
        with closing(self.source()) as env:
            game = self._game(env)
            for episode in range(REPEATED_EPISODES):
                moments, rng = [game.reset(None if episode else seed)], np.random.default_rng(0)
                sums.append(self._checksum(moments[0], 0))
                while moments[-1].live and len(moments) <= REPEATED_STEPS:
                    moments.append(game.step(self._random(moments[-1], rng)))
                    sums[-1] = self._checksum(moments[-1], sums[-1])
        return sums

    def _checksum(self, moment: Moment, before: int) -> int:
        for agent in (agent for agent in self.world.agents if agent in moment.obs):
            values = [follow(moment.obs[agent], p.path) for p in self.world.spec_of(agent).parts]
            for value in (*values, moment.rewards.get(agent, 0)):
                before = zlib.crc32(np.asarray(value).tobytes(), before)
        return before


class _Solo(Game):
    """A Gymnasium environment as a game of one."""

    def reset(self, seed: int | None) -> Moment:
        obs, info = self.env.reset(seed=seed)
        return self._moment(obs, info, over=False)

    def step(self, actions: dict[Any, Any]) -> Moment:
        obs, reward, terminated, truncated, info = self.env.step(actions[None])
        moment = self._moment(obs, info, over=terminated or truncated)
        return moment._replace(rewards={None: reward}, terminated=[None] * bool(terminated))

    def _moment(self, obs: Any, info: Mapping[str, Any], over: bool) -> Moment:
        masks = {} if over else {None: find_mask(self.specs[None], self.env, obs, info)}
        return Moment({None: obs}, masks, list(masks), (), {}, ())


def _within(name: str, space: spaces.Space[Any], value: Any) -> None:
    """Another dtype is no fault, as Rollick converts it."""
    if isinstance(space, spaces.Box):
        given = np.reshape(value, space.shape)
        given = given.astype(space.dtype) if space.low.dtype.kind == "f" else given
        if (outside := (given < space.low) | (given > space.high)).any():
            found, low, high = (array[outside][0] for array in (given, space.low, space.high))
            raise BadValue(0, f"{name} was {found:g}, outside its space of {low:g} to {high:g}")


def _random_action(spec: Spec, mask: Any, rng: np.random.Generator) -> Any:
    scores = rng.random(sum(spec.branches)) + (spec.encode_masks([mask])[0] if spec.mask else 0)
    starts = zip(spec.branch_starts, spec.branches, strict=False)
    discrete = np.array([[scores[at : at + size].argmax() for at, size in starts]], dtype=np.int64)
    return spec.decode(rng.uniform(-1, 1, (1, spec.continuous)), discrete)[0]


def _described(name: str, world: World) -> Iterator[str]:
    yield f"{name}: {PROTOCOLS[world.kind]}."
    for spec in world.groups.values():
        if world.kind != "single":
            yield f"Agents that share a network: {', '.join(map(str, spec.agents))}"
        for part in spec.parts:
            last = "last" if part.channels_last else "first"
            yield f"  Sees {part}" + f", channels {last}" * (part.kind == "image")
        yield from (f"  Chooses {control}" for control in spec.controls)
        yield f"  Masks: {'in ' + MASK_PLACES[spec.mask] if spec.mask else 'none'}"
    yield from (f"Global {part}" for part in world.state)
