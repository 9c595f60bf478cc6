"""A trained policy, for use in the user's own program."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch

from policies import action_selection
from policies.config import ModelConfig
from policies.errors import UsageError
from policies.model import Model, load_arrays, to_arrays
from policies.policy import Inputs, Output
from policies.spec import EnvSpec, Spec
from rollick import agent_values
from rollick.agent_inputs import Encoded, Query, encode, fits, inputs_of, row_counts
from rollick.algorithms.resolve import with_classes_of
from rollick.code.stored_code import Code
from rollick.loading.custom_model import find_custom
from rollick.loading.stored_run import open_run
from rollick.output import console
from rollick.store import checkpoints
from rollout.batch import map_arrays
from rollout.inference import RecurrentState
from rollout.process_state import Acting, ProcessState

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def load(run: str | os.PathLike[str], best: bool = False, trust: bool = False) -> "Agent":
    """A run's latest or best policy, or a checkpoint file's. It needs no Ray or environment."""
    console.speak_up()
    return agent_of(open_run(run, best, trust=trust))


def agent_of(checkpoint: checkpoints.Checkpoint) -> "Agent":
    # The agent keeps what it is made of, so that it can be pickled. It needs no more than this.
    checkpoint = dataclasses.replace(
        checkpoint,
        settings={name: checkpoint.settings[name] for name in ("algo", "model")},
        learner={"model": checkpoint.learner["model"]},
        counters={},
        trained_with={},
    )
    agent = _agent_of(restore_model(checkpoint), checkpoint.greedy)
    agent._recipe = agent_of, (checkpoint,)
    if checkpoint.model_config.critic == "custom":
        agent._with_critics = functools.cache(functools.partial(restore_model, checkpoint, True))
    return agent


def from_arrays(
    env_spec: EnvSpec, config: ModelConfig, arrays: Mapping[str, np.ndarray], greedy: bool = True
) -> "Agent":
    with ProcessState(ours=True):
        load_arrays(model := Model(env_spec, config), arrays)
    return _agent_of(model.requires_grad_(False), greedy)


def _agent_of(model: Model, greedy: bool) -> "Agent":
    if not model.env_spec.table:
        return Agent(model, greedy)
    from rollick.table_agent import TableAgent

    return TableAgent(model, greedy)


def restore_model(checkpoint: checkpoints.Checkpoint, custom_critics: bool = False) -> Model:
    """The code of a user's algorithm is run only for a custom head, or for `custom_critics`."""
    config, arrays = checkpoint.model_config, checkpoint.learner["model"]
    custom = find_custom(checkpoint.settings["model"]).makers
    if config.head == "custom" or custom_critics:
        algorithm = Code(**checkpoint.code["algorithm"]).named(checkpoint.settings["algo"])
        custom = with_classes_of(algorithm, custom)
    elif config.critic == "custom":
        arrays = {name: array for name, array in arrays.items() if not name.startswith("critic.")}
    with ProcessState(ours=True):
        model = Model(checkpoint.env_spec, dataclasses.replace(config, custom=custom))
        load_arrays(model, arrays)
    return model.requires_grad_(False)


