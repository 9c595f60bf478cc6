"""Logged episodes of one agent as tensors, and the sums over them that estimates share."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from policies.errors import UsageError
from policies.spec import EnvSpec, Spec
from rollick.demos import fitting
from rollout.batch import Demos, map_arrays

MOST_ROWS = 500_000
# An amount that never varied counts as having this half-width, on its policy's scale.
SMALLEST_HALF = 1e-5

log = logging.getLogger("rollick")


@dataclass(frozen=True)
class Logs:
    """`arrays` and `rows` hold the same `[R, ...]` rows, each episode's with a final one.

    They may be only a sample of the `whole`.
    """

    name: str
    spec: Spec
    arrays: Demos
    whole: Demos

    @cached_property
    def rows(self) -> Demos:
        return map_arrays(torch.tensor, self.arrays)

    @cached_property
    def starts(self) -> Tensor:
        return self.rows.first.nonzero()[:, 0]

    @cached_property
    def finals(self) -> Tensor:
        return (~self.rows.live).nonzero()[:, 0]

    @cached_property
    def episode(self) -> Tensor:
        """Each row's."""
        return self.rows.first.cumsum(0) - 1

    @cached_property
    def step(self) -> Tensor:
        """Each row's place in its episode."""
        return torch.arange(len(self.episode)) - self.starts[self.episode]

    @cached_property
    def by_step(self) -> tuple[Tensor, ...]:
        """The rows of all first steps, then those of all second steps, and so on."""
        return self.step.argsort(stable=True).split(torch.bincount(self.step).tolist())

    @cached_property
    def returns(self) -> Tensor:
        return self.by_episode(self.rows.reward)

    @cached_property
    def amounts(self) -> tuple[Tensor, Tensor]:
        """The centre and the half-width of the logged continuous actions, each `[C]`.

        The bounds are no measure of what is near, as they may be a thousand times wider.
        """
        low, high = self.rows.continuous[self.rows.live].aminmax(dim=0)
        return (low + high) / 2, ((high - low) / 2).clamp(min=SMALLEST_HALF)

    def by_episode(self, values: Tensor) -> Tensor:
        """The sums of `values [R]`, as float64."""
        return torch.zeros(len(self.starts)).double().index_add_(0, self.episode, values.double())


class LogFiles:
    """They are read once, so all players get the same episodes of a log that is still growing."""

    def __init__(self, name: str) -> None:
        self.name, self._read = name, fitting.reader_of(name)
        self._by_spaces: dict[str, Logs] = {}

    @cached_property
    def spaces(self) -> EnvSpec:
        return replace(self._read(None)[0], batched=None).for_new_run()

    def in_spaces(self, env_spec: EnvSpec) -> Logs:
        """Of large logs, the same sample of episodes each time."""
        if (key := repr(env_spec)) not in self._by_spaces:
            self._by_spaces[key] = self._laid_out(env_spec)
        return self._by_spaces[key]

    def _laid_out(self, env_spec: EnvSpec) -> Logs:
        if env_spec.kind != "single":
            raise UsageError(
                "With several agents, the others' play is not fixed by a data set. Give --env."
            )
        # A policy that learned without masks keeps to those that it is given.
        name, ((group, spec),) = self.name, env_spec.groups.items()
        masked = replace(spec, mask=spec.mask or "info") if spec.branches else spec
        wanted = replace(env_spec, groups={group: masked})
        (demos,) = fitting.laid_out(name, *self._read(wanted), wanted).values()
        if not spec.mask and demos.mask is not None and demos.mask.all():
            demos = demos._replace(mask=None)
        fitting.refuse_unrewarded(name, demos)
        if len(demos.live) <= MOST_ROWS:
            return Logs(name, spec, demos, demos)
        sample = fitting.split(demos, MOST_ROWS / len(demos.live))[1]
        taken, episodes = sample.first.sum(), demos.first.sum()
        log.info("The estimate takes %d of the %d episodes of %s.", taken, episodes, name)
        return Logs(name, spec, sample, demos)
