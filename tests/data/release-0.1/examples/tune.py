"""Searches PPO's settings with Optuna, and stops the trials that lag:

python examples/tune.py CartPole-v1 --trials 20 --steps 40000
"""

import argparse
import tempfile

import optuna

import rollick


def objective(trial, env, steps):
    settings = {
        "lr": trial.suggest_float("lr", 1e-4, 1e-2, log=True),
        "epochs": trial.suggest_int("epochs", 2, 10),
        "entropy_weight": trial.suggest_float("entropy_weight", 1e-4, 1e-1, log=True),
        "eval.every_steps": steps // 4,
    }

    def report(metrics):
        if "eval_return_mean" in metrics:
            trial.report(metrics["eval_return_mean"], 4 * metrics["steps"] // steps)
            return trial.should_prune()

    with tempfile.TemporaryDirectory() as out:
        options = {"steps": steps, "workers": 0, "seed": trial.number, "out": out}
        result = rollick.train("ppo", env, settings=settings, callback=report, **options)
    if result.metrics["steps"] < steps:
        raise optuna.TrialPruned
    return result.metrics["eval_return_mean"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=40_000)
    args = parser.parse_args()
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(lambda trial: objective(trial, args.env, args.steps), args.trials)
    print(f"Best return {study.best_value:.4g}, with {study.best_params}")
