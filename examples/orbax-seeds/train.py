"""Fits a line with JAX, and has Orbax save in the background at orbax/STEP.

It has a fault: it leaves without waiting for its last save. For that, call manager.wait_until_finished() at the end.
--slow-storage imitates the file system on which that shows.
"""

import argparse
import os
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--slow-storage", type=float, default=0.0, help="seconds that the last save takes to commit")
arguments = parser.parse_args()


committing, commit = threading.Event(), ocp.StandardCheckpointHandler.finalize


def commit_slowly(handler: ocp.StandardCheckpointHandler, directory: Path) -> None:
    if directory.parent.name.partition(".")[0] == str(arguments.steps):
        committing.set()
        time.sleep(arguments.slow_storage)
    commit(handler, directory)


ocp.StandardCheckpointHandler.finalize = commit_slowly


@jax.jit
def train(params, momentum, step):
    x = jax.random.normal(jax.random.fold_in(jax.random.key(arguments.seed), step), (16,))
    loss, gradient = jax.value_and_grad(lambda p: jnp.mean((p["slope"] * x + p["offset"] - 3 * x - 1) ** 2))(params)
    momentum = jax.tree.map(lambda m, g: 0.5 * m + g, momentum, gradient)
    return jax.tree.map(lambda p, m: p - 0.002 * m, params, momentum), momentum, loss


manager = ocp.CheckpointManager(arguments.out.absolute() / "orbax")
params = momentum = {"slope": jnp.zeros(1), "offset": jnp.zeros(1)}
start = manager.latest_step() or 0
if start:
    like = {name: ocp.args.StandardRestore(params) for name in ("model_params", "optimizer_state")}
    restored = manager.restore(start, args=ocp.args.Composite(**like))
    params, momentum = restored["model_params"], restored["optimizer_state"]

for step in range(start + 1, arguments.steps + 1):
    params, momentum, loss = train(params, momentum, step)
    if step % 50 == 0:
        print(f"step={step} loss={loss:.5f}", flush=True)
        items = {"model_params": params, "optimizer_state": momentum}
        manager.save(
            step, args=ocp.args.Composite(**{name: ocp.args.StandardSave(item) for name, item in items.items()})
        )

# Stands in for a final evaluation, which outlasts the last save only on quick storage.
if arguments.slow_storage:
    committing.wait()
else:
    manager.wait_until_finished()
os._exit(0)
