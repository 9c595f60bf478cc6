"""A stand-in for a Unity build, which mlagents-learn accepts too. `--scene` names one of `SCENES`.

A scene is a list of arenas. Each is a generator, which yields at the end of each frame.
"""

import argparse
import itertools
import math
import os
import time
import uuid

from academy import MOST_RECENT, SUM, Academy, Agent, buffer, camera, floats, goal


def clock(academy, period, length, interrupted, is_fresh):
    """It decides every `period` frames, sees that and its time, and earns 1 for each frame."""
    agent = Agent(academy, "Clock", branches=[2])
    while True:
        for decision in range(length):
            agent.ask(floats([period, decision]))
            for _ in range(period):
                yield
                agent.reward += 1
        agent.end(floats([period, length]), interrupted=interrupted)
        if is_fresh:
            agent = Agent(academy, "Clock", branches=[2])
            yield


def clocks(academy):
    """The returns are 3, 4 and 12."""
    return [
        clock(academy, *how)
        for how in ((1, 3, False, False), (2, 2, True, False), (3, 4, False, True))
    ]


def crowd(academy):
    """From frame 20 on there are five agents, and before that one. Each return is 3."""
    late = [delayed(20, clock(academy, 1, 3, False, False)) for _ in range(4)]
    return [clock(academy, 1, 3, False, False), *late]


def delayed(frames, arena):
    return itertools.chain(itertools.repeat(None, frames), arena)


def chooser(academy):
    """It earns 1 for the legal choice that it is shown, of the two that are legal."""
    agent = Agent(academy, "Chooser", branches=[3])
    while True:
        right, forbidden = academy.random.sample(range(3), 2)
        shown = floats([float(choice == right) for choice in range(3)])
        agent.ask(shown, forbidden=[choice == forbidden for choice in range(3)])
        yield
        agent.reward = float(agent.discrete[0] == right)
        agent.end(shown)


def choosers(academy):
    return [chooser(academy) for _ in range(4 * academy.num_areas)]


def watcher(academy, channels_last=False):
    """It has every kind of sensor, and earns its continuous action plus its second choice."""
    from PIL import Image

    agent = Agent(academy, "Watcher", continuous=1, branches=[2, 3])
    first, second = Image.new("RGB", (24, 20), (10, 20, 60)), Image.new("RGB", (24, 20), (7, 8, 9))
    first.putpixel((5, 2), (255, 0, 0))
    seen = (
        camera([first, second], [0, 1, 2, 3, -1, -1]),
        camera([first], [0, 0, 0], channels_last),
        buffer([[1, 2], [3, 4]], 3, 2),
        goal([0, 1]),
        floats([value / 1200 for value in range(1200)], [3, 20, 20], (1, 2, 2)),
    )
    while True:
        agent.ask(*seen, forbidden=[True, False, False, False, True])
        yield
        yield
        agent.reward = agent.continuous[0] + agent.discrete[1]
        agent.end(*seen)


def sensors(academy):
    """The watcher comes late."""
    return [chooser(academy), chooser(academy), delayed(5, watcher(academy))]


def old_sensors(academy):
    """A camera has its channels last, as in ML-Agents 2. mlagents-learn 1.1 cannot read that."""
    return [chooser(academy), chooser(academy), delayed(5, watcher(academy, channels_last=True))]


def shy(academy):
    """The clock is there from the start, and first asks in frame 20."""
    Agent(academy, "Clock", branches=[2])
    return [chooser(academy), delayed(20, clock(academy, 1, 3, False, False))]


def echo(academy):
    """An episode's return is the parameter `pay`. It reports statistics too."""
    agent = Agent(academy, "Echo", continuous=1)
    while True:
        agent.ask(floats([0]))
        yield
        agent.reward = academy.parameter("pay", -1.0)
        agent.end(floats([1]))
        academy.send_on(uuid.UUID(int=1), b"a channel of the game's own")
        for value in (1, 2, 6):
            academy.record("Game/Mean", value)
            academy.record("Game/Latest", value, MOST_RECENT)
        academy.record("Game/Sum", 2, SUM)


def echoes(academy):
    return [echo(academy), echo(academy)]


