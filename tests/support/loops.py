"""Arms of one small training run, as each framework's users write it. It has 12 updates, and saves every 4 or 5."""

import json
import shutil

from support import hf
from support.lab import SCRIPTS
from support.waiting import until

_SCRIPTS = {
    "torch": "torch_loop.py NOTES --out {{output}}",
    "accelerate": "accelerate_loop.py NOTES --output_dir {{output}}",
    "lightning": "lightning_cli.py fit --model.notes NOTES --trainer.default_root_dir {{output}}",
}


def command(lab, framework, launcher="python3", flags=""):
    for name in ("steering.py", "moved.py", "on_cpus.py"):
        shutil.copy(SCRIPTS / name, lab.project)
    if framework == "transformers":
        return hf.command(lab, launcher, f"--max_steps 12 --save_steps 4 {flags}")
    line = _SCRIPTS[framework.removeprefix("pytorch_")].replace("NOTES", str(lab.notes))
    text = (SCRIPTS / line.split()[0]).read_text()
    lab.write(line.split()[0], text.replace("lightning.pytorch", framework) if "_" in framework else text)
    return f"{launcher} {line} {flags}"


def weights(lab):
    return json.loads((lab.notes / "weights").read_text())


def weights_without_us(lab, line):
    hf.run_without_us(lab, line)
    return json.loads((lab.folder / "plain-notes/weights").read_text())


def cancel_at(lab, update):
    """`pause-N` must have been planted before the submit."""
    _await(lab, update)
    heard = len(lab.events("stopping"))
    lab.cli("cancel", "a")
    until(lambda: lab.events("stopping")[heard:], "the supervisor to hear of it")
    lab.lift(f"pause-{update}")
    return lab.wait("cancelled")


def crash_at(lab, update, saved):
    """As `cancel_at`, once that update or a later one is sealed."""
    _await(lab, update)
    until(lambda: max(lab.checkpoints(), default=0) >= saved, "its save")
    lab.plant(f"crash-{update}")
    lab.lift(f"pause-{update}")


def _await(lab, update):
    reached = lab.notes / f"reached-pause-{update}"
    until(lambda: reached.exists() or lab.show()["state"] == "failed", f"update {update}")
    assert reached.exists(), lab.story()


def redone(lab):
    return sum(each["redone"] for each in lab.allocations())
