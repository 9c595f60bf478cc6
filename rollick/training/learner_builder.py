"""Builds the learner from the settings. This runs in the learner's own process."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from learner.algorithms.base import Context, Loss, Update
from learner.cloning import Cloning, CloningConfig
from learner.decisions import DecisionBatches
from learner.device.choice import choose_device
from learner.device.cuda_graphs import CudaRecorder
from learner.learner import Learner, LearnerConfig
from learner.replay.buffer import Replay
from learner.replay.dataset import Dataset
from learner.replay.layout import ReplayConfig
from learner.rewards.costs import Costs
from learner.rewards.curiosity import Curiosity
from learner.rewards.gail import Gail, GailConfig
from learner.rewards.rnd import Rnd
from learner.rewards.signal import RewardSignal
from learner.rewards.streams import Stream, Streams
from learner.self_play import OpponentPool, SelfPlayConfig
from learner.separate import GroupLearner, SeparateLearners, arrays_of_group
from learner.sharing import Share
from learner.statistics import Statistics
from learner.user_errors import naming_files
from policies.backends.compiled import choose_backend
from policies.config import WORTH_THREADS, Weights
from policies.errors import UsageError
from policies.heads import make_policy
from policies.model import Model, load_arrays, set_precision, to_arrays, use_kernels
from rollick.algorithms import ALGORITHMS
from rollick.algorithms.groups import GUEST, guests, settings_of
from rollick.code import user_code
from rollick.config.reward_schema import GailSettings, NoveltySettings, SignalSettings
from rollick.config.schema import (
    BcSettings,
    OffPolicySettings,
    OnPolicySettings,
    ReplaySettings,
    RewardedSettings,
    Settings,
)
from rollick.loading.goals import open_hindsight
from rollick.runtime import capacity
from rollick.system.process import cores
from rollick.training.builder import Builder
from rollick.training.learner_inputs import LearnerInputs
from rollout.batch import Demos

NEVER = 10**15
LARGE_MINIBATCH = 512
# How often in a run the multipliers of constraints may change.
MOST_MULTIPLIER_STEPS = 100
# With this many uses of a weight for each step, even a small network keeps the workers waiting.
WORTH_THREADS_BY_STEP = 10**6


def build_learner(
    builder: Builder, inputs: LearnerInputs, state: Mapping[str, Any] | None, rank: int
) -> Learner | SeparateLearners:
    device = choose_device(
        "cpu" if builder.settings.backend == "compiled" else builder.settings.device
    )
    seed = (builder.settings.seed + (state["steps"] if state else 0)) % 2**63
    # `torch.manual_seed` also seeds the GPU, which a learner on the CPU must leave alone.
    set_seed = torch.manual_seed if device.name == "cuda" else torch.default_generator.manual_seed
    set_seed(seed)
    with capacity.explaining_out_of_memory("learner"), naming_files(_user_files(builder, inputs)):
        learner: Learner | SeparateLearners
        if builder.settings.groups:
            learner = _separate_learners(device.name, builder, inputs)
        else:
            learner = learner_on(device.name, builder, inputs, rank)
        learner.notices.insert(0, device.notice)
        if state:
            learner.restore(state)
    if rank:  # the learners begin with the same weights, and then draw differently
        set_seed(_seed_of(rank))
    return learner


def _seed_of(rank: int) -> int:
    return hash((torch.initial_seed(), rank)) % 2**63 if rank else torch.initial_seed()


def _separate_learners(device: str, builder: Builder, inputs: LearnerInputs) -> SeparateLearners:
    groups, threads = {}, 1
    for group, spec in builder.env_spec.groups.items():
        is_guest = group in guests(builder.settings)
        own = dataclasses.replace(
            builder,
            algorithm=ALGORITHMS[GUEST] if is_guest else builder.algorithm,
            settings=settings_of(builder.settings, group).with_value("self_play", False),
            env_spec=dataclasses.replace(builder.env_spec, groups={group: spec}),
            model_config=builder.model_config.of(group),
        )
        policy = arrays_of_group(inputs.policy, group)
        learner = learner_on(device, own, dataclasses.replace(inputs.groups[group], policy=policy))
        groups[group] = GroupLearner(learner, set(builder.settings.groups.get(group, ())))
        threads = max(threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    learners = SeparateLearners(groups)
    learners.opponent_pool = _opponent_pool(builder.settings, learners.weights)
    return learners


def learner_on(device: str, builder: Builder, inputs: LearnerInputs, rank: int = 0) -> Learner:
    share, batches = Share(rank, builder.settings.learners), _decision_batches(builder.settings)
    builder = dataclasses.replace(builder, settings=_shared(builder.settings, share))
    settings = builder.settings
    compiled, notice = choose_backend(settings.backend) if device == "cpu" else (False, None)
    # What cannot fit is refused first, because initialising a large model takes minutes.
    replay_config = _replay_config(builder, device, share)
    model = _model(builder, inputs, device)
    replay = Replay(model, replay_config, _seed_of(rank)) if replay_config else None
    if compiled:  # before the update copies the model as its target
        use_kernels(model)
    torch.set_flush_denormal(True)  # Adam's moments of idle units decay into these slow numbers
    torch.set_num_threads(settings.threads or _threads(builder, model))

    cloning, statistics = _cloning(builder, inputs, model), Statistics()
    if cloning and inputs.script:
        cloning.learn_alone()
        model.set_deviation(inputs.script.noise)
        cloning = cloning if inputs.script.until else None
    streams = Streams(model, _streams(builder, inputs, model), statistics, _costs(settings))
    data, held_out = (_dataset(builder, inputs, model, name, rank) for name in ("data", "held_out"))
    context = Context(model, streams, statistics, replay, cloning, data, held_out)
    if isinstance(settings, ReplaySettings) and settings.her:
        assert builder.make_env
        hindsight = open_hindsight(builder.make_env, builder.env_spec, settings.her_share)
        context = context._replace(hindsight=hindsight)
    update = builder.algorithm.update(context, settings)
    if not isinstance(update, Update):
        raise TypeError("the Algorithm's `update` must be a subclass of Update")
    config = LearnerConfig(
        steps=settings.steps,
        lr=settings.lr,
        lr_final=settings.lr_final,
        lr_schedule=settings.lr_schedule,
        max_grad_norm=settings.max_grad_norm,
        reward_clip=settings.reward_clip if isinstance(settings, RewardedSettings) else None,
        overlap=not isinstance(settings, OnPolicySettings) or settings.overlap,
        freeze_statistics=settings.observation_statistics == "freeze",
        user_files=_user_files(builder, inputs),
        share=share,
        peer_timeout_s=settings.wait_timeout_s,
    )
    beside = cloning if builder.algorithm.data != "demonstrations" else None
    learner = Learner(update.to(device), config, beside, _added_losses(inputs, model, device))

    _allow_training_mode(builder, learner)
    if notice:
        learner.notices.append(notice)
    if compiled:
        learner.use_kernels()
    if device == "cuda" and settings.graphs and share.learners == 1:
        learner.step.record_with(CudaRecorder())
    learner.batches, learner.steps = batches, inputs.spent
    learner.opponent_pool = _opponent_pool(settings, learner.weights)
    return learner


def _decision_batches(settings: Settings) -> DecisionBatches | None:
    if isinstance(settings, OnPolicySettings) and settings.batch_decisions:
        return DecisionBatches(settings.batch_decisions, settings.minibatch)
    return None


def _opponent_pool(settings: Settings, untrained: Callable[[], Weights]) -> OpponentPool | None:
    if not (isinstance(settings, RewardedSettings) and settings.self_play):
        return None
    config = SelfPlayConfig(
        seed=settings.seed,
        size=settings.self_play_pool,
        every_steps=settings.self_play_every_steps or NEVER,
        latest=settings.self_play_latest,
        swap_steps=settings.self_play_swap_steps,
    )
    return OpponentPool(config, untrained().vector)


def _shared(settings: Settings, share: Share) -> Settings:
    """`minibatch` counts the samples of all learners. An update gets that of one."""
    if share.learners == 1:
        return settings
    minibatch = share.width(settings.minibatch)
    if isinstance(settings, OnPolicySettings):  # padding must not add steps to an epoch
        columns = settings.batch // settings.unroll
        minibatch = math.ceil(settings.minibatch * share.width(columns) / columns)
    return settings.model_copy(update={"minibatch": minibatch})


def _user_files(builder: Builder, inputs: LearnerInputs) -> list[str]:
    algorithm = builder.algorithm
    losses = [user_code.loaded(make) for make, _ in inputs.losses]
    return user_code.files_of(algorithm.update, algorithm.head, algorithm.critic, *losses)


def _model(builder: Builder, inputs: LearnerInputs, device: str) -> Model:
    config, settings = builder.model_config, builder.settings
    # Parts of a user's module may be frozen later, and then have no gradient or moments.
    copies = capacity.ACTING_COPIES if any(config.custom) else capacity.TRAINED_COPIES
    with capacity.weights_within(capacity.room_on(device), copies, config):
        model = Model(builder.env_spec, config)
    if isinstance(settings, OnPolicySettings):
        model.set_deviation(settings.std_start)
    if inputs.policy:
        others = {k: a for k, a in to_arrays(model).items() if not k.startswith("policy.")}
        load_arrays(model, others | inputs.policy)
    set_precision(model.to(device), settings.precision, torch.device(device))
    return model


def _threads(builder: Builder, model: Model) -> int:
    """A weight counts once for each item of a set, and more often in a very large minibatch."""
    items = max([1, *(part.shape[0] for part in builder.env_spec.parts if part.kind == "set")])
    uses = items * max(builder.settings.minibatch // LARGE_MINIBATCH, 1)
    weights = sum(parameter.numel() for parameter in model.parameters())
    replayed = getattr(builder.settings, "updates_per_step", 0) * builder.settings.minibatch
    if uses * weights < WORTH_THREADS and replayed * weights < WORTH_THREADS_BY_STEP:
        return 1
    # With a replay, sets or very large minibatches, the workers wait most of the time.
    is_even = builder.algorithm.data == "rollouts" and uses == 1
    busy = builder.settings.workers // (1 if is_even else 2)
    return max((cores() - busy) // builder.settings.learners, 1)


def _replay_config(builder: Builder, device: str, share: Share) -> ReplayConfig | None:
    """Also refuses a model or a batch that cannot fit. The replay gets what they leave."""
    settings = builder.settings
    sizes = builder.env_spec, builder.model_config, settings
    batch = capacity.batch_need(*sizes)
    needs = [*capacity.model_needs(*sizes, trained=True), *capacity.minibatch_needs(*sizes)]
    # The batch is there twice: as it arrived, and joined into one.
    spare = {
        device: capacity.room_on(device).after([*needs, batch._replace(nbytes=2 * batch.nbytes)])
    }
    if device != "cpu":
        spare["cpu"] = capacity.host_room().after([batch])
    if not isinstance(settings, ReplaySettings):
        return None
    device = device if settings.replay_on_device else "cpu"
    envs = settings.envs_per_worker
    return ReplayConfig(
        replay_size=math.ceil(settings.replay_size * share.width(envs) / envs),
        unroll=settings.unroll,
        n_step=settings.n_step,
        burn_in=settings.burn_in,
        prioritized=settings.prioritized,
        priority_exponent=settings.priority_exponent,
        priority_correction=settings.priority_correction,
        warmup=settings.warmup,
        save_replay=bool(settings.save_replay),
        all_envs=share.width(envs) * settings.all_workers,
        free_bytes=spare[device].nbytes / (share.learners if device == "cpu" else 1),
        device=device,
        share=share,
        is_copy=not share.own(envs),
        marks_waits=builder.marks_waits,
        info=settings.info_shapes(),
        extras=_example_extras(builder),
    )


def _example_extras(builder: Builder) -> dict[str, dict[str, np.ndarray]]:
    """One row of each policy's extras. Only a user's policy has any."""
    if not builder.model_config.custom.head:
        return {}
    found = {}
    for group, spec in builder.env_spec.groups.items():
        extras = make_policy(spec, builder.model_config).example_extras()
        found[group] = {name: extra[0].numpy() for name, extra in extras.items()}
    if builder.settings.data and any(found.values()):
        raise UsageError("Logged `data` has none of this policy's extras. Leave out one of them.")
    return found


def _dataset(
    builder: Builder, inputs: LearnerInputs, model: Model, section: str, rank: int
) -> Dataset | None:
    settings, config = builder.settings, builder.model_config
    if section not in inputs.demos or not isinstance(settings, OffPolicySettings):
        return None
    window = settings.burn_in + settings.unroll if config.has_memory else settings.n_step
    return Dataset(
        inputs.demos[section],
        model,
        window=window,
        burn_in=settings.burn_in,
        seed=_seed_of(rank),
    )


def _cloning(builder: Builder, inputs: LearnerInputs, model: Model) -> Cloning | None:
    if "bc" not in inputs.demos:
        return None
    settings, sequence = builder.settings, builder.settings.bc.sequence
    config, held_out = CloningConfig(settings.minibatch), None
    if isinstance(settings, RewardedSettings):
        bc = settings.bc
        config = CloningConfig(math.ceil(bc.minibatch / settings.learners), bc.weight, bc.steps)
    if inputs.script:
        config = dataclasses.replace(config, steps=inputs.script.until, noise=inputs.script.noise)
    if isinstance(settings, BcSettings) and "held_out" in inputs.demos:
        held_out = _to_imitate(inputs.demos["held_out"], model, sequence)
    return Cloning(model, _to_imitate(inputs.demos["bc"], model, sequence), config, held_out)


def _to_imitate(demos: dict[str, Demos], model: Model, window: int = 1) -> Dataset:
    device = next(model.parameters()).device
    if model.config.memory == "attention":  # the burn-in must fill its window as acting does
        window = max(window, 2 * model.config.memory_window)
    return Dataset(demos, model, window=window, burn_in=window // 2, device=device)


def _streams(builder: Builder, inputs: LearnerInputs, model: Model) -> list[Stream]:
    settings = builder.settings
    if not isinstance(settings, RewardedSettings):
        return [Stream("env", weight=1.0, gamma=1.0)]

    def signal(name: str, own: SignalSettings, gamma: float, group: str) -> RewardSignal:
        spec = builder.env_spec.groups[group]
        if isinstance(own, GailSettings):
            config = GailConfig(own.hidden, own.actions, own.vail, own.form, own.penalty, gamma)
            shown = _to_imitate({group: inputs.demos["gail"][group]}, model)
            return Gail(spec, shown, group, config)
        if isinstance(own, NoveltySettings):
            return (Rnd if name == "rnd" else Curiosity)(spec, own.hidden)
        make, args = inputs.signals[name]
        return make(spec, **args)

    streams = []
    for name, own in settings.streams().items():
        gamma = settings.gamma if own.gamma is None else own.gamma
        if isinstance(own, SignalSettings):
            make = partial(signal, name, own, gamma)
            minibatch = math.ceil(own.minibatch / settings.learners)
            streams.append(Stream(name, own.weight, gamma, make, own.lr, minibatch))
        else:
            streams.append(Stream(name, own.weight, gamma))
    return streams


def _costs(settings: Settings) -> Costs | None:
    """Multipliers that change faster than the target critics follow would only swing."""
    if not settings.constraints:
        return None
    period = settings.steps / MOST_MULTIPLIER_STEPS
    if isinstance(settings, OffPolicySettings):
        period = max(period, 1 / (getattr(settings, "tau", 1) * settings.updates_per_step))
    return Costs(settings.limits(), period)


def _added_losses(inputs: LearnerInputs, model: Model, device: str) -> dict[str, dict[str, Loss]]:
    """By group and metric. The class `ActionPrior` has the metric `action_prior_loss`."""
    added: dict[str, dict[str, Loss]] = {}
    for group, policy in model.policies.items():
        for make, args in inputs.losses:
            loss, own = make(policy, **args).to(device), added.setdefault(group, {})
            stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(loss).__name__).lower()
            name = f"{stem.removesuffix('_loss')}_loss"
            own[f"{name}_{len(own)}" if name in own else name] = loss
    return added


def _allow_training_mode(builder: Builder, learner: Learner) -> None:
    """Modules with `training_mode = True` are in it during a gradient step's loss."""
    asking = [m for m in learner.model.modules() if getattr(m, "training_mode", False)]
    if builder.algorithm.allows_training_mode:
        learner.step.in_training_mode = asking
    elif asking:
        message = (
            f"{type(asking[0]).__name__} asks for training mode, and stays in evaluation mode: "
            f"{builder.settings.algo} must compute the very policy that acted."
        )
        learner.notices.append((logging.WARNING, message))
