"""Evaluates in a Unity scene, where each agent has its own episodes and none has its own seed."""

import zlib
from collections.abc import Iterator
from operator import attrgetter

import numpy as np
from numpy.random import SeedSequence

from policies.action_selection import Noise
from rollout.envs.pool import Pool
from rollout.envs.unity.adapter import SceneEnvs
from rollout.envs.unity.episodes import SceneEpisodes
from rollout.envs.unity.roster import OURS, Agent, Team
from rollout.evaluate import LONGEST, EndlessEpisode, Evaluator, Step
from rollout.inference import acting_threads
from rollout.opponents import SideRunner, choice_where
from rollout.process_state import Acting

THEIRS = 0


def scene_steps(evaluator: Evaluator, pool: Pool) -> Iterator[Step]:
    """Against an opponent, each side has an equal share of the episodes."""
    sides: list[int | None] = [*evaluator.env_spec.sides] if evaluator.opponent else [None]
    numbers = range(evaluator.first, evaluator.first + evaluator.episodes)
    for place, side in enumerate(sides):
        if share := list(numbers[place :: len(sides)]):
            yield from _play(evaluator, pool, side, share)


def _play(evaluator: Evaluator, pool: Pool, side: int | None, numbers: list[int]) -> Iterator[Step]:
    """It counts the first episodes to begin, because the first to end are the short ones."""
    env_spec, seed = evaluator.env_spec, (evaluator.seed, numbers[0])
    assert env_spec.batched
    envs, copies = SceneEnvs(pool, env_spec, (), is_team=False), env_spec.batched.copies
    envs.seat = lambda own: OURS if side in (None, own) else THEIRS
    noise = Noise(SeedSequence(seed).generate_state(1).item())
    runners = [
        SideRunner(player, env_spec, copies, noise, (*seed, seat))
        for seat, player in enumerate(filter(None, [evaluator.player, evaluator.opponent]))
    ]
    acting = Acting(acting_threads(n.policy for one in runners for n in one.networks.values()))
    tracker, counting = SceneEpisodes(envs, is_game=side is not None), dict[Agent, int]()
    time_step, fruitless = envs.reset([evaluator.seed_of(numbers[0])] * copies), 0
    starts, teams = dict[Agent, int](), dict[Team, int]()
    while numbers or counting:
        before, choices, actions = time_step.restarted or time_step, {}, {}
        ours = [agent for agent in envs.born if agent.team.player == OURS]
        for agent in sorted(ours, key=attrgetter("number"))[: len(numbers)]:
            counting[agent] = numbers.pop(0)
            teams.setdefault(agent.team, counting[agent])
            seen = before.groups[agent.group].obs.values()
            starts[agent] = zlib.crc32(b"".join(part[agent.column].tobytes() for part in seen))
        with acting:
            for group, step in before.groups.items():
                columns = np.asarray(step.player) == OURS
                choices[group] = actions[group] = runners[0].choose(group, step, columns)
                if side is not None:
                    theirs = runners[1].choose(group, step, ~columns)
                    actions[group] = choice_where(columns, choices[group], theirs)
        time_step = envs.step(actions)
        if time_step.broken:  # the next episodes take the place of those that are lost
            numbers, counting = [*counting.values(), *numbers], {}

        ended = {episode.env: episode for episode in tracker.add(before.live, time_step)}
        pool.credit(copies, bool(ended))
        longest = evaluator.longest
        done = {a: envs.roster.episode_of(a) for a in counting if longest and a.answered >= longest}
        done |= {a: ended[envs.roster.episode_of(a).env] for a, _ in envs.ended if a in counting}
        counted = [
            one._replace(number=counting.pop(a), start=starts.pop(a), team=teams[a.team])
            for a, one in done.items()
        ]
        fruitless = 0 if counted else fruitless + 1
        if fruitless >= LONGEST + (longest or 0) * copies:
            raise EndlessEpisode(
                f"An agent's episode in {evaluator.name} has not ended after {fruitless:,} steps, "
                "so its return is not known. Set `eval.longest` to the decisions to be scored."
            )
        yield Step(before, choices, time_step, list(ended), counted)
