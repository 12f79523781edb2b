"""An HF Trainer script that knows nothing of trainonce, and notes when each update ends: OUT SETTINGS."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers

out, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
ticks, began = [], [0.0]


class Ticks(transformers.TrainerCallback):
    def on_step_end(self, *_: object, **__: object) -> None:
        ticks.append(time.perf_counter())


def begin(*_: object) -> None:
    began[0] = time.perf_counter()


def pad(*_: object) -> None:
    """Forward and backward take a fixed time, so that the model's own speed drops out. The hook is outside them."""
    while time.perf_counter() < began[0] + settings["length"]:
        pass


if "WORLD_SIZE" in os.environ:
    import deepspeed

    from trainer import distributed

    distributed.start(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), False)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
config = transformers.AutoConfig.from_pretrained(settings["model"])
rows = torch.randint(0, 256, (settings["samples"], settings["context"]))
arguments = transformers.TrainingArguments(
    os.environ.get("TRAINONCE_OUTPUT", str(out.with_name("output"))),
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
    disable_tqdm=True,
    save_strategy="no",
    **settings["arguments"],
)
data = [{"input_ids": row, "labels": row} for row in rows]
model = transformers.AutoModelForCausalLM.from_config(config)
if "length" in settings:
    model.register_forward_pre_hook(begin)
    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(pad)
transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Ticks]).train()
if os.environ.get("RANK", "0") == "0":
    out.write_text(json.dumps(ticks))
