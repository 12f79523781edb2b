"""A Trainer script that knows nothing of trainonce. It takes the Trainer's own flags, and a few more.

Like many a research script, it has a subclass that adds a file of its own to each checkpoint, finds the
checkpoint to resume from by itself, and writes `final/` whenever train() returns.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from steering import note_update, note_weights
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class Options:
    notes: str
    samples: int = 72
    stop_after: int = 0
    stage_2: str | None = None  # where a second train() saves, below the first one's folder


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


class Steering(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note_update(options.notes, state.global_step)
        control.should_training_stop |= state.global_step == options.stop_after


class MarkingTrainer(Trainer):
    def _save_checkpoint(self, *arguments, **keywords):
        super()._save_checkpoint(*arguments, **keywords)
        if self.is_world_process_zero():
            Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "marker").write_text("whole")


if "--deepspeed" in sys.argv:  # each of these saves a minute of compiling
    import deepspeed

    from trainer import cpu_adam

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    cpu_adam.load()
if "--fsdp" in sys.argv:
    from on_cpus import let_accelerate_shard

    let_accelerate_shard()
options, arguments = HfArgumentParser([Options, TrainingArguments]).parse_args_into_dataclasses()
set_seed(arguments.seed)
rows = list(torch.randint(0, 16, (options.samples, 12), generator=torch.Generator().manual_seed(0)))
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=32, n_positions=12, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
)
data = Rows(rows)
trainer = MarkingTrainer(model, arguments, train_dataset=data, eval_dataset=Rows(rows[:4]), callbacks=[Steering])
resume = arguments.resume_from_checkpoint
if resume == "auto":
    resume = get_last_checkpoint(arguments.output_dir) if os.path.isdir(arguments.output_dir) else None
trainer.train(resume_from_checkpoint=resume)
if (crash := Path(options.notes, "crash-at-the-end")).exists():
    crash.unlink()
    raise RuntimeError("planted after train()")
if options.stage_2 is not None:
    arguments.output_dir = os.path.join(arguments.output_dir, options.stage_2)
    trainer.train()
note_weights(options.notes, model)
trainer.save_model(os.path.join(arguments.output_dir, "final"))
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
