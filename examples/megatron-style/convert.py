"""Turns a distributed checkpoint into weights as Hugging Face stores them: convert.py CHECKPOINT OUT"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

checkpoint, out = map(Path, sys.argv[1:])
state = {"model": {"weight": torch.zeros(8)}}
dcp.load(state, checkpoint_id=next(checkpoint.glob("iter_*")), no_dist=True)
out.mkdir(exist_ok=True)
safetensors.torch.save_file(state["model"], out / "model.safetensors")
print(f"converted {checkpoint.name}")
