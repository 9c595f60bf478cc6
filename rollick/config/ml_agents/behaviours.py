"""One behaviour's section of a trainer file, as Rollick's settings with dotted keys."""

import math
from collections.abc import Iterator
from typing import Any

from policies.spec import EnvSpec, Spec
from rollick.config.ml_agents.schema import Behaviour, Curiosity, Gail, Network, Poca, Sac, Signal
from rollick.config.validation import BadSetting

# Where ML-Agents' linear schedules of these end.
LAST_EPSILON, LAST_BETA = 0.1, 1e-5
# Its ppo divides a continuous action by this, so that a deviation of 1 stays inside the range.
ACTION_SCALE = 3
# Its sac aims at this share of a branch's greatest entropy.
ENTROPY_SHARE = 0.2
FOR_EVER = 10**15

Values = dict[str, Any]


def translate(behaviour: Behaviour, spec: Spec) -> Values:
    """All but the size of a rollout and the number of steps, which concern the whole run."""
    hyper, network = behaviour.hyperparameters, behaviour.network_settings
    values: Values = {
        "lr": hyper.learning_rate,
        "lr_schedule": hyper.learning_rate_schedule,
        "normalize_observations": network.normalize,
        "model.hidden": network.hidden,
        "model.activation": "relu",
        "model.memory": "lstm" if network.memory else "none",
    }
    if network.memory:  # theirs counts both the hidden and the cell state
        values["model.memory_size"] = network.memory.memory_size // 2
    values |= _sac(hyper, spec) if isinstance(hyper, Sac) else _ppo(hyper, spec)
    return values | _rewards(behaviour) | _cloning(behaviour)


def _ppo(hyper: Poca, spec: Spec) -> Values:
    """ML-Agents averages the policy's loss over an action's parts, and the entropy over its
    continuous dimensions. Ours are sums, so the entropy's weight is scaled to match.
    """
    parts = spec.continuous + len(spec.branches)
    values: Values = {
        "batch_decisions": max(hyper.buffer_size, hyper.batch_size),
        "minibatch": hyper.batch_size,
        "epochs": hyper.num_epoch,
        "lam": hyper.lambd,
        "clip": hyper.epsilon,
        "clip_final": 1.0,
        "clip_each_part": True,
        "entropy_weight": hyper.beta * parts / max(spec.continuous, 1),
    }
    if hyper.epsilon_schedule == "linear":
        values["clip_final"] = min(LAST_EPSILON / hyper.epsilon, 1.0)
    if hyper.beta:
        is_linear = hyper.beta_schedule == "linear"
        values["entropy_final"] = min(LAST_BETA / hyper.beta, 1.0) if is_linear else 1.0
    return values | ({"std_start": 1 / ACTION_SCALE} if spec.continuous else {})


def _sac(hyper: Sac, spec: Spec) -> Values:
    """A row of the replay holds a step of each of the group's agents."""
    agents = len(spec.agents)
    values: Values = {
        "minibatch": math.ceil(hyper.batch_size / agents),
        "replay_size": math.ceil(hyper.buffer_size / agents),
        "updates_per_step": 1 / hyper.steps_per_update,
        "tau": hyper.tau,
        "entropy_weight": hyper.init_entcoef,
        "normalize_rewards": False,  # so that `init_entcoef` is in the rewards' own units
        "n_step": 1,
    }
    return values | ({"entropy_share": ENTROPY_SHARE} if spec.branches else {})


def _signals(behaviour: Behaviour) -> dict[str, Signal]:
    return {name: signal for name, signal in behaviour.reward_signals if signal}


def _rewards(behaviour: Behaviour) -> Values:
    signals, extrinsic = _signals(behaviour), behaviour.reward_signals.extrinsic
    gamma = next(iter(signals.values())).gamma
    values: Values = {"gamma": gamma, "rewards.env.weight": extrinsic.strength if extrinsic else 0}
    # A signal there learns in every epoch, and here in one pass of as many gradient steps.
    hyper = behaviour.hyperparameters
    minibatch = math.ceil(hyper.batch_size / getattr(hyper, "num_epoch", 1))
    for name, signal in signals.items():
        if not isinstance(signal, Curiosity):
            continue
        own = {"weight": signal.strength, "lr": signal.learning_rate, "hidden": signal.hidden}
        own["minibatch"] = minibatch
        if signal.gamma != gamma:
            own["gamma"] = signal.gamma
        if isinstance(signal, Gail):
            own |= {"demos": signal.demo_path, "actions": signal.use_actions}
            own["vail"] = signal.use_vail
        values[f"rewards.{name}"] = own
    return values


