"""The environments of a run: one for each stage of training, and evaluation's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from policies.errors import UsageError
from policies.spec import EnvSpec
from rollick.algorithms import pairings
from rollick.algorithms.registry import find_algorithm
from rollick.config.schema import Settings
from rollick.loading import env_roles
from rollick.loading.env_settings import NO_ENV, ChosenEnv
from rollick.loading.environments import Env
from rollick.loading.same_spaces import same_spaces


@dataclass(frozen=True)
class Environments:
    """One for each stage of training. `given` are the settings that they were chosen by.

    `evaluation` is None if it is training's. A stage that ends on a result of evaluation has one of
    the `stage_evaluations`.
    """

    given: dict[str, Any]
    stages: list[ChosenEnv]
    evaluation: ChosenEnv | None
    stage_evaluations: dict[int, ChosenEnv]

    @classmethod
    def of(cls, settings: Settings, env: Env | None) -> "Environments":
        given = settings.to_dict() | {"env": env}
        if env is None and find_algorithm(settings.algo)[1].is_offline:
            pairings.refuse_without_env(settings)
            return cls(given, [NO_ENV], None, {})
        if env is None and settings.data:
            raise UsageError(
                f"{settings.algo} needs an environment beside `data`. To learn from that alone, "
                "use offline_iql, cql or bc."
            )
        count = max(len(settings.curriculum), 1)
        stages = [env_roles.chosen(env_roles.trained(given, stage)) for stage in range(count)]
        evaluation = None
        if settings.is_evaluated_apart:
            evaluation = env_roles.chosen(env_roles.evaluated(given))
        stage_evaluations = {
            number: env_roles.chosen(env_roles.evaluated(given, number))
            for number, stage in enumerate(settings.curriculum[:-1])
            if any(key.startswith("eval_") for key in stage.until)
        }
        return cls(given, stages, evaluation, stage_evaluations)

    def refuse_other_spaces(self, env_spec: EnvSpec, values: Mapping[str, Any]) -> None:
        others = {f"Stage {n} of `curriculum`": one for n, one in enumerate(self.stages) if n}
        for who, one in (others | {"Evaluation": self.evaluation}).items():
            if one and not one.source.continues(self.stages[0].source):
                same_spaces(env_spec, one.source, values, who)
