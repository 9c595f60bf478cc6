"""The replay ring.

It is made of blocks of `unroll` rows, one for each column of a rollout, and each block points to
the one that continues it. A rollout's last row is written as row 0 of the block that its
environment will fill next, so no observation is stored twice. If that rollout never comes, as
when a worker is replaced, the row stays not live, and returns stop there as at a truncation.
A block is always newer than the one that points to it, so the ring never leaves a stale pointer.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from learner.device.upload import to_device
from learner.horizon.clock import count_steps, on_host
from learner.replay import frame_stack
from learner.replay.layout import ReplayConfig, refuse_too_large, ring_layout
from learner.replay.parts import deal
from learner.replay.sum_tree import SumTree
from policies.errors import RunError
from policies.model import Model
from policies.spec import CLOCK_PART
from rollout.batch import Batch, MultiAgentBatch, leaves, map_arrays

SMALLEST_PRIORITY = 1e-6
WAITS = "/waits"


class Draw(NamedTuple):
    """Windows side by side, `[L(+1), count, ...]`, and the `items` they start at.

    `odds [count]` is proportional to each one's chance of being drawn.
    """

    rows: MultiAgentBatch
    items: np.ndarray
    odds: np.ndarray


class Replay:
    """An item is a row with its `n_step` successors, or with memory a block and its burn-in."""

    def __init__(self, model: Model, config: ReplayConfig, seed: int) -> None:
        env_spec = model.env_spec
        self.config, self.unroll = config, config.unroll
        self.sequences = model.config.has_memory
        self.window = config.burn_in + config.unroll if self.sequences else config.n_step
        # Every environment keeps one block reserved, and needs another to fill.
        self.blocks = max(-(-config.replay_size // self.unroll), config.all_envs) + config.all_envs
        layout = ring_layout(model, config, self.blocks)
        self.device = torch.device(config.device)
        stacked: dict[str, Any] = {}
        if env_spec.stack:
            ((group, spec),) = env_spec.groups.items()
            stacked = frame_stack.layout(spec.parts[0], env_spec.stack, self.blocks, self.unroll)
            self.stacked_part = spec.parts[0].name
            del layout.groups[group].obs[self.stacked_part]
        self.nbytes = sum(array.nbytes for array in leaves(layout) + leaves(stacked))
        self.row_bytes = self.nbytes / (self.blocks * self.unroll)
        refuse_too_large(self.nbytes, config)
        self.ring, self.stacked = map_arrays(self._zeros, layout), map_arrays(self._zeros, stacked)
        # On a CPU the ring is indexed through numpy, which is several times quicker at it.
        self._cells = map_arrays(self._local, self.ring)
        self.frames = (
            frame_stack.Frames(self.stacked, env_spec.stack, self.unroll)
            if env_spec.stack
            else None
        )
        self.following = np.zeros(self.blocks, dtype=np.int64)
        self.opens = np.zeros(self.blocks, dtype=bool)  # nothing comes before this block
        self.drawable = np.zeros(self.blocks * (1 if self.sequences else self.unroll), dtype=bool)
        self.tree = SumTree(len(self.drawable)) if config.prioritized else None
        self.highest = 1.0
        self.allocated = self.steps = 0
        self.reserved: dict[tuple[Hashable, int], int] = {}
        self.clocks: dict[str, np.ndarray] = {}  # by group, once `start_clock` has been called
        self.rng = np.random.default_rng(seed)

    def _zeros(self, like: np.ndarray) -> Tensor:
        """numpy's zeros take memory only once they are written to."""
        return torch.from_numpy(np.zeros(like.shape, like.dtype)).to(self.device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(np.ascontiguousarray(array)), self.device)

    def _local(self, tensor: Tensor) -> Any:
        """A tensor of the CPU, as the kind of array that `_cells` are."""
        return tensor.numpy() if self.device.type == "cpu" else to_device(tensor, self.device)

    def _index(self, array: np.ndarray) -> Any:
        return array if self.device.type == "cpu" else self._tensor(array)

    def add(
        self, rows: MultiAgentBatch, columns: Sequence[tuple[Hashable, int]], steps: int
    ) -> None:
        """`rows` are on the CPU. A column continues the one of its name and the serial before."""
        if 2 * len(columns) > self.blocks:
            raise RunError(
                "So many agents are there at once that one rollout does not fit into the replay. "
                f"Raise `replay_size` to at least {4 * len(columns) * self.unroll:,}."
            )
        oldest = self.allocated + 2 * len(columns) - self.blocks
        self.reserved = {column: at for column, at in self.reserved.items() if at >= oldest}
        fresh = [column for column in columns if column not in self.reserved]
        self.reserved.update(zip(fresh, self._allocate(len(fresh), opens=True), strict=True))
        blocks = np.array([self.reserved.pop(column) for column in columns]) % self.blocks
        onward = self._allocate(len(columns), opens=False)
        self.reserved.update(zip([(name, n + 1) for name, n in columns], onward, strict=True))
        self.following[blocks] = np.array(onward) % self.blocks

        live = rows.live.numpy().T
        own, following = self._index(blocks), self._index(self.following[blocks])
        inside, after = self._index(self._rows_of(blocks).T), following * self.unroll

        def write(ring: Any, given: Tensor) -> None:
            if 0 in ring.shape:
                return
            new = self._local(given)
            if len(ring) == self.blocks and len(new) == 1:  # what came before row 0
                ring[own] = new[0]
                return
            ring[inside] = new[: self.unroll]
            if len(new) > self.unroll:
                ring[after] = new[-1]

        map_arrays(write, self._cells, rows)
        if self.frames:
            (batch,) = rows.groups.values()
            stacks = to_device(batch.obs[self.stacked_part], self.device)
            first = to_device(batch.first, self.device)
            self.frames.write(self._tensor(blocks), stacks[:-1], first[:-1])
            self.frames.write(self._tensor(self.following[blocks]), stacks[-1:], first[-1:])
        self._mark(blocks, live.any(1) if self.sequences else live.ravel())
        self.steps += steps
        if self.clocks:
            self._count(blocks)

    def clear(self) -> None:
        self._mark(np.arange(min(self.allocated, self.blocks)), False)
        self.allocated = self.steps = 0
        self.reserved = {}

    def start_clock(self) -> None:
        """From now on a draw has each row's step count, which is worked out for the stored rows."""
        groups = self.ring.groups.items()
        self.clocks = {group: np.zeros(batch.live.shape, np.float32) for group, batch in groups}
        used = np.arange(min(self.allocated, self.blocks))
        filled = used[self.following[used] != used]
        blocks = np.setdiff1d(filled, self.following[filled])
        while len(blocks):
            self._count(blocks)
            blocks = self.following[blocks]
            blocks = blocks[self.following[blocks] != blocks]

    def _count(self, blocks: np.ndarray) -> None:
        """The blocks before these have been counted, and have left the count of their row 0."""
        rows = np.vstack([self._rows_of(blocks).T, self.following[blocks] * self.unroll])
        index = self._index(rows)
        for group, batch in self._cells.groups.items():
            first, live = on_host(batch.first[index]), on_host(batch.live[index[:-1]])
            self.clocks[group][rows] = count_steps(self.clocks[group][rows[0]], first, live)

    def _rows_of(self, blocks: np.ndarray) -> np.ndarray:
        return blocks[:, None] * self.unroll + np.arange(self.unroll)

    def _allocate(self, count: int, opens: bool) -> range:
        """Empties the oldest blocks, and returns how many were allocated before each."""
        serials = range(self.allocated, self.allocated + count)
        self.allocated += count
        if count:
            blocks = np.arange(serials.start, serials.stop) % self.blocks
            rows = self._index(self._rows_of(blocks).ravel())
            self._cells.live[rows] = False
            for batch in self._cells.groups.values():
                batch.live[rows] = False
                if batch.mask is not None:
                    batch.mask[rows] = True
            self.following[blocks], self.opens[blocks] = blocks, opens
            self._mark(blocks, False)
        return serials

    def _mark(self, blocks: np.ndarray, drawable: np.ndarray | bool) -> None:
        """A new item gets the highest priority so far, so that it is soon drawn."""
        items = blocks if self.sequences else self._rows_of(blocks).ravel()
        self.drawable[items] = drawable
        if self.tree:
            self.tree.set(items, self.drawable[items] * self.highest)

    @property
    def ready(self) -> bool:
        """In a turn-based game, a first rollout may hold no finished row."""
        return bool(self.drawable.any())

    def draw(self, count: int) -> Draw:
        items = self.tree.draw(count, self.rng) if self.tree else self._uniform(count)
        rows = np.empty((self.window + 1, count), dtype=np.int64)
        rows[0] = items * self.unroll if self.sequences else items
        for row in range(self.window):
            after = rows[row + 1] = rows[row] + 1
            leaves_block = np.flatnonzero(after // self.unroll * self.unroll == after)
            onward = self.following[after[leaves_block] // self.unroll - 1]
            rows[row + 1, leaves_block] = onward * self.unroll
        seen, acted = self._index(rows), self._index(rows[:-1])
        start = self._index(rows[:1] // self.unroll)

        def take(tree: Any, index: Any) -> Any:
            return None if tree is None else map_arrays(partial(_rows_at, index), tree)

        at = dict.fromkeys(("obs", "mask", "first", "waits"), seen)
        at |= dict.fromkeys(("memory", "previous_continuous", "previous_discrete"), start)
        groups = {
            group: Batch(*(take(t, at.get(name, acted)) for name, t in ring._asdict().items()))
            for group, ring in self._cells.groups.items()
        }
        if self.frames:
            next(iter(groups.values())).obs[self.stacked_part] = self.frames.read(
                self._tensor(rows)
            )
        for group, clock in self.clocks.items():
            groups[group].obs[CLOCK_PART] = self._tensor(clock[rows, :, None])
        live, terminated = take(self._cells.live, acted), take(self._cells.terminated, acted)
        if self.sequences:
            # These rows only warm the memory. The window before learns from them, if there is one.
            opens = self._tensor(self.opens[items])
            live[: self.config.burn_in] &= opens
            for batch in groups.values():
                batch.live[: self.config.burn_in] &= opens.unsqueeze(1)
        odds = self.tree.leaves[items] if self.tree else np.ones(count)
        return Draw(
            MultiAgentBatch(groups, take(self._cells.state, seen), live, terminated), items, odds
        )

    def later_rows(self, items: np.ndarray, furthest: int) -> np.ndarray:
        """For each item, a row of its episode that comes after it, all as likely as each other.

        The final observation's is one of them. This is for a replay without memory.
        """
        live, place = self.drawable.reshape(self.blocks, self.unroll), np.arange(self.unroll)
        block, start = np.divmod(items, self.unroll)
        chain, going = [block], np.arange(len(items))
        end = np.zeros_like(items)  # the first row that is not live, from the first block's start
        while len(going) and (passed := (len(chain) - 1) * self.unroll) < furthest + self.unroll:
            stops = ~live[chain[-1][going]] & (passed + place >= start[going, None])
            found = stops.any(1)
            end[going] = passed + np.where(found, stops.argmax(1), self.unroll)
            going = going[~found]
            chain.append(self.following[chain[-1]])
        blocks_on, offset = np.divmod(self.rng.integers(start, end) + 1, self.unroll)
        return np.array(chain)[blocks_on, np.arange(len(items))] * self.unroll + offset

    def _uniform(self, count: int) -> np.ndarray:
        used = len(self.drawable) // self.blocks * min(self.allocated, self.blocks)
        items = np.zeros(0, np.int64)
        while len(items) < count:  # a quarter more than are needed are usually enough
            tried = self.rng.integers(used, size=count + count // 4 + 8)
            items = np.concatenate([items, tried[self.drawable.take(tried)]])
        return items[:count]

    def prioritize(self, items: np.ndarray, errors: np.ndarray) -> None:
        """An error that is not finite leaves its item's priority as it was."""
        assert self.tree
        fine = np.isfinite(errors)
        exponent = self.config.priority_exponent
        priorities = (errors[fine].astype(float) + SMALLEST_PRIORITY) ** exponent
        self.highest = float(priorities.max(initial=self.highest))
        self.tree.set(items[fine], priorities)

    def to_arrays(self) -> dict[str, Any]:
        arrays = [tensor.cpu().numpy().copy() for tensor in self._in_use()]
        counters = {"allocated": self.allocated, "steps": self.steps, "highest": self.highest}
        described = {"shape": self._shape(), "named": list(self._named())}
        return counters | described | {"arrays": arrays, "is_copy": self.config.is_copy}

    def saved_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._in_use())

    def _in_use(self) -> list[Tensor]:
        used = min(self.allocated, self.blocks)
        return [tensor[: len(tensor) // self.blocks * used] for tensor in self._tensors()]

    def load_arrays(self, saved: Mapping[str, Any]) -> bool:
        """Says whether they fitted: the ring's settings may have changed since.

        Several learners save theirs as `parts`. Those that this one does not need may be None.
        """
        parts, share = saved.get("parts", [saved]), self.config.share
        if _carried(next(filter(None, parts)).get("named", ())) != _carried(self._named()):
            return False
        if len(parts) == share.learners and tuple(parts[share.rank]["shape"]) == self._shape():
            saved = self._current(parts[share.rank])
        elif tuple(parts[0]["shape"][1:]) == self._shape()[1:]:
            saved = deal([self._current(part) for part in parts], share, self.blocks)
        else:
            return False
        self.allocated, self.steps = saved["allocated"], saved["steps"]
        self.highest = saved["highest"]
        for tensor, values in zip(self._tensors(), saved["arrays"], strict=True):
            tensor[: len(values)] = torch.tensor(values)
        if self.tree:
            items = np.arange(len(self.drawable))
            self.tree.set(items, self.tree.leaves[items])
        return True

    def _current(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """With the arrays that this ring has. The `named` ones come last, from version 3 on.

        Version 1 holds a global state that nothing reads, before the ring's last two arrays.
        """
        arrays, names, own = list(saved["arrays"]), saved.get("named", ()), self._named()
        named = {name: arrays.pop() for name in reversed(names)}
        end = len(arrays) - len(self.stacked) - 2
        del arrays[end - (len(arrays) + len(own) - len(self._tensors())) : end]
        rows = len(arrays[0]) * self.unroll
        for name, tensor in own.items():
            arrays.append(named.get(name, np.zeros((rows, *tensor.shape[1:]), bool)))
        return {**saved, "arrays": arrays}

    def _named(self) -> dict[str, Tensor]:
        """The ring's arrays that depend on the run's settings and code, with their rows' shapes."""
        named = {}
        for group, batch in self.ring.groups.items():
            if batch.waits is not None:
                named[group + WAITS] = batch.waits
            for field_name, tensors in ("extras", batch.extras), ("info", batch.info):
                for key, tensor in (tensors or {}).items():
                    named[f"{group}/{field_name}/{key} {list(tensor.shape[2:])}"] = tensor
        return named

    def _shape(self) -> tuple[int, ...]:
        return self.blocks, self.unroll, int(self.config.prioritized), len(self.stacked)

    def _tensors(self) -> list[Tensor]:
        arrays: list[np.ndarray] = [self.following, self.opens, self.drawable]
        arrays += [self.tree.leaves[: len(self.drawable)]] if self.tree else []
        named = list(self._named().values())
        ring = [one for one in leaves(self.ring) if not any(one is other for other in named)]
        return [*map(torch.from_numpy, arrays), *ring, *leaves(self.stacked), *named]


def _rows_at(index: Any, cells: Any) -> Tensor:
    if not isinstance(cells, np.ndarray):
        return cells.index_select(0, index.flatten()).view(index.shape + cells.shape[1:])
    if not cells.size:
        return torch.from_numpy(np.empty(index.shape + cells.shape[1:], cells.dtype))
    return torch.from_numpy(cells.take(index, axis=0))


def _carried(names: Iterable[str]) -> set[str]:
    """Those of the named arrays that cannot be made up for."""
    return {name for name in names if not name.endswith(WAITS)}
