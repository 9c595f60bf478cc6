"""Builds the workers and the learner. torch is imported only there, not in the driver."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from learner.user_errors import naming_files
from policies.config import Exploration, ModelConfig
from policies.spec import EnvSpec
from rollick.algorithms.groups import guests
from rollick.algorithms.spec import Algorithm
from rollick.code import user_code
from rollick.config.schema import Settings
from rollick.loading.environments import timeout_here
from rollick.runtime import capacity
from rollick.training.players import Players
from rollout.config import WorkerConfig
from rollout.envs.entries import entry_parts
from rollout.envs.pool import Call
from rollout.pacer import Pacer

if TYPE_CHECKING:
    from rollick.training.learner_inputs import LearnerInputs
    from rollout.evaluation_worker import EvaluationWorker
    from rollout.opponents import Opposition


@dataclass(frozen=True)
class Builder:
    """It is sent to every actor. `settings` are as stored, and hold none of the user's objects.

    Training begins at the step `first_step`. A policy that `is_cloned` plays its own warmup.
    """

    algorithm: Algorithm
    settings: Settings
    env_spec: EnvSpec
    model_config: ModelConfig
    name: str
    make_env: Callable[[], Any] | None
    make_vector: Callable[[int], Any] | None
    players: Players | None = None
    first_step: int = 0
    is_cloned: bool = False

    def worker(
        self,
        start: int = 0,
        index: int = 0,
        generation: int = 0,
        calls: Sequence[Call] = (),
        env_version: int = 0,
    ) -> Any:
        """Neither a resumed run nor a replacement plays the same episodes again.

        `start` is the global step. Training and evaluation use disjoint seeds.
        """
        if self.make_env is None:
            return Pacer(start, self.settings.steps)
        from rollout.worker import Worker

        self._import_modules()
        exploration = self.exploration()
        config = self._worker_config(index, (self.settings.seed, index, start, 2 * generation + 1))
        sizes = self.env_spec, self.model_config, self.settings
        needs = [capacity.rollout_need(*sizes), *capacity.model_needs(*sizes, trained=False)]
        capacity.host_room().after(needs)
        return Worker(
            name=self.name,
            make_env=self.make_env,
            make_vector=self.make_vector,
            env_spec=self.env_spec,
            model_config=self.model_config,
            exploration=exploration,
            config=config,
            opposition=self._opposition(),
            calls=calls,
            env_version=env_version,
        )

    def evaluation_worker(self) -> "EvaluationWorker":
        from rollout.evaluation_worker import EvaluationWorker

        self._import_modules()
        config = self._worker_config(self.settings.all_workers, ())
        return EvaluationWorker(self.env_spec, self.model_config, config, self._opposition())

    def _import_modules(self, *more: Any) -> None:
        """Before any network is built, as a user's file may set torch's default device."""
        for make in (*self.model_config.custom, *more):
            user_code.loaded(make.func if isinstance(make, partial) else make)

    def _opposition(self) -> "Opposition | None":
        return self.players.opposition() if self.players else None

    def exploration(self) -> Exploration:
        settings = self.settings
        with naming_files(user_code.files_of(self.algorithm.exploration)):
            if not isinstance(exploration := self.algorithm.exploration(settings), Exploration):
                raise TypeError("`exploration` must return an Exploration")
        if not exploration.warmup:
            return exploration
        warmup = 0 if self.is_cloned else self.first_step + exploration.warmup
        return dataclasses.replace(exploration, warmup=warmup)

    def _worker_config(self, index: int, seed: tuple[int, ...]) -> WorkerConfig:
        settings = self.settings
        return WorkerConfig(
            envs_per_worker=settings.envs_per_worker,
            unroll=settings.unroll,
            index=index,
            seed=seed,
            step_timeout_s=timeout_here(settings.to_dict()),
            precision=settings.precision,
            workers=settings.workers,
            with_log_prob=self.algorithm.data == "rollouts",
            backend=settings.backend,
            device=settings.worker_device,
            needs_final_masks=self._bootstraps_over_actions,
            keeps_on=self._shared_device(),
            marks_waits=self.marks_waits,
            info=entry_parts(settings.info_shapes()),
            costs=tuple(settings.limits()),
            episodes_per_start=getattr(settings, "episodes_per_start", None),
        )

    @property
    def marks_waits(self) -> bool:
        """A team's rows hold the steps that an agent waits, and a burn-in reads over padding."""
        reads_on = self.model_config.has_memory and getattr(self.settings, "burn_in", 0) > 0
        return self.env_spec.has_waiting and bool(reads_on or self.model_config.team != "none")

    @property
    def _bootstraps_over_actions(self) -> bool:
        """Whether a final observation's value depends on which actions are legal there."""
        algorithm = self.algorithm
        learns_online = algorithm.data in ("rollouts", "replay")
        has_no_values = (algorithm.head, algorithm.critic) == ("stochastic", "none")
        values_states = algorithm.critic == "value" or algorithm.team == "critic"
        return bool(guests(self.settings)) or (
            learns_online and not (has_no_values or values_states)
        )

    def _shared_device(self) -> str | None:
        """The learner's device, if it takes a batched simulator's rollouts in this process."""
        from learner.device.choice import choose_device

        settings = self.settings
        if settings.workers or not self.env_spec.batched or settings.backend == "compiled":
            return None
        return "cuda" if choose_device(settings.device).name == "cuda" else None

    def for_learner(self) -> "Builder":
        """Without the environment, whose code the learner's node may lack, unless it needs one."""
        make_env = self.make_env if getattr(self.settings, "her", False) else None
        return dataclasses.replace(self, make_env=make_env, make_vector=None, players=None)

    def learner(
        self, inputs: "LearnerInputs", state: Mapping[str, Any] | None = None, rank: int = 0
    ) -> Any:
        """A Learner, or with `groups` SeparateLearners. With `state`, it goes on from there."""
        from rollick.training.learner_builder import build_learner
        from rollout.process_state import TorchModes

        self._import_modules(*(make for make, _ in (*inputs.losses, *inputs.signals.values())))
        TorchModes.ours(threads=TorchModes.current().threads).swap()
        return build_learner(self, inputs, state, rank)
