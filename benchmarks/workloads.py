"""The speed workloads: the same environment, network, batch and gradient steps on each side.

Each side lists the variants that it may choose from, and `speed.py` takes its best. In `solve` and
the workloads named `to-*`, each side has its own tuned settings instead, and races to a return.
"""

from dataclasses import dataclass

from benchmarks.sides import (
    Side,
    extra,
    ours,
    published,
    rejax,
    rejax_replay,
    rejax_round,
    rllib,
    rllib_replay,
    rltools,
    sb3,
    sb3_replay,
    sbx,
)


@dataclass(frozen=True)
class Workload:
    """Every side's rate is taken from step `skip` to step `steps`. Learning starts at `warmup`.

    With `stop_return`, the figure is the seconds from process start until the mean return of the
    last 100 episodes reaches it. A run that needs more than `cap_s` has not reached it.
    `rival` is the side that is usually the fastest peer.
    """

    env: str
    steps: int
    sides: dict[str, Side]
    skip: int = 0
    warmup: int = 0
    stop_return: float | None = None
    cap_s: float | None = None
    rival: str | None = None

    @property
    def timed(self):
        return self.stop_return is not None

    def speed_ratio(self, figure, other):
        """How many times as fast `figure` is. If `other` never got there, it counts as `cap_s`."""
        return min(other, self.cap_s) / figure if self.timed else figure / other


BF16, NATIVE = {"precision": "bf16"}, {"vectorize": "native"}
IO_CALLBACK = {"callback": "io"}
GYMNAX = "examples/gymnax_cartpole.py:make"
ROUND = {"unroll": 32, "batch": 2048, "lr": 1e-3, "model.hidden": [64, 64]}
PPO = ROUND | {"algo": "ppo", "epochs": 4, "minibatch": 512}
APPO = ROUND | {"algo": "appo", "epochs": 1, "minibatch": 2048}
SB3_ROUND = {"algo": "PPO", "envs": 64, "n_steps": 32, "learning_rate": 1e-3}
SB3_PPO = SB3_ROUND | {"n_epochs": 4, "batch_size": 512}
SB3_ONE_PASS = SB3_ROUND | {"n_epochs": 1, "batch_size": 2048}
REJAX_PPO, REJAX_ONE_PASS = rejax_round(PPO, envs=64), rejax_round(APPO, envs=64)
RLLIB_ROUND = {"hidden": [64, 64], "activation": "tanh", "unroll": 32, "lr": 1e-3}
RLLIB_ROUND |= {"train_batch_size_per_learner": 2048}
RLLIB_PPO = RLLIB_ROUND | {"algo": "PPO", "num_epochs": 4, "minibatch_size": 512}

DQN = {"algo": "dqn", "model.hidden": [64, 64], "minibatch": 128, "updates_per_step": 1 / 16}
DQN |= {"double": False, "dueling": False, "n_step": 1, "target_every": 50, "unroll": 32}
# rejax and SBX do not clip the gradient, so Rollick and SB3 are told not to.
UNCLIPPED = {"max_grad_norm": 1e6}
DQN |= {"warmup": 1000} | UNCLIPPED
SB3_DQN = sb3_replay(DQN, envs=16) | {"target_update_interval": 800}
REJAX_DQN = rejax_replay(DQN, envs=16) | {"ddqn": False, "target_update_freq": 800, "polyak": 0}
RLLIB_DQN = rllib_replay(DQN) | {"lr": 1e-3, "double_q": False, "dueling": False}

SAC = {"algo": "sac", "model.hidden": [256, 256], "minibatch": 256, "updates_per_step": 1}
SAC |= {"warmup": 100, "unroll": 16}
# RLtools cannot start to learn before it has a whole minibatch.
LARGE_SAC = SAC | {"warmup": 256}
SMALL_SAC = SAC | {"model.hidden": [64, 64], "minibatch": 100, "warmup": 128, "unroll": 64}

