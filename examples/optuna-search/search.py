"""Drives a search with Optuna's ask and tell. Each trial is an arm, so it may take as many jobs as it needs.

Run it again after an interruption: the sampler is seeded, so it asks the same, and no arm is trained twice.
"""

import sys
from pathlib import Path

import optuna

import trainonce

ROUNDS, AT_ONCE = 3, 2

study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4))
campaign = {"campaign": "search", "code": Path(__file__).parent, "command": "python3 fit.py {{params.lr}}"}

with trainonce.connect() as lab:
    for _ in range(ROUNDS):
        trials = {f"trial-{trial.number}": trial for trial in (study.ask() for _ in range(AT_ONCE))}
        arms = {
            name: {"params": {"lr": trial.suggest_float("lr", 1e-3, 2, log=True)}} for name, trial in trials.items()
        }
        lab.submit({**campaign, "arms": arms}, set=sys.argv[1:])
        names = [f"search/{name}" for name in trials]
        lab.wait(*names)
        for row in lab.results(*names):
            if row["state"] == "completed":
                study.tell(trials[row["name"]], row["metrics"]["loss"])
            else:
                study.tell(trials[row["name"]], state=optuna.trial.TrialState.FAIL)

print(f"The best is trial-{study.best_trial.number}, with lr {study.best_params['lr']:.3g}.")
