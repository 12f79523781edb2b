"""Writes checkpoints with Orbax, and the weights that each should export. Usage: with_orbax.py FOLDER"""

import os
import sys
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax

ROOT = Path(sys.argv[1])
random = np.random.default_rng(0)
kernel, bias = jnp.asarray(random.random((130, 67)), jnp.float32), jnp.asarray(random.random(67), jnp.bfloat16)
params = {"dense": {"kernel": kernel, "bias": bias}}
moments = {"mu": {"dense": {"kernel": kernel * 2, "bias": bias * 2}}}
state = {"params": params, "opt_state": moments, "step": 2}
safetensors.flax.save_file({"dense.kernel": kernel, "dense.bias": bias}, ROOT / "orbax.expected")

with ocp.CheckpointManager(ROOT / "orbax-composite") as manager:
    for step in (1, 2):
        items = {"params": ocp.args.StandardSave(params), "opt_state": ocp.args.StandardSave(moments)}
        manager.save(step, args=ocp.args.Composite(**items, position=ocp.args.JsonSave({"row": step})))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(ROOT / "orbax-flat" / "2", state)
for name, options in {"orbax-no-ocdbt": {"use_ocdbt": False}, "orbax-zarr3": {"use_zarr3": True}}.items():
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(ROOT / name / "2", state)