def _cloning(behaviour: Behaviour) -> Values:
    if not (cloning := behaviour.behavioral_cloning):
        return {}
    own = {
        "demos": cloning.demo_path,
        "weight": cloning.strength,
        "steps": cloning.steps or FOR_EVER,
        "minibatch": cloning.batch_size or behaviour.hyperparameters.batch_size,
    }
    if memory := behaviour.network_settings.memory:
        own["sequence"] = max(memory.sequence_length, 2)
    return {"bc": own}


def refuse_unsupported(behaviour: Behaviour, env_spec: EnvSpec, group: str, place: str) -> None:
    """`place` is the key of the behaviour's section."""
    for name, why in _unsupported(behaviour, env_spec, group):
        key = f"{place}.{name}"
        raise BadSetting(f"Rollick cannot honour `{key}`: {why}.", key)


def _unsupported(behaviour: Behaviour, env_spec: EnvSpec, group: str) -> Iterator[tuple[str, str]]:
    hyper, signals = behaviour.hyperparameters, _signals(behaviour)
    spec, has_goal = env_spec.groups[group], group in env_spec.goals
    yield from _in_network(behaviour.network_settings, spec, has_goal, "network_settings")
    if behaviour.self_play and behaviour.self_play.team_change and not env_spec.sides:
        yield "self_play.team_change", "outside Unity, sides change with each game. Leave it out"
    if behaviour.network_settings.deterministic:
        why = "training draws its actions. The exported model has deterministic outputs too"
        yield "network_settings.deterministic", f"{why}, so leave it out"
    if behaviour.init_path:
        why = "ML-Agents' checkpoints hold other networks"
        yield "init_path", f"{why}. To begin with a run of Rollick's, set `start_from`"
    if getattr(hyper, "shared_critic", False):
        yield "hyperparameters.shared_critic", "a critic has its own hidden layers. Leave it out"
    if getattr(hyper, "epsilon_schedule", "") == "linear" and hyper.epsilon < LAST_EPSILON:
        why = f"it would raise `epsilon` to {LAST_EPSILON}, and ours can only fall"
        yield "hyperparameters.epsilon_schedule", f"{why}. Set it to constant"
    if not signals:
        yield "reward_signals", "it names no reward. Add `extrinsic`"
    for name, signal in signals.items():
        key = f"reward_signals.{name}"
        if isinstance(signal, Curiosity):
            network = signal.network_settings
            yield from _in_network(network, spec, has_goal, f"{key}.network_settings")
        if isinstance(hyper, Sac) and signal.gamma != next(iter(signals.values())).gamma:
            yield f"{key}.gamma", "sac learns the sum of the signals. Give all the same `gamma`"
    signals_learn = isinstance(hyper, Sac) and signals.keys() - {"extrinsic"}
    if signals_learn and hyper.reward_signal_steps_per_update not in (None, hyper.steps_per_update):
        why = "signals learn whenever the policy does. Leave it out"
        yield "hyperparameters.reward_signal_steps_per_update", why
    if cloning := behaviour.behavioral_cloning:
        why = "cloning is a term in each of the policy's own gradient steps. Leave it out"
        if cloning.samples_per_update:
            yield "behavioral_cloning.samples_per_update", why
        if cloning.num_epoch not in (None, 0, getattr(hyper, "num_epoch", 1)):
            yield "behavioral_cloning.num_epoch", why


def _in_network(
    network: Network, spec: Spec, has_goal: bool, key: str
) -> Iterator[tuple[str, str]]:
    if has_goal and network.goal_conditioning_type == "hyper":
        why = "there is no hypernetwork. Set it to none, which makes the goal an ordinary input"
        yield f"{key}.goal_conditioning_type", why
    has_images = any(part.kind == "image" for part in spec.parts)
    if has_images and network.vis_encode_type not in ("simple", "nature_cnn"):
        why = f"there is no {network.vis_encode_type}. Use simple, or your own `model.encoder`"
        yield f"{key}.vis_encode_type", why
