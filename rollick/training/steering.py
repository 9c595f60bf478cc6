"""What has changed since a run began: its curriculum's stage, and what callbacks have done.

It is saved with the checkpoint, and every actor that starts later gets it.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from policies.errors import UsageError, nearest
from rollick.algorithms.actor_critic import ActorCriticSettings
from rollick.algorithms.q_learning import EpsilonSettings, QSettings
from rollick.config import arguments, credentials, values
from rollick.config.env_schema import STAGE_EVAL, Stage
from rollick.config.nested import merge
from rollick.config.schema import OffPolicySettings, OnPolicySettings, Settings
from rollick.config.validation import validate
from rollick.loading import env_roles
from rollick.loading.env_settings import ChosenEnv
from rollick.loading.same_spaces import same_spaces
from rollick.store.checkpoints import Checkpoint, with_lists
from rollick.training.metrics import Metrics
from rollick.training.plan import Plan, stages_reached
from rollick.training.recent_episodes import RECENT
from rollick.training.stage_return import StageReturn
from rollick.training.summary import info_means
from rollout.envs.pool import Call
from rollout.episodes import RolloutStats

# The settings that are read anew for each batch, besides `env_args`.
CHANGEABLE: dict[type[Settings], str] = {
    Settings: "lr lr_final stop_return",
    OnPolicySettings: "epochs lam target_kl value_weight",
    ActorCriticSettings: "clip clip_final entropy_weight entropy_final",
    OffPolicySettings: "updates_per_step",
    EpsilonSettings: "epsilon_start epsilon_end epsilon_steps",
    QSettings: "temperature",
}
ARGUMENT = "env_args."

log = logging.getLogger("rollick")


def was_steered(counters: Mapping[str, Any]) -> bool:
    """Whether a checkpoint holds what a callback has done."""
    return bool(counters.get("calls") or counters.get("changed"))


class Steering:
    """`env_version` counts the changes of training's environment, and `version` all changes."""

    def __init__(self, plan: Plan, checkpoint: Checkpoint | None) -> None:
        self._plan, saved = plan, checkpoint.counters if checkpoint else {}
        self._stages = plan.settings.curriculum
        self._tracks = plan.settings.tracks
        reached = {min(number, len(self._stages) - 1) for number in stages_reached(saved)}
        self._places = [
            max((at for at, number in enumerate(track) if number in reached), default=0)
            for track in self._tracks
        ]
        self._returns = [StageReturn(self._stages[number]) for number in self.reached]
        self.calls: list[Call] = []
        self._stored_calls: list[list[Any]] = []
        self.env_version = self.version = 0
        for stored in with_lists(saved.get("calls", ())):
            self.add_call(stored)
        self.changed: dict[str, Any] = {}
        for key, (before, value) in with_lists(saved.get("changed", {})).items():
            if repr(before) == repr(self._as_started(key)):  # else the user has set it since
                self.changed[key] = values.decode(value, key)
                log.info(
                    "A callback had set `%s` to %s.", key, arguments.shown(self.changed[key], key)
                )
        self.scores: Mapping[str, float] = {}
        self._warned = False
        self.settings, self.source = self._settings(self.changed), self._env(self.changed).source

    def state(self) -> dict[str, Any]:
        changed = {k: [self._as_started(k), values.encode(x)] for k, x in self.changed.items()}
        stages = {"stage": self.stage, "reached": self.reached}
        return stages | {"calls": list(self._stored_calls), "changed": changed}

    @property
    def stage(self) -> int:
        """How many stages have ended. With one track, that is the number of the present one."""
        return sum(self._places)

    @property
    def reached(self) -> list[int]:
        """The number of each track's present stage."""
        return [track[at] for track, at in zip(self._tracks, self._places, strict=True)]

    def _as_started(self, key: str) -> Any:
        stored = self._plan.stored_settings()
        if key.startswith(ARGUMENT):
            return stored["env_args"].get(key.split(".")[1])
        return stored.get(key)

    @property
    def has_changed_envs(self) -> bool:
        return bool(self.calls) or any(key.startswith(ARGUMENT) for key in self.changed)

    @property
    def learner_changes(self) -> dict[str, Any]:
        return {key: value for key, value in self.changed.items() if not key.startswith(ARGUMENT)}

    def stored_call(self, call: Call) -> list[Any]:
        method, args = call
        credentials.refuse_literals({"call_envs": args})
        stored = [method, values.encode(list(args))]
        if any(tag == values.MISSING for _, tag, _ in values.tags_in(stored)):
            raise UsageError(
                f"The arguments of call_envs({method!r}) cannot be stored for `resume`. Pass plain "
                "data, or keep=False."
            )
        return stored

    def add_call(self, stored: list[Any]) -> None:
        method, args = stored
        self._stored_calls.append(stored)
        self.calls.append((method, tuple(values.decode(args, f"call_envs({method!r})"))))
        self.version += 1

    def set(self, key: str, value: Any) -> bool:
        """Says whether anything changed. A value that is refused changes nothing."""
        credentials.refuse_literals({key: value})
        kinds = [kind for kind in CHANGEABLE if isinstance(self.settings, kind)]
        own = [name for kind in kinds for name in CHANGEABLE[kind].split()]
        if key not in own and not key.startswith(ARGUMENT):
            raise UsageError(
                f"`{key}` cannot change while a run trains. The nearest is `{nearest(key, own)}`. "
                f"These can: {', '.join(own)} and env_args.NAME."
            )
        if key in self.changed and repr(values.encode(self.changed[key])) == repr(
            values.encode(value)
        ):
            return False
        changed = self.changed | {key: value}
        if key.startswith(ARGUMENT):
            source = self._env(changed).source
            if not source.continues(self.source):
                same_spaces(self._plan.env_spec, source, self.settings.to_dict())
            self.source, self.env_version = source, self.env_version + 1
            self._forget_returns()
        else:
            self.settings = self._settings(changed)
            changed[key] = getattr(self.settings, key)
            for keys, why in self.settings.unused(self._plan.env_spec):
                if key in keys.split() and key not in self.changed:
                    log.warning("`%s` does nothing %s.", key, why)
        self.changed, self.version = changed, self.version + 1
        return True

    def _settings(self, changed: Mapping[str, Any]) -> Settings:
        started = self._plan.settings
        own = {key: value for key, value in changed.items() if not key.startswith(ARGUMENT)}
        return validate(type(started), started.to_dict() | own) if own else started

    def _env(self, changed: Mapping[str, Any]) -> ChosenEnv:
        own = {key: value for key, value in changed.items() if key.startswith(ARGUMENT)}
        if not own and (len(self._tracks) < 2 or not self.stage):
            return self._plan.envs.stages[self.stage]
        role = env_roles.trained(self._plan.envs.given, *self.reached)
        args = merge({"env_args": role["env_args"]}, own)
        return env_roles.chosen(role | args)

    @property
    def description(self) -> str:
        """Of the environment in the present stage."""
        return self._env({}).description

    @property
    def in_last_stage(self) -> bool:
        return self.stage >= self._plan.settings.last_stage

    def add_rollout(self, rollout_stats: RolloutStats) -> None:
        for stage_return in self._returns if rollout_stats.env_version == self.env_version else ():
            stage_return.add(rollout_stats.episodes)

    def tracks_done(self, metrics: Metrics) -> list[int]:
        """Those whose present stage has met its `until`, and is not their last."""
        return [
            index
            for index, (track, at) in enumerate(zip(self._tracks, self._places, strict=True))
            if at < len(track) - 1
            and self._is_done(self._stages[track[at]], self._returns[index], metrics)
        ]

    def _is_done(self, stage: Stage, stage_return: StageReturn, metrics: Metrics) -> bool:
        """`metrics` holds only episodes since the last change, and `scores` only its evaluation."""
        for group, returns in metrics.recent.by_group.items():
            is_early = len(returns) < min(stage.min_episodes, RECENT)
            if is_early and f"{group}/return_mean" in stage.until:
                return False
        known: dict[str, Any] = {"steps": metrics.sent, "episodes": metrics.episodes}
        known |= {f"{group}/steps": steps for group, steps in metrics.group_steps.items()}
        for key in (key for key in self.scores if key.startswith(STAGE_EVAL)):
            known[key.replace(STAGE_EVAL, "eval_", 1)] = self.scores[key]
        # A checkpoint keeps no `info` or results, so after a resume these count the new episodes.
        if enough := metrics.recent.count >= stage.min_episodes:
            known = metrics.progress() | info_means(metrics.recent.infos) | known
        for key in stage.until.keys() - known.keys():
            if not self._warned and (self.scores if key.startswith("eval_") else enough):
                self._warned, close = True, nearest(key, known)
                log.warning(
                    "The curriculum waits for `%s`, which no episode gives. The nearest is `%s`.",
                    *(key, close),
                )
        are_met = {key: key in known and known[key] >= least for key, least in stage.until.items()}
        if stage_return.key:
            are_met[stage_return.key] = stage_return.is_met
        return all(are_met.values())

    def next_stage(self, tracks: Iterable[int]) -> None:
        for index in tracks:
            self._places[index] += 1
        self.env_version, self.version = self.env_version + 1, self.version + 1
        self.source, self.scores, self._warned = self._env(self.changed).source, {}, False
        self._forget_returns()

    def _forget_returns(self) -> None:
        for stage_return, number in zip(self._returns, self.reached, strict=True):
            stage_return.begin(self._stages[number])