def _acting(method: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Runs `method` without gradients, and without the caller's autocast and default dtype."""

    @functools.wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with Acting(torch.get_num_threads()):
            return method(*args, **kwargs)

    return call


class Decision(NamedTuple):
    """What a group's policy chose for its `queries`, with a row for each."""

    group: str
    queries: list[Query]
    inputs: Inputs
    output: Output
    choice: action_selection.Choice

    def states(self) -> list[RecurrentState | None]:
        """Each query's state for the next call, which is None for a policy without memory."""
        rows = range(len(self.queries))
        if self.output.memory is None:
            return [None for _ in rows]
        arrays = self.output.memory.numpy(), self.choice.continuous, self.choice.discrete
        # Copies, as a view would keep all the other rows in memory too.
        return [RecurrentState(*[array[row : row + 1].copy() for array in arrays]) for row in rows]


def _scatter(items: list[dict[Any, Any]], queries: list[Query], values: Iterable[Any]) -> None:
    """Puts each query's value into its item of the call, under its agent."""
    for query, value in zip(queries, values, strict=True):
        items[query.item][query.agent] = value


class Agent:
    """Takes observations as the environment gives them, and gives actions as it takes them.

    With several agents, observations, masks and results are keyed as the environment keys them,
    and may cover only some. `state` is None at an episode's start, and afterwards what the last
    call returned. The agent itself keeps none, so threads can share it.

    `greedy` is the checkpoint's mode. It holds for every call that does not give its own.
    """

    def __init__(self, model: Model, greedy: bool = True) -> None:
        self.greedy = greedy
        self._with_critics: Callable[[], Model] = lambda: model
        self._recipe: tuple[Callable[..., Agent], tuple[Any, ...]] | None = None
        self._model, self._env_spec = model, model.env_spec
        self._has_sets = any(part.kind == "set" for part in model.env_spec.parts)
        groups = {} if model.env_spec.pooled else model.env_spec.groups
        self._groups = {agent: group for group, spec in groups.items() for agent in spec.agents}
        self._resized: dict[str, Agent] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """It is built again from arrays and stored source, which another process may lack."""
        model = self._model
        make, args = self._recipe or (from_arrays, (model.env_spec, model.config, to_arrays(model)))
        return make, args, {"greedy": self.greedy}

    @_acting
    def act(
        self, obs: Any, state: Any = None, mask: Any = None, greedy: bool | None = None
    ) -> tuple[Any, Any]:
        """The action, and the state for the next call."""
        agent = self._sized_for([obs])
        decisions = agent._decide([obs], [state], [mask], self.greedy if greedy is None else greedy)
        return agent._actions(decisions, 1)[0], self._next_states(decisions, [state])[0]

    @_acting
    def act_batch(
        self,
        observations: Sequence[Any],
        states: Sequence[Any] | None = None,
        masks: Sequence[Any] | None = None,
        greedy: bool | None = None,
    ) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """`act` for several episodes at once, with `extras`.

        They are `log_prob`, `entropy`, `value` and `values` by stream, where the algorithm has
        them: an array with one entry for each observation, or with several agents a list.
        """
        nothing = [None] * len(observations)
        states, masks = nothing if states is None else states, nothing if masks is None else masks
        if not len(observations) == len(states) == len(masks):
            raise UsageError("Give one state and one mask for each observation, or None for all.")
        agent, items = self._sized_for(observations), len(observations)
        greedy = self.greedy if greedy is None else greedy
        decisions = agent._decide(observations, states, masks, greedy)
        actions, states = agent._actions(decisions, items), self._next_states(decisions, states)
        return actions, states, agent._extras(decisions, items)

    @_acting
    def value(
        self, obs: Any, state: Any = None, mask: Any = None, global_state: Any = None, step: int = 0
    ) -> Any:
        """The estimated discounted return from here, in the environment's own reward units.

        `step` is the number of steps since the episode began. It matters with `model.clock`, and
        where training found a horizon that the observation does not show.
        """
        if (agent := self._sized_for([obs])) is not self:
            return agent.value(obs, state, mask, global_state, step)
        model = self._with_critics()
        if not (model.team or all(map(model.has_value, model.policies))):
            raise UsageError("This policy has no value: like bc, its algorithm has no critic.")
        asked = self._queries([obs], [state], [mask])
        if model.team is not None:
            total = self._team_value(asked, obs, global_state, step)
            return self._keyed({one.agent: total for own in asked.values() for one in own})
        values: dict[Any, float] = {}
        for group, queries in asked.items():
            needs_mask = model.config.of(group).critic != "value"
            inputs = self._inputs(group, queries, needs_mask, step)
            found = agent_values.own_values(model, group, inputs)
            values |= {query.agent: value for query, value in zip(queries, found, strict=True)}
        return self._keyed(values)

    @_acting
    def logits(self, obs: Any, state: Any = None, mask: Any = None) -> Any:
        """Logits or Q-values, with the branches joined and illegal entries at `-inf`."""
        if (agent := self._sized_for([obs])) is not self:
            return agent.logits(obs, state, mask)
        logits: dict[Any, np.ndarray] = {}
        for group, queries in self._queries([obs], [state], [mask]).items():
            policy = self._model.policies[group]
            if not policy.choices:
                raise UsageError("This policy's actions are all continuous, so it has no logits.")
            inputs = self._inputs(group, queries, needs_mask=False)
            output = policy.forward(inputs)
            scores = output.scores
            if policy.has_q_values:
                if agent_values.serves_critics(policy, inputs):
                    scores = self._model.q_values(group, inputs)
                scores = scores * policy.reward_scale.unit
            if output.legal is not None:
                scores = torch.where(output.legal, scores, -torch.inf)
            joined = scores.numpy()
            logits |= {query.agent: row for query, row in zip(queries, joined, strict=True)}
        return self._keyed(logits)

    def _sized_for(self, observations: Sequence[Any]) -> "Agent":
        """With the same weights, for as many rows as the first observation's sets have."""
        if not (self._has_sets and len(observations)):
            return self
        groups = dict(self._env_spec.groups)
        for group, (query, *_) in self._queries(observations[:1], [None], [None]).items():
            groups[group] = groups[group].with_items(row_counts(groups[group], query.obs))
        if groups == self._env_spec.groups:
            return self
        if (key := repr(groups)) not in self._resized:
            env_spec = dataclasses.replace(self._env_spec, groups=groups)
            model = self._with_critics()
            self._resized[key] = from_arrays(env_spec, model.config, to_arrays(model))
        return self._resized[key]

    def _decide(
        self, observations: Sequence[Any], states: Sequence[Any], masks: Sequence[Any], greedy: bool
    ) -> list[Decision]:
        """Runs each group's policy once, on all of the group's observations."""
        decisions = []
        for group, queries in self._queries(observations, states, masks).items():
            policy, inputs = self._model.policies[group], self._inputs(group, queries, True)
            output = policy.forward(inputs)
            if greedy:
                choice = action_selection.greedy(policy, output)
            else:
                choice = action_selection.sample(policy, output)
            choice = map_arrays(torch.Tensor.numpy, choice)
            decisions.append(Decision(group, queries, inputs, output, choice))
        return decisions

    def _actions(self, decisions: list[Decision], items: int) -> list[Any]:
        actions: list[dict[Any, Any]] = [{} for _ in range(items)]
        for one in decisions:
            spec = self._model.policies[one.group].spec
            _scatter(actions, one.queries, self._decode(spec, one.queries, one.choice))
        return list(map(self._keyed, actions))

    def _decode(
        self, spec: Spec, queries: list[Query], choice: action_selection.Choice
    ) -> list[Any]:
        """Each query's action."""
        return spec.decode(choice.continuous, choice.discrete)

    def _next_states(self, decisions: list[Decision], states: Sequence[Any]) -> list[Any]:
        """An agent that had no observation in this call keeps its state."""
        single = self._env_spec.kind == "single"
        by_agent = [{} if single else dict(state or {}) for state in states]
        for one in decisions:
            _scatter(by_agent, one.queries, one.states())
        return [state[None] for state in by_agent] if single else by_agent

    def _extras(self, decisions: list[Decision], items: int) -> dict[str, Any]:
        columns: dict[tuple[str, ...], list[dict[Any, float]]] = {}
        for one in decisions:
            for path, numbers in self._group_extras(one).items():
                column = columns.setdefault(path, [{} for _ in range(items)])
                _scatter(column, one.queries, numbers.tolist())
        extras: dict[str, Any] = {}
        for path, column in columns.items():
            keyed = list(map(self._keyed, column))
            section = extras.setdefault(path[0], {}) if len(path) > 1 else extras
            section[path[-1]] = np.array(keyed) if self._env_spec.kind == "single" else keyed
        return extras

    def _group_extras(self, decision: Decision) -> dict[tuple[str, ...], torch.Tensor]:
        """One number for each query, under a key that is the path to its place in `extras`."""
        group, _, inputs, output, choice = decision
        model, extras = self._model, dict[tuple[str, ...], torch.Tensor]()
        if (policy := model.policies[group]).has_log_prob:
            log_prob, entropy = policy.log_prob(output, *map(torch.from_numpy, choice[:2]))
            extras |= {("log_prob",): log_prob.sum(1), ("entropy",): entropy.sum(1)}
            if not policy.branches.any_combination:  # the branches are not drawn apart
                whole = policy.branches.probability(
                    output.scores, torch.from_numpy(choice.discrete)
                )
                extras["log_prob",] = log_prob[:, : policy.continuous].sum(1) + whole.log()
        # A team's critic needs the global state, which only `value` takes.
        if model.has_value(group) and agent_values.serves_critics(policy, inputs):
            values = model.value(group, inputs)
            extras["value",] = values[:, 0]
            streams = zip(policy.config.streams, values.unbind(1), strict=False)
            if values.shape[1] == len(policy.config.streams):  # with replay, only their sum
                extras |= {("values", name): value for name, value in streams}
        return extras

    def _queries(
        self, observations: Sequence[Any], states: Sequence[Any], masks: Sequence[Any]
    ) -> dict[str, list[Query]]:
        queries: dict[str, list[Query]] = {}
        for item, (obs, state, mask) in enumerate(zip(observations, states, masks, strict=True)):
            if self._env_spec.kind == "single":
                state = {None: state}
            obs, mask = self._by_agent(obs), self._by_agent(mask) if mask is not None else {}
            for agent in obs:
                query = Query(item, agent, obs[agent], (state or {}).get(agent), mask.get(agent))
                queries.setdefault(self._group_of(query), []).append(query)
        return queries

    def _group_of(self, query: Query) -> str:
        """A pooled agent whose name is like no other is known by the shapes that it observes."""
        env_spec = self._env_spec
        if group := self._groups.get(query.agent) or env_spec.group_of(query.agent):
            return group
        if not env_spec.pooled:
            raise UsageError(f"There is no agent {query.agent!r}. They are: {env_spec.agents}.")
        fitting = [group for group, spec in env_spec.groups.items() if fits(spec, query.obs)]
        if len(fitting) != 1:
            like = [spec.agents[0] for spec in env_spec.groups.values()]
            raise UsageError(
                f"The kind of agent {query.agent!r} is not known. Name it like {like}."
            )
        return fitting[0]

    def _by_agent(self, value: Any) -> Mapping[Any, Any]:
        if self._env_spec.kind == "single":
            return {None: value}
        if isinstance(value, Mapping):
            return value
        if self._env_spec.kind == "tuple":
            return dict(enumerate(value))
        raise UsageError(
            f"Key observations and masks by agent, as {{{self._env_spec.agents[0]!r}: x}}."
        )

    def _keyed(self, by_agent: dict[Any, Any]) -> Any:
        if self._env_spec.kind == "single":
            return by_agent[None]
        if self._env_spec.kind == "tuple" and len(by_agent) == len(self._env_spec.agents):
            return tuple(by_agent[agent] for agent in sorted(by_agent))
        return by_agent

    def _inputs(self, group: str, queries: list[Query], needs_mask: bool, step: int = 0) -> Inputs:
        encoded = self._encode(group, queries, needs_mask)
        return inputs_of(self._model.policies[group], queries, encoded, step)

    def _encode(self, group: str, queries: list[Query], needs_mask: bool) -> Encoded:
        return encode(self._model.policies[group], queries, needs_mask)

    def _team_value(
        self, asked: Mapping[str, list[Query]], obs: Any, global_state: Any, step: int
    ) -> float:
        """The agents that are `asked` about are the whole team."""
        model = self._model
        read = asked.keys() & model.horizon_values.keys() if model.state_reader else asked.keys()
        inputs = {g: self._inputs(g, own, False, step) for g, own in asked.items() if g in read}
        if model.state_reader:
            seen = self._by_agent(obs)
            features = agent_values.features_of_state(model, seen, global_state, step)
        else:
            features = agent_values.features_of_agents(model, inputs, sum(map(len, asked.values())))
        timed = {group: own for group, own in inputs.items() if group in model.horizon_values}
        return agent_values.team_value(model, features, timed)
