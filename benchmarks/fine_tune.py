"""Tunes a real model in two jobs on a private Slurm, and compares its export with the original in transformers."""

import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from support.sandbox import Sandbox
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(generator: random.Random) -> list[dict[str, str]]:
    hours, limit = generator.randint(30, 400), generator.choice((12, 24, 48))
    question = f"My run takes {hours} hours, and a job may last {limit}. What now?"
    answer = f"Chunks of {limit} hours: each saves before its limit, and a standby resumes."
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def held_out_loss(name: str, chats: list[list[dict[str, str]]]) -> float:
    """Computed by transformers alone."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    losses = []
    for messages in chats:
        tokens = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=True)["input_ids"]
        labels = tokens.clone()
        labels[:, : len(prompt)] = -100
        with torch.no_grad():
            losses.append(model(tokens, labels=labels).loss.item())
    return sum(losses) / len(losses)


def main(folder: Path, slurm: Sandbox) -> None:
    def trainonce(*arguments: str) -> str:
        environment = {**os.environ, "TRAINONCE_HOME": str(folder / "home"), **slurm.variables}
        command = [sys.executable, "-m", "orchestrator.cli", *arguments]
        return subprocess.run(
            command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    generator = random.Random(0)
    sets = {name: [chat(generator) for _ in range(count)] for name, count in (("train", 32), ("held-out", 4))}
    for name, chats in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    trainer = {
        "model": {"hf": MODEL, "context": 128},
        "data": "train.jsonl",
        "validation": {"path": "held-out.jsonl", "every": 4},
        "optimizer": {"lr": 1e-4},
        "schedule": {"updates": 8, "warmup": 2},
        "batch": {"micro": 2},
    }
    campaign = {
        "campaign": "tune",
        "trainer": trainer,
        "resources": {"nodes": 2},
        "until": "0.5 epochs",
        "arms": {"a": {}},
    }
    (folder / "campaign.json").write_text(json.dumps(campaign))
    for arguments in (
        ["submit", "campaign.json"],
        ["wait", "a"],
        ["amend", "a", "--set", "until=1 epoch"],
        ["wait", "a"],
    ):
        trainonce(*arguments)
    trainonce("export", "a", "--out", "served")
    print(trainonce("show", "a"), trainonce("updates", "a"))
    print(f"Held-out loss: {held_out_loss(MODEL, sets['held-out']):.3f} before.")
    print(f"Held-out loss: {held_out_loss(str(folder / 'served'), sets['held-out']):.3f} in the export.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, closing(Sandbox("--nodes", "2")) as sandbox:
        main(Path(scratch), sandbox)
