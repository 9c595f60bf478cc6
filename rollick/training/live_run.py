"""The `run` that a callback gets as its second argument."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rollick.code import user_code

if TYPE_CHECKING:
    from rollick.agent import Agent
    from rollick.training.trainer import Trainer


class Run:
    """A run that is training. What is done through it outlives a lost worker and `resume`."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def call_envs(self, method: str, *args: Any, keep: bool = True) -> list[Any]:
        """Calls a method of every training environment, and returns what each returned.

        An environment that is made later gets all the earlier calls, in their order. Pass
        `keep=False` for a call that only reads.
        """
        return self._trainer.call_envs((method, args), keep)

    def set(self, key: str, value: Any) -> None:
        """Changes a setting, such as `lr` or `env_args.NAME`, from the next batch on."""
        self._trainer.set(key, value)

    def agent(self) -> "Agent":
        """A copy of the policy as it is now, like the one that `rollick.load` gives."""
        from rollick.agent import from_arrays

        plan = self._trainer.plan
        arrays, mode = self._trainer.learner.model_arrays(), self._trainer.evaluations.mode
        return from_arrays(plan.env_spec, plan.model_config, arrays, mode.greedy)


def takes_run(callback: Callable[..., Any]) -> bool:
    """Only a callback that requires a second argument gets one."""
    try:
        parameters = inspect.signature(user_code.loaded(callback)).parameters.values()
    except ValueError:  # written in C
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(parameter.default is parameter.empty for parameter in positional) > 1
