"""The built-in algorithms, by name."""

from rollick.algorithms.actor_critic import A2C, A3C, APPO, IMPALA, MAPPO, PPO
from rollick.algorithms.cloning import BC
from rollick.algorithms.q_learning import APEX, DQN, IQL, QMIX, R2D2, VDN
from rollick.algorithms.sac import SAC

ALGORITHMS = {
    "ppo": PPO,
    "appo": APPO,
    "impala": IMPALA,
    "a2c": A2C,
    "a3c": A3C,
    "dqn": DQN,
    "apex": APEX,
    "r2d2": R2D2,
    "sac": SAC,
    "iql": IQL,
    "vdn": VDN,
    "qmix": QMIX,
    "mappo": MAPPO,
    "bc": BC,
}
