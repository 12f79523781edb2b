"""A plain Hugging Face Trainer script: a small GPT-2 learns the bytes of a text file."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

CONTEXT = 32


@dataclass
class Options:
    text: str


options, arguments = HfArgumentParser([Options, TrainingArguments]).parse_args_into_dataclasses()
set_seed(arguments.seed)
tokens = torch.tensor(list(Path(options.text).read_bytes()))
samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
config = GPT2Config(vocab_size=256, n_positions=CONTEXT, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)

trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples)
trainer.train()
trainer.save_model(f"{arguments.output_dir}/final")
