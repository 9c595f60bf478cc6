"""What Rollick must learn, and within how many steps."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    """A `control` must stay under `target`. `quick` rows, one per algorithm, are `--quick`."""

    algo: str
    env: str
    target: float
    steps: int
    settings: dict = field(default_factory=dict)
    control: bool = False
    quick: bool = False


CARTPOLE = "CartPole-v1"
TAXI = "benchmarks/tasks.py:strict_taxi"
REPEAT = "popgym:popgym-RepeatPreviousEasy-v0"
VAULT = "examples/vault.py:Vault"
GRU = {"model.memory": "gru"}
TWO = {"workers": 2}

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
}
