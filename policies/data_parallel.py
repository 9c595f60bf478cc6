"""Sums over the learners of a data-parallel run. With one learner, they change nothing.

Every learner must make the same calls in the same order. That is checked, since otherwise they
would add up unrelated numbers.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from policies.errors import RunError

# Each exchange begins with a message of this many numbers. It says what is being exchanged, and
# holds the values too if they fit.
HEADER_SIZE = 128


class PeerLost(RunError):
    """Another learner died or did not answer."""


class Group:
    """This process's place in `torch.distributed`'s default group."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device

    def total(self, what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = torch.cat([tensor.detach().flatten().double() for tensor in tensors])
        header, fits = values.new_zeros(HEADER_SIZE), len(values) < HEADER_SIZE
        header[0] = tag = zlib.crc32(f"{what} {len(values)}".encode())
        if fits:
            header[1 : len(values) + 1] = values
        self.add_up(header)
        if header[0].item() != tag * self.size:
            raise RunError(
                f"The learners are out of step: learner {self.rank} has come to {what}, and "
                "another has not. An update must decide how many steps to take only by values that "
                "all learners share, such as those of `rollick.extend.batch_mean`."
            )
        sums = header[1 : len(values) + 1] if fits else self.add_up(values)
        pieces = sums.split([tensor.numel() for tensor in tensors])
        return [piece.view_as(t).to(t.dtype) for piece, t in zip(pieces, tensors, strict=True)]

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place, and unchecked: a `total` must have announced it."""
        with _needing_peers():
            distributed.all_reduce(tensor)
        return tensor

    def add_up_gradient(self, flat: Tensor, loss: Tensor | float) -> None:
        """If one learner's loss is not finite, neither is anybody's gradient, so all skip it."""
        flat[0] += loss * 0
        self.add_up(flat)

    def agree(self, compared: Sequence[Tensor], copied: Sequence[Tensor]) -> None:
        """If any bit of `compared` differs, all take the first learner's `copied`."""
        sums = [_as_integers(tensor).sum() for tensor in compared if tensor.numel()]
        checksums = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        checksums[self.rank] = torch.stack(sums).sum() % 2**52
        (checksums,) = self.total("the end of a batch", [checksums])
        if (checksums != checksums[0]).any():
            for tensor in copied:
                first = tensor.detach().contiguous()
                with _needing_peers():
                    distributed.broadcast(first, 0)
                tensor.detach().copy_(first)


def _as_integers(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8 if tensor.itemsize % 4 else torch.int32)


@contextmanager
def _needing_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise PeerLost(f"Another learner did not answer: {reason}") from None


_current: Group | None = None


def current() -> Group | None:
    """The group that is learning from a batch right now, if there is one."""
    return _current


@contextmanager
def learning_in(group: Group | None) -> Iterator[None]:
    global _current
    before, _current = _current, group
    try:
        yield
    finally:
        _current = before


def total(what: str, *tensors: Tensor) -> Sequence[Tensor]:
    """Each tensor's sum over all learners. `what` names the exchange in an error."""
    return _current.total(what, tensors) if _current else tensors


def largest(what: str, value: Tensor) -> Tensor:
    """The largest of all learners' single numbers."""
    if not _current:
        return value
    each = value.new_zeros(_current.size)
    each[_current.rank] = value
    return total(what, each)[0].max()


def all_learners(what: str, condition: bool) -> bool:
    if not _current:
        return condition
    return not total(what, torch.tensor(int(not condition), device=_current.device))[0].item()


def shares(counts: Tensor) -> Tensor:
    """This learner's part of each of `counts`. Means weighted by them add up to the mean of all."""
    assert _current
    (totals,) = total("a gradient step", counts)
    return torch.where(totals > 0, counts / totals, 1 / _current.size)
