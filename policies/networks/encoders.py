"""Turns the parts of an observation into one row of features."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from policies import data_parallel
from policies.backends import compiled
from policies.backends.compiled_cnn import Convolutions
from policies.config import NATURE_SIDE, SMALL_SIDE
from policies.networks.boards import BoardCNN
from policies.networks.custom import custom_encoder
from policies.networks.layers import Norm, initialized
from policies.networks.normalizer import ObservationNormalizer
from policies.networks.sets import ITEM_SIZE, RowEncoder, SetEncoder
from policies.parts import Part
from policies.roles import is_grid

# Statistics take in this many numbers at a time, which bounds their wider copies.
OBSERVED_AT_ONCE = 2**20
# More choices than this are embedded, not one-hot, so that the cost does not grow with them.
MOST_ONE_HOT = 64
EMBEDDING = 64
# By the image's shorter side: (channels, kernel, stride) of each layer, and the features after.
NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512
SMALL_CNN = ((16, 4, 2), (32, 3, 2)), 128
GRID_CNN = ((16, 3, 1),), 128  # MinAtar's (Young and Tian 2019)
# A large image gets more of this layer, until the dense one after it reads few enough places.
HALVING, MOST_PLACES = (64, 3, 2), 100


class VectorEncoder(nn.Module):
    def __init__(self, part: Part, clip: bool = True) -> None:
        super().__init__()
        self.size = part.stored_shape[0]
        self.normalizer = ObservationNormalizer(part, self.size, clip)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalizer.forward(x)

    def observe(self, x: Tensor, counts: Tensor) -> None:
        _observe_entries(self.normalizer, x, counts)


def _observe_entries(normalizer: ObservationNormalizer, x: Tensor, counts: Tensor) -> None:
    rows = max(1, OBSERVED_AT_ONCE // x.shape[1])
    for start in range(0, len(x), rows):
        normalizer.update(x[start : start + rows], counts[start : start + rows])


class ImageEncoder(nn.Module):
    """The Nature CNN (Mnih et al. 2015), one of two smaller ones, or a tiny grid's cells.

    Pixels are normalised by channel, so that a pattern looks the same wherever it is. Where the
    entries may have different scales, or no convolution follows, each is normalised on its own.
    """

    def __init__(self, part: Part, convolve: bool, clip: bool, layer_norm: bool = False) -> None:
        """Without `convolve` it only prepares the image, for a board's or a user's encoder."""
        super().__init__()
        channels, height, width = part.stored_shape
        self.size = channels * height * width
        is_flat = convolve and min(height, width) < SMALL_SIDE
        self.by_entry = not part.legacy and (is_flat or not part.pixels)
        self.normalizer = ObservationNormalizer(
            part, self.size if self.by_entry else channels, clip
        )
        self.large, self.bf16 = min(height, width) >= NATURE_SIDE, False
        self.layers = nn.Sequential(nn.Flatten())
        self.dense: compiled.Dense | None = None
        self.padding = 0, 0, 0, 0
        if convolve and not is_flat:
            convolutions: Sequence[tuple[int, int, int]]
            convolutions, self.size = NATURE_CNN if self.large else SMALL_CNN
            if is_grid(part):
                convolutions, self.size = GRID_CNN
            elif not part.legacy:
                while _places(height, convolutions) * _places(width, convolutions) > MOST_PLACES:
                    convolutions = (*convolutions, HALVING)
            if part.whole:
                right, bottom = (_shortfall(side, convolutions) for side in (width, height))
                self.padding, height, width = (0, right, 0, bottom), height + bottom, width + right
            layers: list[nn.Module] = []
            for out, kernel, stride in convolutions:
                layers += [initialized(nn.Conv2d(channels, out, kernel, stride)), nn.ReLU(True)]
                channels = out
                height, width = ((side - kernel) // stride + 1 for side in (height, width))
            dense = initialized(nn.Linear(channels * height * width, self.size))
            last = nn.Sequential(Norm(self.size), nn.ReLU()) if layer_norm else nn.ReLU()
            self.layers = nn.Sequential(*layers, nn.Flatten(), dense, last)

    def use_kernels(self) -> None:
        if len(self.layers) > 1:
            self.dense = compiled.Dense(list(self.layers[-2].parameters()), "relu")

    def encode(self, x: Tensor) -> Tensor:
        """The features of an image as it is stored."""
        is_plain = self.bf16 or x.requires_grad or x.dtype not in (torch.uint8, torch.float32)
        if not self.dense or is_plain:
            return self.features(self.forward(x))
        layers = [layer for layer in self.layers if isinstance(layer, nn.Conv2d)]
        if self.by_entry:  # the kernels normalise by channel, so they are left nothing to do
            x, normalized = self.forward(x), lambda images: images
            statistics = [x.new_full((x.shape[1],), value) for value in (1, 0, torch.inf)]
        else:
            x, normalized = self._padded(x), self._normalized
            statistics = self.normalizer.acting_tensors()
        convolutions = Convolutions(
            strides=[layer.stride[0] for layer in layers],
            statistics=statistics,
            squashes=self.normalizer.squashes,
            plain=lambda images: self.layers[:-2](normalized(images)),
        )
        x = convolutions(x, *(tensor for layer in layers for tensor in layer.parameters()))
        x = compiled.CompiledMLP.apply(x, self.dense, *self.dense.tensors)
        return self.layers[-1](x)

    def forward(self, x: Tensor) -> Tensor:
        """The normalised image, which `features` takes."""
        if self.by_entry:
            return self._padded(self.normalizer.forward(x.flatten(1)).view(x.shape))
        return self._normalized(self._padded(x))

    def _padded(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, self.padding) if any(self.padding) else x

    def _normalized(self, x: Tensor) -> Tensor:
        return self.normalizer.forward(x, by_channel=True)

    def features(self, x: Tensor) -> Tensor:
        if len(self.layers) == 1:
            return x.flatten(1)
        # Changing the layout and the type in one copy takes twice as long as in two.
        x = x.contiguous(memory_format=torch.channels_last)
        if not self.bf16:
            return self.layers(x)
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.layers(x).float()

    def observe(self, x: Tensor, counts: Tensor) -> None:
        if self.by_entry:
            return _observe_entries(self.normalizer, x.flatten(1), counts)
        wide = torch.float32 if x.dtype == torch.uint8 else torch.float64  # to hold the squares
        means, variances = [], []
        for chunk in x.split(max(1, OBSERVED_AT_ONCE // x[0].numel())):
            pixels = chunk.flatten(2).to(wide)
            means.append(pixels.mean(2))
            variances.append((pixels - means[-1].unsqueeze(2)).square_().mean(2))
        self.normalizer.update(torch.cat(means), counts, torch.cat(variances))


def _reach(convolutions: Sequence[tuple[int, int, int]]) -> tuple[int, int]:
    """The pixels of a side that one output sees, and those from one output to the next."""
    seen = step = 1
    for _, kernel, stride in convolutions:
        seen, step = seen + (kernel - 1) * step, step * stride
    return seen, step


def _places(side: int, convolutions: Sequence[tuple[int, int, int]]) -> int:
    """The outputs along a side that it takes to reach its last pixel."""
    seen, step = _reach(convolutions)
    return math.ceil(max(side - seen, 0) / step) + 1


def _shortfall(side: int, convolutions: Sequence[tuple[int, int, int]]) -> int:
    """The pixels to add to a side so that the convolutions reach its last one."""
    seen, step = _reach(convolutions)
    return seen + (_places(side, convolutions) - 1) * step - side


class CategoryEncoder(nn.Module):
    offsets: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, *accumulate(sizes)][:-1]), False)
        self.size = sum(sizes)
        self.table = None
        if max(sizes) > MOST_ONE_HOT:
            self.table = nn.Parameter(torch.randn(self.size, EMBEDDING) / len(sizes) ** 0.5)
            self.size = EMBEDDING

    def forward(self, x: Tensor) -> Tensor:
        index = x + self.offsets
        if self.table is not None:
            return nn.functional.embedding(index, self.table).sum(1)
        return torch.zeros(x.shape[0], self.size, device=x.device).scatter_(1, index, 1.0)


class ObservedCategories(CategoryEncoder):
    """It notes which values it has `seen`, so that a service can tell a new one."""

    seen: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sizes)
        self.register_buffer("seen", torch.zeros(sum(sizes), dtype=torch.bool))

    def observe(self, x: Tensor, counts: Tensor) -> None:
        index, weights = x + self.offsets, counts.unsqueeze(1).expand_as(x).float()
        hits = weights.new_zeros(len(self.seen)).index_add_(0, index.flatten(), weights.flatten())
        (hits,) = data_parallel.total("the categories that were seen", hits)
        self.seen.logical_or_(hits > 0)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}seen", torch.ones_like(self.seen))  # older checkpoints have none
        super()._load_from_state_dict(state, prefix, *rest)


class Encoder(nn.Module):
    """`{name: [N, ...]}` to `[N, size]`. Categories are never normalised.

    With a set, a board or a table to pick from, the first `item_size` features are those of its
    items. A table is also read whole, as any vector is, so each row's position counts.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        normalize: bool,
        custom: Callable[[Any], Any] | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.normalize, self.item_size = normalize, 0
        self._by_name: dict[str, VectorEncoder | ImageEncoder | ObservedCategories] = {}
        sets = sorted((part for part in parts if part.kind == "set"), key=lambda part: part.picked)
        flags = {part.present for part in sets}
        for part in parts:
            if part.kind == "set" or part.name in flags:
                continue
            if part.kind == "category":
                self._by_name[part.name] = ObservedCategories(part.sizes)
            elif part.kind == "image":
                convolve = not (custom or part.board)
                self._by_name[part.name] = ImageEncoder(part, convolve, normalize, layer_norm)
            else:
                self._by_name[part.name] = VectorEncoder(part, normalize)
        self._boards = {part.name: BoardCNN(part) for part in parts if part.board and not custom}
        self._placed = next((part.name for part in parts if part.places), None)
        self.size = sum(one.size for one in (self._by_name | self._boards).values())
        if self._placed:
            self.item_size = sum(part.places for part in parts) * ITEM_SIZE
        self._sets: dict[str, SetEncoder] = {}
        for part in sets:  # each sees the features so far, and the one to pick from is the last
            self._sets[part.name] = SetEncoder(part, normalize, None if custom else self.size)
            self.size += self._sets[part.name].size
            if part.picked:
                self.item_size = part.shape[0] * ITEM_SIZE
        table = next((part for part in parts if part.has_scored_rows), None)
        self.table = RowEncoder(table, normalize, self.size) if table and not custom else None
        self.size += self.item_size + (self.table.size if self.table else 0)
        self.parts = nn.ModuleList([*self._by_name.values(), *self._sets.values()])
        self.parts.extend(self._boards.values())
        self.own = None  # the custom encoder, which checkpoints know by this name
        # Of what `prepare` gives, in its order.
        self.shapes: dict[str, tuple[int, ...]] = {k: (e.size,) for k, e in self._by_name.items()}
        self.shapes |= {p.name: p.stored_shape for p in parts if p.kind == "image"}
        self.shapes |= {part.name: (part.shape[0], part.shape[1] + 1) for part in sets}
        if custom:
            self.own = custom_encoder(custom, self.shapes)
            self.size = self.own.size

    def forward(self, obs: Mapping[str, Tensor], mask: Tensor | None = None) -> Tensor:
        if self.table:
            prepared, at = self.prepare(obs, mask), list(self._by_name).index(self.table.name)
            prepared[at] = prepared[at] * self.table.weight_of_whole
            others = self.features(prepared)
            whole, rows = self.table.forward(obs[self.table.name], others)
            return _joined([rows.flatten(1), others, whole])
        if self.own or self._sets or self._boards:
            return self.features(self.prepare(obs, mask))
        features = [
            encoder.encode(obs[name])
            if type(encoder) is ImageEncoder
            else encoder.forward(obs[name])
            for name, encoder in self._by_name.items()
        ]
        return _joined(features)

    def prepare(self, obs: Mapping[str, Tensor], mask: Tensor | None = None) -> list[Tensor]:
        """Each part as floats: normalised, one-hot or embedded. `mask` is the environment's."""
        sets = [
            one.forward(obs[name], obs.get(one.present), mask) for name, one in self._sets.items()
        ]
        return [encoder.forward(obs[name]) for name, encoder in self._by_name.items()] + sets

    def features(self, prepared: Sequence[Tensor]) -> Tensor:
        if self.own:
            return self.own.forward(dict(zip(self.shapes, prepared, strict=True)))
        features, picked = [], None
        for (name, encoder), x in zip(self._by_name.items(), prepared, strict=False):
            if name in self._boards:
                x, places = self._boards[name].forward(x)
                picked = places if name == self._placed else picked
            elif type(encoder) is ImageEncoder:
                x = encoder.features(x)
            features.append(x)
        for one, x in zip(self._sets.values(), prepared[len(features) :], strict=True):
            whole, items = one.features(x, _joined(features) if features else None)
            features.append(whole)
            picked = items if self.item_size and not self._placed else picked
        return _joined(features if picked is None else [picked.flatten(1), *features])

    def normalizer_of(self, part: Part) -> ObservationNormalizer | None:
        encoder = (self._by_name | self._sets).get(part.name)
        return getattr(encoder, "normalizer", None)

    def seen_of(self, part: Part) -> Tensor | None:
        """For a category, whether each of its values has been observed: `[sum(part.sizes)]`."""
        return getattr(self._by_name.get(part.name), "seen", None)

    def observe(self, obs: Mapping[str, Tensor], counts: Tensor) -> None:
        """Adds the rows where `counts [N]` is true to the normalisers and the seen categories."""
        for name, encoder in self._by_name.items():
            # An agent's index is a category too, but no rollout holds it.
            if name in obs and (self.normalize or isinstance(encoder, ObservedCategories)):
                encoder.observe(obs[name], counts)
        if not self.normalize:
            return
        for name, one in self._sets.items():
            one.observe(obs[name], obs.get(one.present), counts)
        if self.table:
            self.table.observe(obs[self.table.name], counts)


def _joined(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat(features, dim=1)
