"""What a trained model's critics expect from here on, for one agent or for a team."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from policies.errors import UsageError
from policies.model import Model
from policies.parts import BadValue
from policies.policy import Inputs, Policy
from policies.spec import CLOCK_PART


def serves_critics(policy: Policy, inputs: Inputs) -> bool:
    return all(part.name in inputs.obs for part in policy.spec.privileged)


def own_values(model: Model, group: str, inputs: Inputs) -> list[float]:
    """One for each row of `inputs`."""
    _refuse_missing_parts(model.policies[group], inputs)
    return model.value(group, inputs)[:, 0].tolist()


def features_of_agents(model: Model, inputs: Mapping[str, Inputs], agents: int) -> Tensor:
    """What a team's critic reads, where these `agents` are the whole team."""
    for group, own in inputs.items():
        _refuse_missing_parts(model.policies[group], own)
    return model.team_features(dict(inputs), torch.ones(1, agents, dtype=torch.bool))


def features_of_state(model: Model, obs: Mapping[Any, Any], global_state: Any, step: int) -> Tensor:
    """The same, for a critic of the global state. `obs`, by agent, stands in if there is none."""
    env_spec = model.env_spec
    if env_spec.state and global_state is None:
        raise UsageError("This critic reads the global state: pass global_state=env.state().")
    if env_spec.pooled and not env_spec.state:
        raise UsageError("Without env.state(), a team of pooled agents has no value here.")
    try:
        state = {part.name: part.encode([global_state]) for part in env_spec.state}
        for group, spec in ({} if state else env_spec.groups).items():
            for part in spec.parts:
                absent = np.zeros((1, *part.stored_shape), part.dtype)
                rows = [part.encode([obs[a]]) if a in obs else absent for a in spec.agents]
                state[f"{group}/{part.name}"] = np.concatenate(rows, axis=1)
    except BadValue as error:
        raise UsageError(f"The critic cannot take this: {error}.") from None
    state[CLOCK_PART] = np.full((1, 1), step, np.float32)
    return model.state_features({name: torch.from_numpy(part) for name, part in state.items()})


def team_value(model: Model, features: Tensor, timed: Mapping[str, Inputs]) -> float:
    """`timed` has the inputs of the groups whose episodes have a hidden horizon."""
    assert model.team is not None
    value = model.team.critic.in_reward_units(features)[0, 0]
    for group, inputs in timed.items():
        value += torch.as_tensor(model.horizon_value(group, inputs)).sum()
    return float(value)


def _refuse_missing_parts(policy: Policy, inputs: Inputs) -> None:
    if not serves_critics(policy, inputs):
        names = ", ".join(part.name for part in policy.spec.privileged)
        raise UsageError(f"The critic also reads {names}. Give the whole observation.")