PONG = {"algo": "ppo", "unroll": 32, "epochs": 1, "minibatch": 256}
SB3_PONG = {"algo": "PPO", "policy": "CnnPolicy", "envs": 16, "n_steps": 32}
SB3_PONG |= {"n_epochs": 1, "batch_size": 256}

COPIES, ROWS = 4096, 4096 * 24
BATCHED = {"algo": "ppo", "unroll": 24, "epochs": 5, "minibatch": ROWS // 4, "lr": 1e-2}
BATCHED |= {"model.hidden": [64, 64]}
RSL_RL = {"envs": COPIES, "unroll": 24}
RSL_RL["algorithm"] = {"num_learning_epochs": 5, "num_mini_batches": 4}
ONE_PASS = {"algo": "ppo", "unroll": 32, "epochs": 1, "minibatch": 8192, "model.hidden": [64, 64]}

SETS = {"algo": "ppo", "model.sets": ["observation"], "model.pick": "observation"}

LSTM = {"model.memory": "lstm", "model.memory_size": 64}
SB3_LSTM = SB3_PPO | {"package": "sb3_contrib", "algo": "RecurrentPPO", "policy": "MlpLstmPolicy"}
SB3_LSTM["policy_kwargs"] = {
    "lstm_hidden_size": 64,
    "shared_lstm": True,
    "enable_critic_lstm": False,
}

SOLVE = {"algo": "ppo", "unroll": 32, "epochs": 3, "minibatch": 512, "lr": 5e-3}
SOLVE |= {"vectorize": "auto"}

# In a race, a peer chooses between RL Zoo's tuned PPO and a copy of our settings, as the Zoo tunes
# for the final return and not for time. Its DQN and SAC take minutes to play 100 episodes.
SB3_SOLVE = SB3_ROUND | {"envs": 32, "n_epochs": 3, "batch_size": 512, "learning_rate": 5e-3}
ZOO_CARTPOLE = {"algo": "PPO", "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
ZOO_CARTPOLE |= {"gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3, "clip_range": 0.2}
ZOO_CARTPOLE |= {"decay": ["learning_rate", "clip_range"]}

SB3_LIKE_OURS = {"algo": "PPO", "envs": 32, "normalize": True, "decay": ["learning_rate"]}
SB3_PENDULUM = SB3_LIKE_OURS | {"n_steps": 64, "batch_size": 128, "n_epochs": 10}
SB3_PENDULUM |= {"gamma": 0.95, "learning_rate": 1e-3, "ent_coef": 0.01}
ZOO_PENDULUM = {"algo": "PPO", "envs": 4, "n_steps": 1024, "batch_size": 64, "n_epochs": 10}
ZOO_PENDULUM |= {"gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}

SB3_LANDER = SB3_LIKE_OURS | {"n_steps": 128, "batch_size": 256, "n_epochs": 6}
SB3_LANDER |= {"gamma": 0.995, "gae_lambda": 0.98, "learning_rate": 2e-3, "ent_coef": 0.01}
ZOO_LANDER = {"algo": "PPO", "envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4}
ZOO_LANDER |= {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}

SB3_CHEETAH = SB3_LIKE_OURS | {"n_steps": 128, "batch_size": 256, "n_epochs": 10}
SB3_CHEETAH |= {"gamma": 0.98, "gae_lambda": 0.92, "learning_rate": 5e-4}
SB3_CHEETAH["policy_kwargs"] = {"log_std_init": -1.6, "activation_fn": "relu"}
ZOO_CHEETAH = {"algo": "PPO", "envs": 1, "n_steps": 512, "batch_size": 64, "n_epochs": 20}
ZOO_CHEETAH |= {"gamma": 0.98, "gae_lambda": 0.92, "learning_rate": 2.0633e-5, "clip_range": 0.1}
ZOO_CHEETAH |= {"ent_coef": 0.000401762, "vf_coef": 0.58096, "max_grad_norm": 0.8}
ZOO_CHEETAH |= {"normalize": True}
ZOO_CHEETAH["policy_kwargs"] = {
    "net_arch": [256, 256],
    "activation_fn": "relu",
    "log_std_init": -2,
    "ortho_init": False,
}

WORKLOADS = {
    "ppo": Workload(
        "CartPole-v1",
        skip=8192,
        steps=307_200,
        rival="rejax",
        sides={
            "Rollick": ours(64, PPO, target=2.5),
            "Rollick, native": ours(64, PPO | NATIVE, [1]),
            "Rollick, with RND": extra(ours(64, PPO | {"rewards.rnd": {}}, [1], 0.5), "Rollick"),
            "Rollick, with curiosity": extra(
                ours(64, PPO | {"rewards.curiosity": {}}, [1], 0.5), "Rollick"
            ),
            "SB3": sb3(SB3_PPO),
            "SBX": sbx(SB3_PPO),
            "rejax": rejax(REJAX_PPO),
            "rejax, io_callback": extra(rejax(REJAX_PPO | IO_CALLBACK)),
            "RLlib": rllib(64, RLLIB_PPO),
        },
    ),
    "ppo-gymnax": Workload(
        GYMNAX,
        skip=32_768,
        steps=933_888,
        rival="rejax",
        sides={"Rollick": ours(64, PPO, target=2), "rejax": rejax(REJAX_PPO)},
    ),
    "async": Workload(
        "CartPole-v1",
        skip=8192,
        steps=368_640,
        rival="rejax",
        sides={
            "Rollick": ours(64, APPO, target=2.3),
            "Rollick, native": ours(64, APPO | NATIVE, [1]),
            "SB3": sb3(SB3_ONE_PASS),
            "SBX": sbx(SB3_ONE_PASS),
            "rejax": rejax(REJAX_ONE_PASS),
            "rejax, io_callback": extra(rejax(REJAX_ONE_PASS | IO_CALLBACK)),
            "RLlib": rllib(64, RLLIB_ROUND | {"algo": "APPO"}, runners=[1]),
        },
    ),
    "dqn": Workload(
        "CartPole-v1",
        warmup=DQN["warmup"],
        skip=4096,
        steps=122_880,
        rival="rejax",
        sides={
            "Rollick": ours(16, DQN, target=3),
            "SB3": sb3(SB3_DQN | UNCLIPPED),
            "SBX": sbx(SB3_DQN),
            "rejax": rejax(REJAX_DQN),
            "rejax, io_callback": extra(rejax(REJAX_DQN | IO_CALLBACK)),
            "RLlib": rllib(16, RLLIB_DQN, runners=[0]),
        },
    ),
    "dqn-gymnax": Workload(
        GYMNAX,
        warmup=DQN["warmup"],
        skip=32_768,
        steps=933_888,
        rival="rejax",
        sides={"Rollick": ours(16, DQN, target=1.2), "rejax": rejax(REJAX_DQN)},
    ),
    "sac-small": Workload(
        "Pendulum-v1",
        warmup=SMALL_SAC["warmup"],
        skip=512,
        steps=9728,
        rival="RLtools",
        sides={
            "Rollick": ours(1, SMALL_SAC, [1], target=1.4),
            "SB3": extra(sb3(sb3_replay(SMALL_SAC, envs=1), threads=[1])),
            "SBX": sbx(sb3_replay(SMALL_SAC, envs=1)),
            "rejax": rejax(rejax_replay(SMALL_SAC, envs=1)),
            # On two threads its speed is erratic, and in most runs a third lower.
            "RLtools": rltools(SMALL_SAC, threads=[1]),
        },
    ),
    "sac": Workload(
        "Pendulum-v1",
        warmup=LARGE_SAC["warmup"],
        skip=320,
        steps=1216,
        rival="rejax",
        sides={
            "Rollick": ours(1, LARGE_SAC, [1], target=1.6),
            "Rollick, bf16": extra(ours(1, LARGE_SAC | BF16, [1], target=2)),
            "SB3": sb3(sb3_replay(LARGE_SAC, envs=1)),
            "SBX": sbx(sb3_replay(LARGE_SAC, envs=1), threads=[2]),
            "rejax": rejax(rejax_replay(LARGE_SAC, envs=1)),
            "RLtools": rltools(LARGE_SAC, threads=[1, 2]),
            "RLlib": rllib(1, rllib_replay(LARGE_SAC), runners=[0]),
        },
    ),
    "pong": Workload(
        "ALE/Pong-v5",
        skip=1024,
        steps=5120,
        rival="SB3",
        sides={
            "Rollick": ours(16, PONG, target=2),
            "Rollick, native": extra(ours(16, PONG | NATIVE, [1], target=2)),
            "Rollick, native, bf16": extra(ours(16, PONG | NATIVE | BF16, target=2.8)),
            "SB3": sb3(SB3_PONG, SB3_PONG | {"subprocesses": True}, threads=[2]),
        },
    ),
    "batched": Workload(
        "benchmarks/point_masses.py:PointMasses",
        skip=2 * ROWS,
        steps=30 * ROWS,
        rival="rsl_rl",
        sides={
            "Rollick": ours(COPIES, BATCHED, [1], target=3),
            "Rollick, workers 0": ours(COPIES, BATCHED, [0], target=3),
            "rsl_rl": Side("rsl_rl_ppo", [RSL_RL | {"threads": n} for n in (1, 2)]),
        },
    ),
    "one-pass": Workload(
        "CartPole-v1",
        skip=2**19,
        steps=2**23,
        sides={"Rollick, native": ours(COPIES, ONE_PASS | NATIVE)},
    ),
    "sets": Workload(
        "benchmarks/offers.py:Offers",
        skip=4096,
        steps=20_480,
        sides={"Rollick": ours(64, SETS, [1])},
    ),
    "lstm": Workload(
        "CartPole-v1",
        skip=4096,
        steps=53_248,
        sides={"Rollick": ours(64, PPO | LSTM, [1], target=3), "SB3": sb3(SB3_LSTM)},
    ),
    "solve": Workload(
        "CartPole-v1",
        steps=200_000,
        stop_return=475,
        cap_s=60,
        sides={
            "Rollick, native": ours(32, SOLVE, [1], target=1.67),
            "Rollick, native, workers 0": ours(32, SOLVE, [0], target=2.86),
            "SB3": sb3(SB3_SOLVE, ZOO_CARTPOLE, threads=[1]),
            "SBX": sbx(SB3_SOLVE, ZOO_CARTPOLE, threads=[2]),
        },
    ),
    "to-pendulum": Workload(
        "Pendulum-v1",
        steps=200_000,
        stop_return=-250,
        cap_s=90,
        sides={
            # The 20,000 steps of the SAC file are only the first 100 episodes.
            "Rollick": Side(
                "rollick",
                [published("pendulum-ppo"), published("pendulum-sac") | {"steps": 40_000}],
            ),
            "SB3": sb3(SB3_PENDULUM, ZOO_PENDULUM, threads=[1]),
            "SBX": sbx(SB3_PENDULUM, ZOO_PENDULUM, threads=[2]),
        },
    ),
    "to-lunarlander": Workload(
        "LunarLander-v3",
        steps=1_000_000,
        stop_return=200,
        cap_s=150,
        sides={
            "Rollick": Side("rollick", [published("lunarlander-ppo")]),
            "SB3": sb3(SB3_LANDER, ZOO_LANDER, threads=[1]),
            "SBX": sbx(SB3_LANDER, ZOO_LANDER, threads=[2]),
        },
    ),
    "to-halfcheetah": Workload(
        "HalfCheetah-v5",
        steps=1_000_000,
        stop_return=1000,
        cap_s=150,
        sides={
            "Rollick": Side("rollick", [published("halfcheetah-ppo")]),
            "SB3": sb3(SB3_CHEETAH, ZOO_CHEETAH, threads=[1]),
            "SBX": sbx(SB3_CHEETAH, ZOO_CHEETAH, threads=[2]),
        },
    ),
}
