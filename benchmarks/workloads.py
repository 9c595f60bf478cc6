"""The speed workloads: the same environment, network, batch and gradient steps on each side.

Each side lists the variants that it may choose from, and `speed.py` takes its best.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Side:
    """`targets` are ratios to other sides. A slow peer runs only a `share` of the steps."""

    library: str
    variants: list[dict]
    targets: dict[str, float] = field(default_factory=dict)
    share: float = 1.0


@dataclass(frozen=True)
class Workload:
    """Rates are taken after `skip` steps. With `stop_return`, the whole process is timed."""

    env: str
    steps: int
    skip: int
    sides: dict[str, Side]
    stop_return: float | None = None


def ours(envs, settings, workers=(1, 2), **targets):
    plain = {"vectorize": "loop", "precision": "fp32"}
    variants = [{"workers": n, "envs_per_worker": envs // max(n, 1)} for n in workers]
    return Side("rollick", [plain | settings | variant for variant in variants], targets)


def sb3(*settings, threads=(1, 2), share=1.0):
    return Side("sb3", [one | {"threads": n} for one in settings for n in threads], share=share)


def rllib(envs, settings, share, runners=(0, 1)):
    variants = [settings | {"runners": n, "envs": envs // max(n, 1)} for n in runners]
    return Side("rllib", variants, share=share)


BF16, NATIVE = {"precision": "bf16"}, {"vectorize": "native"}
ROUND = {"unroll": 32, "batch": 2048, "lr": 1e-3, "model.hidden": [64, 64]}
PPO = ROUND | {"algo": "ppo", "epochs": 4, "minibatch": 512}
APPO = ROUND | {"algo": "appo", "epochs": 1, "minibatch": 2048}
SB3_ROUND = {"algo": "PPO", "envs": 64, "n_steps": 32, "learning_rate": 1e-3}
SB3_PPO = SB3_ROUND | {"n_epochs": 4, "batch_size": 512}
RLLIB_ROUND = {"hidden": [64, 64], "activation": "tanh", "unroll": 32, "lr": 1e-3}
RLLIB_ROUND |= {"train_batch_size_per_learner": 2048}
RLLIB_PPO = RLLIB_ROUND | {"algo": "PPO", "num_epochs": 4, "minibatch_size": 512}

DQN = {"algo": "dqn", "model.hidden": [64, 64], "minibatch": 128, "updates_per_step": 1 / 16}
DQN |= {"double": False, "dueling": False, "n_step": 1, "target_every": 50, "unroll": 32}
SB3_DQN = {"algo": "DQN", "envs": 16, "batch_size": 128, "train_freq": 1, "learning_rate": 1e-3}
SB3_DQN |= {"learning_starts": 1000, "target_update_interval": 800, "buffer_size": 100_000}
RLLIB_DQN = {"algo": "DQN", "hidden": [64, 64], "activation": "relu", "unroll": 1, "lr": 1e-3}
RLLIB_DQN |= {"train_batch_size_per_learner": 128, "double_q": False, "dueling": False}

SAC = {"algo": "sac", "model.hidden": [256, 256], "minibatch": 256, "updates_per_step": 1}
SAC |= {"warmup": 100, "unroll": 16}
SB3_SAC = {"algo": "SAC", "envs": 1, "batch_size": 256, "learning_rate": 1e-3}
RLLIB_SAC = {"algo": "SAC", "hidden": [256, 256], "activation": "relu", "unroll": 1}
RLLIB_SAC |= {"train_batch_size_per_learner": 256}

PONG = {"algo": "ppo", "unroll": 32, "epochs": 1, "minibatch": 256}
SB3_PONG = {"algo": "PPO", "envs": 16, "n_steps": 32, "n_epochs": 1, "batch_size": 256}

LSTM = {"model.memory": "lstm", "model.memory_size": 64}
SB3_LSTM = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}

SOLVE = {"algo": "ppo", "unroll": 32, "epochs": 3, "minibatch": 512, "lr": 5e-3}
SB3_SOLVE = SB3_ROUND | {"envs": 32, "n_epochs": 3, "batch_size": 512, "learning_rate": 5e-3}
# RL Zoo's tuned settings for this environment.
ZOO = {"algo": "PPO", "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
ZOO |= {"gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3, "clip_range": 0.2}
ZOO |= {"decay": ["learning_rate", "clip_range"]}

WORKLOADS = {
    "ppo": Workload(
        "CartPole-v1",
        steps=200_000,
        skip=8192,
        sides={
            "Rollick": ours(64, PPO, SB3=2.5, RLlib=5),
            "Rollick, with RND": ours(64, PPO | {"rewards.rnd": {}}, [1], Rollick=0.5),
            "Rollick, with curiosity": ours(64, PPO | {"rewards.curiosity": {}}, [1], Rollick=0.5),
            "SB3": sb3(SB3_PPO, share=0.5),
            "RLlib": rllib(64, RLLIB_PPO, share=0.2),
        },
    ),
    "async": Workload(
        "CartPole-v1",
        steps=400_000,
        skip=8192,
        sides={
            "Rollick": ours(64, APPO, SB3=2.5, RLlib=10),
            "Rollick, native": ours(64, APPO | NATIVE, [1], SB3=5),
            "SB3": sb3(SB3_ROUND | {"n_epochs": 1, "batch_size": 2048}, share=0.5),
            "RLlib": rllib(64, RLLIB_ROUND | {"algo": "APPO"}, share=0.1, runners=[1]),
        },
    ),
    "dqn": Workload(
        "CartPole-v1",
        steps=100_000,
        skip=2048,
        sides={
            "Rollick": ours(16, DQN, [1], SB3=2.0, RLlib=10),
            "SB3": sb3(SB3_DQN, share=0.5),
            "RLlib": rllib(16, RLLIB_DQN, share=0.05, runners=[0]),
        },
    ),
    "sac": Workload(
        "Pendulum-v1",
        steps=1200,
        skip=150,
        sides={
            "Rollick": ours(1, SAC, [1], SB3=1.5, RLlib=10),
            "Rollick, bf16": ours(1, SAC | BF16, [1], SB3=2.0),
            "SB3": sb3(SB3_SAC, share=0.6),
            "RLlib": rllib(1, RLLIB_SAC, share=0.2, runners=[0]),
        },
    ),
    "pong": Workload(
        "ALE/Pong-v5",
        steps=8192,
        skip=1024,
        sides={
            "Rollick": ours(16, PONG, SB3=2.0),
            "Rollick, native": ours(16, PONG | NATIVE, [1], SB3=2.0),
            "Rollick, native, bf16": ours(16, PONG | NATIVE | BF16, SB3=2.8),
            "SB3": sb3(SB3_PONG, threads=[2], share=0.6),
        },
    ),
    "lstm": Workload(
        "CartPole-v1",
        steps=100_000,
        skip=4096,
        sides={
            "Rollick": ours(64, PPO | LSTM, [1], SB3=3),
            "SB3": sb3(SB3_PPO | {"algo": "RecurrentPPO", "policy_kwargs": SB3_LSTM}, share=0.2),
        },
    ),
    "solve": Workload(
        "CartPole-v1",
        steps=200_000,
        skip=0,
        stop_return=475,
        sides={
            "Rollick": ours(32, SOLVE | {"vectorize": "auto"}, [1], SB3=0.6),
            "Rollick, workers 0": ours(32, SOLVE | {"vectorize": "auto"}, [0], SB3=0.35),
            "SB3": sb3(ZOO, SB3_SOLVE, threads=[1]),
        },
    ),
}
