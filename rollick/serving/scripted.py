"""Asks a scripted policy about one observation, in the form in which an estimate asks it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from policies.action_selection import Choice
from policies.policy import Inputs
from policies.spec import Spec
from rollick.demos.observations import as_given
from rollick.demos.table_scripts import action_of
from rollout.envs.base import FAILURES, crashed
from rollout.scripts import Script, ScriptRunner

Instance = Callable[[Any, Any], Any]


class Scripted(ScriptRunner):
    def __init__(self, script: Script, spec: Spec) -> None:
        super().__init__(script, dataclasses.replace(spec, parts=spec.seen), (0,))

    def begin(self, agent: Any) -> Instance:
        """What answers for one agent's episode."""
        try:
            return self._policy_for(agent)
        except FAILURES as error:
            raise crashed(self._script.name, error) from error

    def answer(self, instance: Instance, inputs: Inputs, new: Mapping[str, Any]) -> Choice:
        """For one row. `new` has a table's categories that `inputs` cannot hold."""
        spec, mask = self._spec, None if inputs.mask is None else inputs.mask.numpy()
        (given,) = as_given(spec, {p.name: inputs.obs[p.name].numpy() for p in spec.parts}, mask)
        if new:
            given.update(new)
        legal = None if mask is None else mask[0]
        try:
            action = instance(given, None if legal is None else legal.copy())
        except FAILURES as error:
            raise crashed(self._script.name, error) from error
        if spec.table:
            action = action_of(self._script, spec, action)
        continuous, discrete = self._checked(action, legal)
        return Choice(continuous[None], discrete[None])
