"""Sets of items: attention over those that are there, and a head that scores each one.

No weight depends on the number of items or on their order (Lee et al. 2019, Kool et al. 2019).
"""

import torch
from torch import Tensor, nn

from policies.config import SET_LAYERS, SET_WIDTH, ModelConfig
from policies.networks.custom import CustomMLP, make_mlp
from policies.networks.layers import Layer, initialized
from policies.networks.mlp import MLP
from policies.networks.normalizer import ObservationNormalizer
from policies.parts import Part
from policies.spec import Spec

HEADS = 2
# An absent item's logit in attention. It is finite, so that an empty set gives no NaN.
UNSEEN = -1e9
# In a policy's features, each item that can be picked has its embedding and then a flag.
ITEM_SIZE = SET_WIDTH + 1


class Attention(nn.Module):
    """One transformer layer, `[N, items, width]`. It starts near the identity."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = initialized(nn.Linear(SET_WIDTH, 3 * SET_WIDTH), 1.0)
        self.hidden = initialized(nn.Linear(2 * SET_WIDTH, SET_WIDTH))
        self.out = initialized(nn.Linear(SET_WIDTH, SET_WIDTH), 0.3)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(2, (3, HEADS, SET_WIDTH // HEADS))
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        both = torch.cat([x, mixed.transpose(1, 2).flatten(2)], dim=2)
        return x + self.out(self.hidden(both).relu())


class SetEncoder(nn.Module):
    """Each item is embedded together with `context`, the features of the other parts."""

    def __init__(self, part: Part, clip: bool, context: int | None) -> None:
        """With `context` None it only prepares the items, for a user's encoder."""
        super().__init__()
        self.present, features = part.present, part.shape[1]
        self.normalizer = ObservationNormalizer(part, features, clip)
        self.follows_mask = part.picked and not (part.present or part.sequence or part.legacy)
        self.size = 2 * SET_WIDTH + 1
        if context is not None:
            self.embed = initialized(nn.Linear(features, SET_WIDTH), 1.0)
            self.context = initialized(nn.Linear(context, SET_WIDTH), 1.0) if context else None
            self.mix = initialized(nn.Linear(SET_WIDTH, SET_WIDTH), 1.0)
            self.layers = nn.ModuleList(Attention() for _ in range(SET_LAYERS))

    def there(self, items: Tensor, flags: Tensor | None) -> Tensor:
        """`[N, items]`. Without `flags`, a row of zeros is absent."""
        return (items != 0).any(2) if flags is None else flags != 0

    def forward(self, items: Tensor, flags: Tensor | None, mask: Tensor | None = None) -> Tensor:
        """The normalised items, each with a 1 after it. An absent row is all zeros.

        A row of zeros that `mask` lets the policy pick is an item, such as a point at the origin.
        """
        there = self.there(items, flags)
        if self.follows_mask and mask is not None:
            there = there | mask[:, : items.shape[1]]
        there = there.unsqueeze(2)
        normalized = torch.where(there, self.normalizer.forward(items), 0)
        return torch.cat([normalized, there.to(normalized.dtype)], dim=2)

    def features(self, prepared: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """The whole set's `[N, size]`, and each item's `[N, items, ITEM_SIZE]`."""
        return self.attend(prepared, None if self.context is None else self.context(context))

    def attend(self, prepared: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor]:
        """`features`, where `shift [N, SET_WIDTH]` is added to each item's embedding."""
        x, flags = self.embed(prepared[..., :-1]), prepared[..., -1:].detach()
        if shift is not None:
            x = x + shift.unsqueeze(1)
        x = self.mix(x.relu())
        bias = ((1 - flags) * UNSEEN).transpose(1, 2).unsqueeze(1)
        for layer in self.layers:
            x = layer.forward(x, bias)
        x, count = x * flags, flags.sum(1)
        pooled = x.sum(1) / count.clamp(min=1), x.relu().amax(1), (count + 1).log()
        return torch.cat(pooled, dim=1), torch.cat([x, flags], dim=2)

    def observe(self, items: Tensor, flags: Tensor | None, counts: Tensor) -> None:
        there = self.there(items, flags) & counts.unsqueeze(1)
        self.normalizer.update(items.flatten(0, 1), there.flatten())


class RowEncoder(nn.Module):
    """Reads a table `[N, rows * features]` as a set in which every row is there."""

    def __init__(self, part: Part, clip: bool, context: int) -> None:
        super().__init__()
        self.name, self.shape = part.name, part.shape
        self.rows = SetEncoder(part, clip, context)
        self.size = self.rows.size
        # At full weight, the table read whole would drown out what each row says of itself.
        self.weight_of_whole = part.position_weight * part.shape[0] ** -0.5

    def forward(self, table: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.rows.features(self.rows.forward(*self._as_set(table)), context)

    def observe(self, table: Tensor, counts: Tensor) -> None:
        self.rows.observe(*self._as_set(table), counts)

    def _as_set(self, table: Tensor) -> tuple[Tensor, Tensor]:
        items = table.unflatten(1, self.shape)
        return items, torch.ones_like(items[..., 0])


class ItemMLP(nn.Module):
    """An MLP for features that begin with those of the items that `spec` picks from.

    Each item has `scores` of the first outputs, from weights that all share, plus numbers from the
    rest of the features. Those are the same for all, unless they are the places of a board or a
    table. The other outputs read only that rest.
    """

    def __init__(
        self, config: ModelConfig, spec: Spec, inputs: int, outputs: int, gain: float, scores: int
    ) -> None:
        super().__init__()
        self.items, self.scores, self.added = spec.items, scores, (spec.places or 1) * scores
        self.position_weight = next((one.position_weight for one in spec.parts if one.places), 1.0)
        inputs -= spec.items * ITEM_SIZE
        self.rest = make_mlp(config, inputs, outputs + self.added - spec.items * scores, gain)
        if scores:
            self.key = Layer(ITEM_SIZE, SET_WIDTH, 1.0)
            self.query = Layer(inputs, SET_WIDTH, 0.5)
            self.score = Layer(SET_WIDTH, scores, gain, config.weight_noise)

    @property
    def last(self) -> nn.Linear:
        return self.rest.last

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach the input but not the weights."""
        width = self.items * ITEM_SIZE
        if not self.scores:
            return self.rest.forward(x[:, width:], frozen)
        items, x = x.split([width, x.shape[1] - width], dim=1)
        rest = self.rest.forward(x, frozen)
        items = items.unflatten(1, (self.items, ITEM_SIZE))
        added = rest[:, : self.added].unflatten(1, (-1, self.scores))
        scores = self.score_items(items, self.query.forward(x, frozen), frozen)
        scores = scores.add(added, alpha=self.position_weight)
        return torch.cat([scores.flatten(1), rest[:, self.added :]], dim=1)

    def score_items(self, items: Tensor, query: Tensor, frozen: bool) -> Tensor:
        tensors = *self.key.weight_and_bias(frozen), *self.score.weight_and_bias(frozen)
        return item_scores(items, query, *tensors)


def item_scores(items: Tensor, query: Tensor, *tensors: Tensor) -> Tensor:
    """`[N, items, scores]` from `items [N, items, ITEM_SIZE]` and `query [N, SET_WIDTH]`.

    `tensors` are the weight and bias of the keys, and those of the scores.
    """
    keys = nn.functional.linear(items, *tensors[:2])
    return nn.functional.linear((keys + query.unsqueeze(1)).relu(), *tensors[2:])


AnyMLP = MLP | CustomMLP | ItemMLP


def mlp_on_features(
    config: ModelConfig, spec: Spec, inputs: int, outputs: int, gain: float, scores: int = 0
) -> AnyMLP:
    """For inputs that begin with the features of a policy for `spec`."""
    if spec.items:
        return ItemMLP(config, spec, inputs, outputs, gain, int(scores))
    return make_mlp(config, inputs, outputs, gain)


def output_layers(*mlps: AnyMLP) -> list[nn.Linear]:
    scoring = [mlp.score for mlp in mlps if isinstance(mlp, ItemMLP) and mlp.scores]
    return [mlp.last for mlp in mlps] + scoring
