"""Operations over each branch of a discrete action.

Scores are `[N, M]`, with the choices of all `K` branches side by side. A result for each branch is
`[N, K]`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

# The score of an illegal choice. Its probability is exactly zero, and unlike -inf it gives no NaN
# when multiplied by that zero.
ILLEGAL = -1e30
# This much padding costs less than the calls that one more block takes.
FREE_PADDING = 64


def uniform_logits(legal: Tensor) -> Tensor:
    """Those under which each `legal` choice is as likely as the next."""
    return torch.where(legal, 0.0, ILLEGAL)


class Branches(nn.Module):
    """Branches of similar size are padded to one block, so cost follows the sum of the choices.

    `combinations [C, K]`, if there are any, are the only results of `argmax`.
    """

    sizes: Tensor
    starts: Tensor
    owner: Tensor
    padded: Tensor
    real: Tensor
    unpadded: Tensor
    order: Tensor
    combinations: Tensor

    def __init__(self, sizes: Sequence[int], combinations: Sequence[Sequence[int]] = ()) -> None:
        super().__init__()
        self.count, self.even = len(sizes), len(set(sizes)) <= 1
        self.any_combination = not combinations
        groups = _similar_branches(sizes)
        self.shapes = [(len(g), max((sizes[k] for k in g), default=1)) for g in groups]
        counts = np.array(sizes, dtype=np.int64)
        starts = counts.cumsum() - counts
        padded, real = [], []
        for group, (_, width) in zip(groups, self.shapes, strict=True):
            real.append((np.arange(width) < counts[group, None]).ravel())
            padded.append((np.arange(width) + starts[group, None]).ravel() * real[-1])
        choice, is_real = np.concatenate(padded), np.concatenate(real)
        tables = {
            "sizes": counts,
            "starts": starts,
            "owner": np.arange(self.count).repeat(counts),  # each choice's branch
            "padded": choice,  # the choice at each place of the blocks
            "real": is_real,
            "unpadded": np.flatnonzero(is_real)[choice[is_real].argsort()],  # each choice's place
            "order": np.concatenate(groups).argsort(),  # each branch's place among the blocks'
            "combinations": np.array(combinations, dtype=np.int64),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), False)

    def blocks(self, scores: Tensor, padding: float = ILLEGAL) -> list[Tensor]:
        """The scores as blocks of `[choices, N, branches]`.

        On a CPU, a softmax over a short first axis is several times faster than over a last one.
        """
        if not self.even:
            scores = torch.where(self.real, scores.index_select(1, self.padded), padding)
        pieces: Sequence[Tensor] = [scores]
        if len(self.shapes) > 1:
            pieces = scores.split([count * width for count, width in self.shapes], dim=1)
        pairs = zip(pieces, self.shapes, strict=True)
        return [piece.view(piece.shape[0], *shape).permute(2, 0, 1) for piece, shape in pairs]

    def _reduce(self, reduce: Callable[[Tensor], Tensor], x: Tensor, padding: float) -> Tensor:
        results = [reduce(block) for block in self.blocks(x, padding)]
        return (
            results[0] if len(results) == 1 else torch.cat(results, 1).index_select(1, self.order)
        )

    def log_softmax(self, scores: Tensor) -> Tensor:
        """The log-probability of each choice within its branch, `[N, M]`."""
        if self.count == 1:
            return scores.t().log_softmax(0).t()
        blocks = [block.log_softmax(0).permute(1, 2, 0).flatten(1) for block in self.blocks(scores)]
        return blocks[0] if self.even else torch.cat(blocks, 1).index_select(1, self.unpadded)

    def sum(self, x: Tensor) -> Tensor:
        if self.count == 1:
            return x.sum(1, keepdim=True)
        return self._reduce(lambda block: block.sum(0), x, 0)

    def max(self, scores: Tensor) -> Tensor:
        return self._reduce(lambda block: block.amax(0), scores, -torch.inf)

    def argmax(self, scores: Tensor, noise: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The highest-scoring choice in each branch, counted from the branch's first.

        `noise` gives random numbers like a tensor, which are added to the candidates' scores.
        """

        def noisy(candidates: Tensor) -> Tensor:
            return candidates + noise(candidates) if noise and self.count else candidates

        apart = self._reduce(lambda block: noisy(block).max(0).indices, scores, -torch.inf)
        if self.any_combination:
            return apart
        best, index = noisy(scores[:, self.combinations + self.starts].sum(2)).max(1)
        # A mask may leave none of them.
        return torch.where(best.unsqueeze(1) > ILLEGAL / 2, self.combinations[index], apart)

    def probability(self, scores: Tensor, discrete: Tensor) -> Tensor:
        """With which `argmax` under Gumbel noise gives the whole action `discrete [N, K]`."""
        apart = self.chosen(self.log_softmax(scores), discrete).sum(1).exp()
        if self.any_combination:
            return apart
        joint = scores[:, self.combinations + self.starts].sum(2)
        is_that = (self.combinations == discrete.unsqueeze(1)).all(2)
        return torch.where(joint.amax(1) > ILLEGAL / 2, (joint.softmax(1) * is_that).sum(1), apart)

    def one_hot(self, discrete: Tensor) -> Tensor:
        """`discrete [..., K]` as a mask, `[..., M]`, that allows only those choices."""
        places = torch.arange(len(self.owner), device=discrete.device)
        return (discrete + self.starts).index_select(-1, self.owner) == places

    def chosen(self, scores: Tensor, discrete: Tensor) -> Tensor:
        """The entries of `scores` at the choices `discrete [N, K]`."""
        return scores.gather(1, discrete if self.count == 1 else discrete + self.starts)

    def entropy(self, log_probs: Tensor) -> Tensor:
        return -self.sum(log_probs.exp() * log_probs)

    def share(self, value: Tensor) -> Tensor:
        """The branches' Q-values are summed, so each takes a share of a state's value."""
        return value if self.count == 1 else value / self.count

    def centered(self, scores: Tensor) -> Tensor:
        """`[N, M]`: each score less the mean of its branch."""
        if self.count == 1:
            return scores - scores.mean(1, keepdim=True)
        return scores - (self.sum(scores) / self.sizes).index_select(1, self.owner)


def _similar_branches(sizes: Sequence[int]) -> list[list[int]]:
    """Groups of branches, in each of which padding to the widest adds at most a quarter."""
    groups: list[list[int]] = [[]]
    widest, choices = max(sizes, default=0), 0
    for branch in sorted(range(len(sizes)), key=lambda branch: -sizes[branch]):
        choices += sizes[branch]
        if widest * (len(groups[-1]) + 1) > 1.25 * choices + FREE_PADDING:
            groups.append([])
            widest = choices = sizes[branch]
        groups[-1].append(branch)
    return [sorted(group) for group in groups]
