"""A plain Hugging Face Trainer script: a small network learns in which quarter of the plane a point lies."""

import argparse

import torch
from transformers import Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--decay", choices=["true", "false"], default="false")
parser.add_argument("--steps", type=int, default=20000, help="a cooldown ends halfway, and decays in its last fifth")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output_dir", required=True)
options = parser.parse_args()


class Quarters(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = torch.nn.Linear(2, 16), torch.nn.Linear(16, 4)

    def forward(self, points: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(self.out(self.hidden(points).relu()), labels)}


set_seed(options.seed)
samples = [{"points": point, "labels": 2 * int(point[0] > 0) + int(point[1] > 0)} for point in torch.randn(4096, 2)]
cools = options.decay == "true"
arguments = TrainingArguments(
    options.output_dir,
    learning_rate=options.lr,
    max_steps=options.steps // 2 if cools else options.steps,
    warmup_steps=options.steps // 20,
    lr_scheduler_type="warmup_stable_decay" if cools else "constant_with_warmup",
    lr_scheduler_kwargs={"num_decay_steps": options.steps // 10} if cools else {},
    save_strategy="no",
    seed=options.seed,
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)
Trainer(Quarters(), arguments, train_dataset=samples).train()
