"""A tiny Trainer, for the cases that run the hook in their own process."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(torch.nn.functional.dropout(x, 0.2, self.training))[:, 0] - labels).square().mean()}


class Scored(transformers.Trainer):
    """Its evaluation gives 1 at the updates in `peaks`, rising a little with each, and 0 elsewhere."""

    peaks = ()

    def evaluation_loop(self, *arguments, **keywords):
        output, step = super().evaluation_loop(*arguments, **keywords), self.state.global_step
        output.metrics["eval_score"] = 1 + step / 100 if step in self.peaks else 0.0
        return output


class Steps(transformers.TrainerCallback):
    """Notes each update, and then does what `at` has for it."""

    def __init__(self, at=()):
        self.seen, self.at = [], dict(at)

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)
        self.at.get(state.global_step, lambda: None)()


def build(output, *callbacks, kind=Scored, peaks=(), **options):
    """An epoch has 6 updates."""
    transformers.set_seed(0)
    rows = [{"id": number, "x": x, "labels": x.sum()} for number, x in enumerate(torch.randn(24, 3))]
    usual = {"max_steps": 12, "per_device_train_batch_size": 4, "learning_rate": 0.05, "logging_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(output), **usual | quiet | options)
    trainer = kind(Model(), arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=list(callbacks))
    trainer.peaks = peaks
    return trainer
