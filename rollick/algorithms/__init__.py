"""The built-in algorithms by name. `resolve` fits a user's settings to an algorithm."""

from rollick.algorithms.actor_critic import A2C, A3C, APPO, IMPALA, MAPPO, POCA, PPO
from rollick.algorithms.cloning import BC
from rollick.algorithms.cql import CQL
from rollick.algorithms.nashpg import NASHPG
from rollick.algorithms.offline_iql import OFFLINE_IQL
from rollick.algorithms.pqn import PQN
from rollick.algorithms.q_learning import APEX, DQN, IQL, QMIX, R2D2, VDN
from rollick.algorithms.rainbow import RAINBOW
from rollick.algorithms.sac import SAC
from rollick.algorithms.td3 import TD3
from rollick.algorithms.xqc import XQC

ALGORITHMS = {
    "ppo": PPO,
    "appo": APPO,
    "impala": IMPALA,
    "a2c": A2C,
    "a3c": A3C,
    "dqn": DQN,
    "apex": APEX,
    "r2d2": R2D2,
    "rainbow": RAINBOW,
    "pqn": PQN,
    "sac": SAC,
    "td3": TD3,
    "xqc": XQC,
    "iql": IQL,
    "vdn": VDN,
    "qmix": QMIX,
    "mappo": MAPPO,
    "poca": POCA,
    "nashpg": NASHPG,
    "bc": BC,
    "offline_iql": OFFLINE_IQL,
    "cql": CQL,
}
