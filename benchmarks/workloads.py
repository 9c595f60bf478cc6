"""The speed workloads: the same environment, network, batch and gradient steps on each side.

Each side lists the variants that it may choose from, and `speed.py` takes its best.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Rates are taken after `skip` steps. With `stop_return`, the whole process is timed."""

    env: str
    steps: int
    skip: int
    target: float
    ours: list[dict]
    sb3: list[dict]
    stop_return: float | None = None


def ours(envs, workers=(1, 2), **settings):
    return [settings | {"workers": n, "envs_per_worker": envs // n} for n in workers]


def sb3(threads=(1, 2), **settings):
    return [settings | {"threads": n} for n in threads]


NETWORK = {"model.hidden": [64, 64], "model.activation": "tanh"}
ROUND = {"unroll": 32, "batch": 2048, "lr": 1e-3, **NETWORK}
SB3_ROUND = {"algo": "PPO", "envs": 64, "n_steps": 32, "learning_rate": 1e-3}
# RL Zoo's tuned settings for this environment.
ZOO = {"algo": "PPO", "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
ZOO |= {"gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3, "clip_range": 0.2}
ZOO |= {"decay": ["learning_rate", "clip_range"]}

WORKLOADS = {
    "ppo": Workload(
        "CartPole-v1",
        steps=150_000,
        skip=8192,
        target=2.0,
        ours=ours(64, algo="ppo", epochs=4, minibatch=512, **ROUND),
        sb3=sb3(n_epochs=4, batch_size=512, **SB3_ROUND),
    ),
    "async": Workload(
        "CartPole-v1",
        steps=250_000,
        skip=8192,
        target=2.0,
        ours=ours(64, algo="appo", epochs=1, minibatch=2048, **ROUND),
        sb3=sb3(n_epochs=1, batch_size=2048, **SB3_ROUND),
    ),
    "solve": Workload(
        "CartPole-v1",
        steps=200_000,
        skip=0,
        target=0.6,
        stop_return=475,
        ours=ours(32, workers=[1], algo="ppo", unroll=32, epochs=3, minibatch=512, lr=5e-3),
        sb3=[
            *sb3([1], **ZOO),
            *sb3(
                [1],
                **SB3_ROUND | {"envs": 32, "n_epochs": 3, "batch_size": 512, "learning_rate": 5e-3},
            ),
        ],
    ),
}
