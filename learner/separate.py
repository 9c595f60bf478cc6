"""A Learner for each group of agents, for groups that have settings of their own."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from learner.decisions import decisions_in
from learner.device.upload import Uploader
from learner.learner import Learner
from learner.report import Means, Report
from learner.self_play import OpponentPool
from policies.config import Weights
from policies.model import acting_tensors, pack
from rollout.batch import MultiAgentBatch, Rollout


@dataclasses.dataclass(frozen=True)
class GroupLearner:
    """`own_keys` are the settings that the group has for itself."""

    learner: Learner
    own_keys: Collection[str]

    @property
    def counts_decisions(self) -> bool:
        return "steps" in self.own_keys

    @property
    def is_done(self) -> bool:
        return self.counts_decisions and self.learner.steps >= self.learner.config.steps


class SeparateLearners:
    """It takes the driver's calls as one Learner does, and gives its weights and state as one's.

    A test holds it to every public method of Learner, but for those that it lists as not needed.
    """

    group = None  # of data-parallel learners

    def __init__(self, groups: Mapping[str, GroupLearner]) -> None:
        self.groups = groups
        self._learners = {name: one.learner for name, one in groups.items()}
        self._policies = [one.model.policies[name] for name, one in self._learners.items()]
        self._acting = acting_tensors(self._policies)
        self.uploader = Uploader(next(iter(self._learners.values())).device)
        self.uploader.stages = False  # each group's learner uploads its own part
        self.steps = self.version = 0
        self.opponent_pool: OpponentPool | None = None
        self.notices: list[tuple[int, str]] = []

    @property
    def updates(self) -> int:
        return sum(learner.updates for learner in self._learners.values())

    def weights(self) -> Weights:
        weights = Weights(self.version, self.steps, pack(self._acting))
        return self.opponent_pool.with_opponent(weights) if self.opponent_pool else weights

    def learn(self, *rollouts: Any) -> tuple[Weights, Report]:
        """Takes rollouts, or one Series."""
        batches = [[one] for one in rollouts[0]] if isinstance(rollouts[0], list) else [rollouts]
        report = Report.of_series([self._learn(*batch) for batch in batches])
        return self.weights(), report

    def _learn(self, *rollouts: Rollout) -> Report:
        lag = self.version - sum(rollout.version for rollout in rollouts) / len(rollouts)
        if self.opponent_pool:
            self.opponent_pool.rate([game for rollout in rollouts for game in rollout.games])
        reports = {}
        for name in [name for name, one in self.groups.items() if not one.is_done]:
            learner, parts = self._learners[name], [self._part(one, name) for one in rollouts]
            if not any(part.rows.live.any() for part in parts):
                # As while the other side learns. Empty rows would push its replay out.
                learner.steps += sum(part.steps for part in parts)
            elif learner.update.replay:  # which stores rollouts one by one, as a Series
                reports[name] = learner.learn_share(parts)
            else:
                reports[name] = learner.learn_share(*parts)
        self.steps += sum(rollout.steps for rollout in rollouts)
        self.version += 1
        seconds = {
            stage: sum(report.seconds[stage] for report in reports.values())
            for stage in ("shipping_s", "learning_s")
        }
        return self._report(reports)._replace(lag=lag, seconds=seconds)

    def _part(self, rollout: Rollout, name: str) -> Rollout:
        batch = rollout.rows.groups[name]
        live = batch.live.any(2)
        rows = MultiAgentBatch({name: batch}, {}, live, live & False)
        steps = decisions_in(rows) if self.groups[name].counts_decisions else rollout.steps
        return rollout._replace(rows=rows, steps=steps)

    def status(self) -> Report:
        return self._report({name: one.status() for name, one in self._learners.items()})

    def _report(self, reports: Mapping[str, Report]) -> Report:
        notices = self.notices + [notice for one in reports.values() for notice in one.notices]
        self.notices = []
        return Report(
            steps=self.steps,
            updates=self.updates,
            version=self.version,
            lag=0.0,
            seconds={},
            statistics=self._joined({name: one.statistics for name, one in reports.items()}),
            notices=list(dict.fromkeys(notices)),
            group_steps={n: g.learner.steps for n, g in self.groups.items() if g.counts_decisions},
        )

    def statistics(self) -> Means:
        return self._joined({name: one.statistics() for name, one in self._learners.items()})

    def _joined(self, by_group: Mapping[str, Means]) -> Means:
        """`GROUP/NAME` is one group's. `NAME` is the mean over all samples, or for what is no such
        mean, as `lr` is not, the largest.
        """
        means = Means()
        for group, own in by_group.items():
            for name, value in own.items():
                count = own.counts.get(name, 0)
                means.add(f"{group}/{name}", value, count)
                means.add(name, value if count else max(value, means.get(name, value)), count)
        if self.opponent_pool:
            means["elo"] = self.opponent_pool.rating
        return means

    def configure(self, changes: Mapping[str, Any]) -> None:
        """A group keeps the settings that are its own."""
        for one in self.groups.values():
            one.learner.configure({k: x for k, x in changes.items() if k not in one.own_keys})

    def model_arrays(self) -> dict[str, np.ndarray]:
        return {k: a for one in self._learners.values() for k, a in one.model_arrays().items()}

    def state(self) -> dict[str, Any]:
        states = {name: learner.state() for name, learner in self._learners.items()}
        model = {key: array for own in states.values() for key, array in own.pop("model").items()}
        replays = {name: own["algorithm"].pop("replay", None) for name, own in states.items()}
        return {
            "steps": self.steps,
            "updates": self.updates,
            "version": self.version,
            "model": model,
            "algorithm": {"replay": {"groups": replays}} if any(replays.values()) else {},
            "league": self.opponent_pool.to_arrays() if self.opponent_pool else None,
            "groups": states,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.steps, self.version = state["steps"], state["version"]
        replays = state["algorithm"].get("replay", {}).get("groups", {})
        for name, learner in self._learners.items():
            own, replay = state["groups"][name], replays.get(name)
            algorithm = own["algorithm"] | ({"replay": replay} if replay else {})
            model = arrays_of_group(state["model"], name)
            learner.restore(own | {"model": model, "algorithm": algorithm})
        if self.opponent_pool and state["league"]:
            self.opponent_pool.load_arrays(state["league"], self._policies)

    def replay(self) -> dict[str, Any] | None:
        replays = {name: learner.replay() for name, learner in self._learners.items()}
        return {"groups": replays} if any(replays.values()) else None

    def clear_replay(self, env_version: int) -> None:
        for learner in self._learners.values():
            learner.clear_replay(env_version)

    def replay_bytes(self) -> int:
        return sum(learner.replay_bytes() for learner in self._learners.values())


def arrays_of_group(arrays: Mapping[str, np.ndarray], group: str) -> dict[str, np.ndarray]:
    """Of a Model's arrays, which are named like `policy.GROUP.head.last.bias`."""
    return {name: array for name, array in arrays.items() if name.split(".")[1] == group}
