"""Each library's way to run a speed workload, with our settings put into its words."""

from dataclasses import dataclass, replace
from pathlib import Path

import yaml

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Side:
    """One library's way to run a workload. `library` is `rollick`, or the name of a peer's script.

    `target` is a speed ratio to the fastest peer, or to the side that `beside` names. A side with a
    `flag` runs only when the command has that flag.
    """

    library: str
    variants: list[dict]
    target: float | None = None
    beside: str | None = None
    flag: str | None = None


def ours(envs, settings, workers=(1, 2), target=None):
    plain = {"vectorize": "loop", "precision": "fp32"}
    variants = [{"workers": n, "envs_per_worker": envs // max(n, 1)} for n in workers]
    return Side("rollick", [plain | settings | variant for variant in variants], target)


def published(name):
    return yaml.safe_load((ROOT / "examples" / "published" / f"{name}.yaml").read_text())


def extra(side, beside=None):
    return replace(side, flag="extras", beside=beside)


def sb3(*settings, threads=(1, 2)):
    return Side("sb3", [one | {"threads": n} for one in settings for n in threads])


def sbx(*settings, threads=(1, 2)):
    return sb3(*(one | {"package": "sbx"} for one in settings), threads=threads)


def rltools(settings, threads):
    same = {"minibatch": settings["minibatch"], "warmup": settings["warmup"]}
    same["width"] = settings["model.hidden"][0]
    return Side("rltools_sac", [same | {"threads": n} for n in threads])


def rejax(settings, threads=(1, 2)):
    return Side("rejax_train", [settings | {"threads": n} for n in threads])


def rllib(envs, settings, runners=(0, 1)):
    variants = [settings | {"runners": n, "envs": envs // max(n, 1)} for n in runners]
    return Side("rllib", variants, flag="rllib")


def sb3_replay(settings, envs):
    """Our off-policy `settings` in the words of SB3 and SBX."""
    return {
        "algo": settings["algo"].upper(),
        "envs": envs,
        "policy_kwargs": {"net_arch": settings["model.hidden"]},
        "batch_size": settings["minibatch"],
        "train_freq": settings["unroll"],
        "gradient_steps": round(envs * settings["unroll"] * settings["updates_per_step"]),
        "learning_starts": settings["warmup"],
        "learning_rate": 1e-3,
        "buffer_size": 100_000,
    }


def rejax_round(settings, envs):
    """Our on-policy `settings` in the words of rejax."""
    return {
        "algo": "ppo",
        "num_envs": envs,
        "num_steps": settings["unroll"],
        "num_epochs": settings["epochs"],
        "num_minibatches": settings["batch"] // settings["minibatch"],
        "learning_rate": settings["lr"],
        "agent_kwargs": {"hidden_layer_sizes": settings["model.hidden"], "activation": "tanh"},
    }


def rejax_replay(settings, envs):
    """Our off-policy `settings` in the words of rejax, whose DQN always has two layers of 64."""
    sizes = {"hidden_layer_sizes": settings["model.hidden"]} if settings["algo"] == "sac" else {}
    return sizes | {
        "algo": settings["algo"],
        "num_envs": envs,
        "batch_size": settings["minibatch"],
        "num_epochs": round(envs * settings["updates_per_step"]),
        "fill_buffer": settings["warmup"],
        "learning_rate": 1e-3,
        "buffer_size": 100_000,
        "agent_kwargs": {"activation": "relu"},
    }


def rllib_replay(settings):
    """Our off-policy `settings` in the words of RLlib."""
    return {
        "algo": settings["algo"].upper(),
        "hidden": settings["model.hidden"],
        "activation": "relu",
        "unroll": settings["unroll"],
        "train_batch_size_per_learner": settings["minibatch"],
        "training_intensity": settings["minibatch"] * settings["updates_per_step"],
        "num_steps_sampled_before_learning_starts": settings["warmup"],
    }