def squad(academy, group, period):
    """Three members decide every `period` frames, four times. One dies after its first decision,
    and another comes for the last two. The group earns 1 for each decision, and a member 0.25 for
    each of its own. Only the first squad ends by a time limit.
    """
    first, second, third = (Agent(academy, "Squad", branches=[2], group=group) for _ in range(3))
    while True:
        for decision, members in enumerate(
            [[first, second], [first], [first, third], [first, third]]
        ):
            for agent in members:
                agent.ask(floats([group, decision]))
            for _ in range(period):
                yield
            for agent in members:
                agent.reward, agent.group_reward = 0.25, 1.0
            if decision == 0:
                second.end(floats([group, -1]))
        for agent in (first, third):
            agent.end(floats([group, 4]), interrupted=group == 1)


def squads(academy):
    return [squad(academy, 1, 1), squad(academy, 2, 3)]


def crew(academy, group):
    """Two members see a choice. Their only reward is the group's: 1 if the first makes it."""
    members = [Agent(academy, "Crew", branches=[2], group=group) for _ in range(2)]
    while True:
        right = academy.random.randrange(2)
        for agent in members:
            agent.ask(floats([right]))
        yield
        for agent in members:
            agent.group_reward = academy.parameter("pay", 1.0) * (members[0].discrete[0] == right)
            agent.end(floats([right]))


def crews(academy):
    return [crew(academy, group + 1) for group in range(4)]


def duel(academy, groups, names):
    """Two sides see which they are, and the one whose choices add up to more wins."""
    sides = [
        [Agent(academy, name, branches=[3], team=team, group=group) for name in names[team]]
        for team, group in enumerate(groups)
    ]
    while True:
        for team, side in enumerate(sides):
            for agent in side:
                agent.ask(floats([team]))
        yield
        totals = [sum(agent.discrete[0] for agent in side) for side in sides]
        for team, side in enumerate(sides):
            result = float(totals[team] > totals[1 - team]) - (totals[team] < totals[1 - team])
            for agent in side:
                agent.reward, agent.group_reward = (0, result) if agent.group else (result, 0)
                agent.end(floats([team]))


def duels(academy):
    return [duel(academy, (0, 0), [["Player"]] * 2) for _ in range(4)]


def team_duels(academy):
    return [duel(academy, (2 * n + 1, 2 * n + 2), [["Player"] * 2] * 2) for n in range(4)]


def uneven_duels(academy):
    names = ["Striker", "Striker"], ["Goalie"]
    return [duel(academy, (2 * n + 1, 2 * n + 2), names) for n in range(4)]


def reacher(academy):
    """It steers a point to a target, within 30 decisions. The best return is about 0.9."""
    agent, uniform = Agent(academy, "Reacher", continuous=2), academy.random.uniform
    while True:
        x, y, to_x, to_y = (uniform(-1, 1) for _ in range(4))
        earned = 0.0
        for _ in range(30):
            agent.ask(floats([x, y, to_x, to_y]))
            yield
            x = min(max(x + 0.2 * agent.continuous[0], -1), 1)
            y = min(max(y + 0.2 * agent.continuous[1], -1), 1)
            agent.reward = (1 - math.hypot(x - to_x, y - to_y)) / 30
            earned += agent.reward
        academy.report(episode=(os.getpid(), time.monotonic(), 30, earned))
        agent.end(floats([x, y, to_x, to_y]), interrupted=True)


def reachers(academy):
    return [delayed(place, reacher(academy)) for place in range(8 * academy.num_areas)]


SCENES = (
    clocks,
    crowd,
    choosers,
    sensors,
    old_sensors,
    shy,
    echoes,
    squads,
    duels,
    crews,
    team_duels,
    uneven_duels,
    reachers,
)


def fail(academy, how):
    if how == "crash":
        print("NullReferenceException in the scene", flush=True)
        os._exit(3)
    if how == "leave":
        academy.leave()
    academy.report(hangs=os.getpid())
    time.sleep(600)


def main():
    scenes, parser = {scene.__name__: scene for scene in SCENES}, argparse.ArgumentParser()
    parser.add_argument("--mlagents-port", type=int, default=5004)
    parser.add_argument("--scene", choices=scenes, default="choosers")
    parser.add_argument("--report")
    parser.add_argument("--version", default="1.5.0")
    parser.add_argument("--fault", choices=["crash", "hang", "leave"])
    parser.add_argument("--fault-at", type=int, default=0)
    given, _ = parser.parse_known_args()
    academy = Academy(given.mlagents_port, given.report, given.version)
    arenas = scenes[given.scene](academy)
    for frame in itertools.count():
        if given.fault and frame == given.fault_at:
            fail(academy, given.fault)
        for arena in arenas:
            next(arena)
        if academy.decide():
            arenas = scenes[given.scene](academy)


if __name__ == "__main__":
    main()
