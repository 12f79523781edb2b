"""Evaluates a checkpoint of scheduled.py: the weight 4 is best. `hold-N` holds it, and `say-N` is its result."""

import json
import struct
import sys
import time
from pathlib import Path

notes, arm, checkpoint, update, result = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4], sys.argv[5]
with (notes / f"graded-{arm}").open("a") as record:
    print(update, file=record)
while (notes / f"hold-{update}").exists():
    time.sleep(0.02)
(weight,) = struct.unpack("<d", (checkpoint / "model.safetensors").read_bytes()[-8:])
print(f"graded {checkpoint.name}")
said = notes / f"say-{update}"
Path(result).write_text(
    said.read_text() if said.exists() else json.dumps({"score": -abs(weight - 4), "weight": weight})
)
