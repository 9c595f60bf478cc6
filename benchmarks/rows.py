"""What Rollick must learn, and within how many steps."""

from dataclasses import dataclass, field
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Row:
    """A `control` must stay under `target`, and a row that `settles` must end at exactly that.

    `quick` rows, one per algorithm, are `--quick`.
    """

    algo: str
    env: str
    target: float
    steps: int
    settings: dict = field(default_factory=dict)
    control: bool = False
    quick: bool = False
    settles: bool = False


CARTPOLE = "CartPole-v1"
TAXI = "benchmarks/tasks.py:strict_taxi"
REPEAT = "popgym:popgym-RepeatPreviousEasy-v0"
VAULT = "examples/vault.py:Vault"
GRU = {"model.memory": "gru"}
TWO = {"workers": 2}
DOORS_ONLY = {"env_args.pixels": False, "env_args.dial": False}
TWO_STEP = "examples/two_step.py:TwoStep"
RANDOM_PLAY = {"epsilon_end": 1, "n_step": 1}
FORAGING = "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"


def example(name):
    return yaml.safe_load(Path(f"examples/{name}.yaml").read_text())


ROWS = {
    "ppo-cartpole": Row("ppo", CARTPOLE, 475, 200_000, quick=True),
    "appo-cartpole": Row("appo", CARTPOLE, 475, 1_000_000, TWO, quick=True),
    "impala-cartpole": Row("impala", CARTPOLE, 475, 1_000_000, TWO, quick=True),
    "a3c-cartpole": Row("a3c", CARTPOLE, 475, 1_000_000, TWO, quick=True),
    "ppo-acrobot": Row("ppo", "Acrobot-v1", -100, 500_000),
    "ppo-pendulum": Row("ppo", "Pendulum-v1", -250, 1_000_000),
    "ppo-lunarlander": Row("ppo", "LunarLander-v3", 200, 3_000_000),
    "ppo-taxi": Row("ppo", TAXI, 7, 500_000),
    "ppo-repeat": Row("ppo", REPEAT, 0.9, 1_000_000, GRU),
    "ppo-repeat-control": Row("ppo", REPEAT, 0, 1_000_000, control=True),
    "ppo-doorkey": Row("ppo", "minigrid:MiniGrid-DoorKey-5x5-v0", 0.9, 300_000),
    "ppo-vault": Row("ppo", VAULT, 0.9, 300_000, GRU),
    "appo-vault": Row("appo", VAULT, 0.9, 300_000, GRU),
    "impala-vault": Row("impala", VAULT, 0.9, 300_000, GRU),
    "a3c-vault": Row("a3c", VAULT, 0.9, 300_000, GRU),
    "dqn-cartpole": Row("dqn", CARTPOLE, 475, 300_000, quick=True),
    "apex-cartpole": Row("apex", CARTPOLE, 475, 300_000, quick=True),
    "dqn-taxi": Row("dqn", TAXI, 7, 500_000),
    "dqn-mountaincar": Row("dqn", "MountainCar-v0", -120, 300_000, example("mountaincar")),
    "r2d2-repeat": Row("r2d2", REPEAT, 0.8, 2_000_000),
    "sac-pendulum": Row("sac", "Pendulum-v1", -200, 30_000, quick=True),
    "sac-cartpole": Row("sac", CARTPOLE, 450, 150_000),
    "sac-vault": Row("sac", VAULT, 0.9, 100_000, GRU | {"env_args.pixels": False}),
    "r2d2-vault": Row("r2d2", VAULT, 0.9, 100_000, DOORS_ONLY, quick=True),
    "iql-vault": Row("iql", VAULT, 0.9, 100_000, DOORS_ONLY, quick=True),
    "qmix-two-step": Row("qmix", TWO_STEP, 8, 20_000, RANDOM_PLAY, quick=True),
    "vdn-two-step": Row("vdn", TWO_STEP, 7, 20_000, RANDOM_PLAY, quick=True, settles=True),
    "qmix-foraging": Row("qmix", FORAGING, 0.45, 5_000_000),
    "mappo-foraging": Row("mappo", FORAGING, 0.45, 5_000_000),
    "mappo-spread": Row("mappo", "mpe2.simple_spread_v4:parallel_env", -20, 2_000_000, quick=True),
}
