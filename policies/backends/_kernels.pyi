"""The C kernels. Arrays are contiguous, and those named `by_...` receive gradients.

`csrc/kernels.h` has their shapes. An array of another type or size raises an error.
"""

from typing import TypeAlias

from numpy import ndarray as Array

Arrays: TypeAlias = tuple[Array, ...]
# A head's raw output, its mask, and the sizes of its branches.
Head: TypeAlias = tuple[Array, Array | None, Array]
# The norms' weights and biases, their running means and variances, `live`, momentum and epsilon.
BatchNorms: TypeAlias = tuple[Arrays, Arrays, Array | None, float, float]
# Images, whether they are bytes, their channels' scale, center and limit with whether to squash,
# and each layer's kernel, stride, bias and weight.
Convolutions: TypeAlias = tuple[
    Array, bool, tuple[Array, Array, Array, bool], tuple[tuple[int, int, Array, Array], ...]
]

PANEL: int
ALIGNMENT: int
MOST_LAYERS: int
SOURCES_CRC: int

def use(name: str | None = None, /) -> str | None:
    """Chooses avx512, avx2 or portable, by default the best. None means that this CPU lacks it."""

def forward(
    layers: Arrays, tanh: bool, x: Array, y: Array, saved: Array | None, threads: int, /
) -> None: ...
def backward(
    layers: Arrays,
    tanh: bool,
    saved: Array,
    gradient: Array,
    by_layers: Arrays | None,
    by_input: Array | None,
    threads: int,
    /,
) -> None: ...
def normed_size(layers: Arrays, rows: int, /) -> float: ...
def normed_forward(
    layers: Arrays, tanh: bool, norms: BatchNorms, x: Array, y: Array, saved: Array, threads: int, /
) -> float: ...
def normed_backward(
    layers: Arrays,
    tanh: bool,
    norms: BatchNorms,
    saved: Array,
    gradient: Array,
    by_layers: Arrays | None,
    by_norms: Arrays | None,
    by_input: Array | None,
    threads: int,
    /,
) -> float: ...
def convolve(
    network: Convolutions, output: Array, saved: Array | None, threads: int, /
) -> None: ...
def convolve_backward(
    network: Convolutions, saved: Array, gradient: Array, by_layers: Array, threads: int, /
) -> None: ...
def adam(
    state: Arrays,
    gradient: Array,
    lr: float,
    weight_decay: float,
    max_norm: float,
    epsilon: float,
    loss: float,
    threads: int,
    /,
) -> float:
    """`state` is the weights, both moments, and the counts of steps taken and skipped."""

def policy_loss(
    head: Head,
    log_std: Array,
    live: Array,
    continuous: Array,
    discrete: Array,
    log_prob: Array,
    advantage: Array,
    clip: float,
    clip_each_part: bool,
    entropy_weight: float,
    by_raw: Array,
    by_log_std: Array,
    stats: Array,
    /,
) -> float: ...
def value_loss(
    value: Array,
    live: Array,
    target: Array,
    before: Array,
    active: Array,
    clip: float,
    weight: float,
    by_value: Array,
    stats: Array,
    /,
) -> float: ...
def td_loss(head: Head, replayed: Arrays, huber: bool, by_raw: Array, stats: Array, /) -> float:
    """`replayed` is the samples' `live`, `discrete`, `target` and `weight`."""

def soft_q_loss(head: Head, replayed: Arrays, q: Array, by_q: Array, stats: Array, /) -> float: ...
def squash(head: Head, noise: Array, action: Array, entropy: Array, /) -> None: ...
def soft_policy_loss(
    head: Head,
    live: Array,
    q: Array,
    entropy: Array,
    log_temperature: Array,
    entropy_share: float,
    by_q: Array,
    by_raw: Array,
    by_log_temperature: Array,
    stats: Array,
    /,
) -> float: ...
def squash_backward(
    head: Head,
    live: Array,
    noise: Array,
    action: Array,
    gradient: Array,
    temperature: float,
    by_raw: Array,
    /,
) -> None: ...
def epsilon_greedy(head: Head, explores: Array, uniform: Array, chosen: Array, /) -> None: ...
def softmax_draw(head: Head, gumbel: Array, chosen: Array, log_prob: Array, /) -> None: ...
def normalize(
    x: Array, scale: Array, center: Array, limit: Array, squashes: bool, y: Array, /
) -> None: ...
