"""A Trainer script with no dropout, whose rows have different counts of tokens. Its argument is JSON."""

import json
import os
import sys

import torch
import transformers

from trainonce.hooks.hf import adapter

options = json.loads(sys.argv[1])
if "deepspeed" in options:  # this saves a minute of compiling
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
adapter.patch(transformers.trainer)
count, drawn = options.pop("samples"), torch.Generator().manual_seed(0)
usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 3e-3, "warmup_steps": 3}
quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
arguments = transformers.TrainingArguments(**usual | quiet | options)
tokens = torch.randint(0, 16, (count, 12), generator=drawn)
rows = [{"input_ids": row, "labels": row.masked_fill(torch.arange(12) < n % 9, -100)} for n, row in enumerate(tokens)]
transformers.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, use_cache=False, **sizes))


class Drawing(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        with open(os.path.join(args.output_dir, "drawn"), "a") as file:
            print(state.global_step, torch.rand(()).item(), file=file)


trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=[Drawing])
trainer.train()
trainer.save_model(os.path.join(arguments.output_dir, "final"))
if torch.distributed.is_initialized():
    torch.distributed.barrier()
