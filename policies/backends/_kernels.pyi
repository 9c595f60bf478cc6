"""The C kernels. Arrays are contiguous, and those named `by_...` receive gradients.

`csrc/kernels.h` has their shapes. An array of another type or size raises an error.
"""

from typing import Any, TypeAlias

from numpy import ndarray as Array

Arrays: TypeAlias = tuple[Array, ...]
# A head's raw output, its mask, and the sizes of its branches.
Head: TypeAlias = tuple[Array, Array | None, Array]
# A normaliser's scale, center and limit, and whether it squashes.
Standardizer: TypeAlias = tuple[Any, ...]
# Its count, mean, variance, scale, center, `held` and floor.
Moments: TypeAlias = tuple[Any, ...]
# Rewards, `terminated`, `live` and gamma.
Outcome: TypeAlias = tuple[Any, ...]
# The weights, both moments and the counts of steps taken and skipped. Then the gradient, the rate,
# the weight decay, the largest norm and epsilon.
Adam: TypeAlias = tuple[Any, ...]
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
def normalize(statistics: Standardizer, x: Array, y: Array, /) -> None: ...
def act(
    policy: tuple[Arrays, bool, Array, int, Array, Array | None, int],
    statistics: Standardizer | None,
    x: Array,
    mask: Array | None,
    noise: tuple[Array | None, Array | None],
    continuous: Array,
    discrete: Array,
    log_prob: Array | None,
    /,
) -> bool:
    """Writes a choice. `policy` is the layers, `tanh`, the branches' sizes, the rule, epsilon,
    log_std and the threads. With `statistics`, `x` is an observation, and if that is not finite
    nothing is written and the result is False.
    """

def adam(adam: Adam, loss: float, threads: int, /) -> float:
    """Returns the gradient's norm."""

def steps(terms: list[dict[str, Any]], count: int, adam: Adam | None, threads: int, /) -> float:
    """Takes a step on each of `count` minibatches, and returns the sum of the gradients' norms.
    Without `adam` it only writes the gradient, and returns the loss.
    """

def pool_moments(moments: Moments, x: Array, counts: Array, /) -> None: ...
def follow_rewards(scale: Arrays, outcome: Outcome, /) -> float: ...
def n_step(outcome: Outcome, unit: float, total: Array, discount: Array, end: Array, /) -> None: ...
def best_values(head: Head, chooser: Array, value: Array, /) -> None: ...
def squash(head: Head, noise: Array, action: Array, entropy: Array, /) -> None: ...
def soft_values(
    head: Head, q: Array, entropy: Array, log_temperature: Array, expected: Array, bonus: Array, /
) -> None: ...
def log_probs(head: Head, log_std: Array, /, *arrays: Array) -> None:
    """`arrays` are `live`, `continuous`, `discrete` and the acting policy's `log_prob`, and then
    the new `log_prob` and the `ratio`, which it writes.
    """

def estimate(
    outcome: Outcome,
    how: tuple[Any, ...],
    critic: tuple[Any, ...],
    ratio: Array,
    value: Array,
    advantage: Array,
    target: Array,
    /,
) -> float:
    """`how` and `critic` have the fields of an `Estimator` and of a `ValueScale`."""

# Some columns of a matrix: the memory from their first entry to their last, and the rows' stride.
Strided: TypeAlias = tuple[Array, int]
# A set encoder's layers, its prepared items, their shift, and what a backward pass needs.
SetEncoder: TypeAlias = tuple[Arrays, Array, Array | None, Array | None]
# The layers of the keys and the scores, the items, and each set's query.
Scorer: TypeAlias = tuple[Arrays, Strided, Array]

def prepare_items(
    statistics: Standardizer,
    items: Array,
    flagged: Array | None,
    unless_zero: bool,
    prepared: Array,
    /,
) -> float: ...
def attended_size(count: int, items: int, features: int, /) -> int: ...
def attend(encoder: SetEncoder, whole: Array, each: Strided, threads: int, /) -> float: ...
def attend_backward(
    encoder: SetEncoder,
    of_whole: Array,
    of_each: Strided,
    by_layers: Arrays,
    by_shift: Array | None,
    threads: int,
    /,
) -> float: ...
def score_items(scorer: Scorer, scores: Array, threads: int, /) -> float: ...
def score_items_backward(
    scorer: Scorer,
    gradient: Array,
    by_layers: Arrays,
    by_items: Array,
    by_query: Array,
    threads: int,
    /,
) -> float: ...
