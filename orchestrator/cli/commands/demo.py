"""`trainonce demo`: the real commands, on the local scheduler, in a folder of its own."""

import json
import math
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import typer

from orchestrator.errors import BadInputError
from trainonce.errors import TrainonceError
from trainonce.hashing import files_under, hash_file

UPDATES, PAUSE_AT = 300, 200
CAMPAIGN = f"""\
campaign: demo
cluster: local
trainer:
  model: {{gpt: {{layers: 2, width: 64, heads: 4, context: 64, dropout: 0.1}}}}
  data: [{{path: corpus.txt}}]
  epochs: 100
  optimizer: {{name: adamw, lr: 3e-3}}
  schedule: {{kind: cosine, updates: {UPDATES}, warmup: 20}}
  batch: {{micro: 4, accumulation: 2}}
resources: {{ranks: 2}}
checkpoints: {{every: 50}}
arms:
  unbroken: {{}}
  chunked: {{until: {PAUSE_AT}}}
"""


class _Demo:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "home"
        self._steps = 0
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("TRAINONCE_")}
        self._environment["TRAINONCE_HOME"] = str(self.home)

    def say(self, text: str) -> None:
        self._steps += 1
        title = f"{self._steps}. {text}"
        print(f"\n\033[1m{title}\033[0m" if sys.stdout.isatty() else f"\n{title}", flush=True)

    def run(self, *arguments: str) -> None:
        print(f"\n$ trainonce {shlex.join(arguments)}", flush=True)
        if self.call(*arguments).returncode:
            raise self.stopped()

    def stopped(self) -> TrainonceError:
        return TrainonceError(f"The demo stopped at that command. Look into it with TRAINONCE_HOME={self.home}.")

    def ask(self, *arguments: str) -> Any:
        return json.loads(self.call(*arguments, "--json", capture=True).stdout)

    def call(self, *arguments: str, capture: bool = False) -> subprocess.CompletedProcess[bytes]:
        command = [sys.executable, "-P", "-m", "orchestrator.cli", *arguments]
        return subprocess.run(command, cwd=self.folder, env=self._environment, capture_output=capture)


def run_demo(folder: Path | None) -> None:
    began = time.monotonic()
    if folder is not None and folder.exists() and any(folder.iterdir()):
        raise BadInputError(f"{folder} is not empty. Name a new folder, or leave out --folder.")
    # This also warms the disk cache, so that the first start-up is like the later ones.
    if subprocess.run([sys.executable, "-P", "-c", "import deepspeed, safetensors"], capture_output=True).returncode:
        raise BadInputError("The demo trains for real, and needs DeepSpeed. Install trainonce with its `train` extra.")
    demo = _Demo(folder.absolute() if folder else Path(tempfile.mkdtemp(prefix="trainonce-demo-")))
    demo.folder.mkdir(parents=True, exist_ok=True)
    (demo.folder / "corpus.txt").write_text(_corpus())
    (demo.folder / "demo.yaml").write_text(CAMPAIGN)
    print(
        f"Two arms of one small GPT, each on 2 ZeRO-2 ranks. This is {demo.folder / 'demo.yaml'}:\n\n{CAMPAIGN}", end=""
    )
    try:
        _story(demo)
    except BaseException:
        demo.call("cancel", "demo", "--now", capture=True)  # jobs outlive us, Ctrl-C included
        raise
    print(f"\nThat took {time.monotonic() - began:.0f} s. To look around:\n")
    print(f"  export TRAINONCE_HOME={shlex.quote(str(demo.home))}\n  trainonce events chunked")
    print("  trainonce serve --port 0    # prints a link to the dashboard\n")
    if sys.stdin.isatty() and sys.stdout.isatty() and typer.confirm("Start the dashboard now?", default=True):
        print("Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):
            demo.call("serve", "--port", "0")


def _story(demo: _Demo) -> None:
    demo.say("Train the first arm in one go, to compare with.")
    demo.run("submit", "demo.yaml", "unbroken")
    demo.run("wait", "unbroken")

    limit = _short_limit(demo, "unbroken")
    demo.say(f"Train the same experiment to update {PAUSE_AT} in jobs of {limit} s. A twin needs a reason.")
    demo.run(
        "submit", "demo.yaml", "chunked", "--set", f"resources.time={limit}s", "--duplicate", "compare the weights"
    )

    demo.say("Submit it again, as happens by accident. Nothing is queued.")
    demo.run("submit", "demo.yaml", "chunked", "--set", f"resources.time={limit}s")

    demo.say("Each job saves before its time limit, and the next one resumes.")
    _wait_for_chunks(demo, limit)

    newest = Path(demo.ask("show", "chunked")["checkpoints"][-1]["path"])
    victim = max((newest / name for name in files_under(newest)), key=os.path.getsize)
    demo.say(f"Flip one bit in {victim.relative_to(newest.parent)}, then train on to update {UPDATES}.")
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.write_bytes(data)
    demo.run("amend", "chunked", "--set", f"until={UPDATES}", "--set", "resources.time=10m")
    demo.run("wait", "chunked")
    demo.run("show", "chunked")

    demo.say("Compare the two arms.")
    _compare(demo)


def _wait_for_chunks(demo: _Demo, limit: int) -> None:
    """The limit comes from the first arm's times, and a busy machine may since have got slower or quicker."""
    while True:
        print("\n$ trainonce wait chunked", flush=True)
        demo.call("wait", "chunked", "--timeout", f"{5 * limit}s")
        arm = demo.ask("show", "chunked")
        if arm["state"] in ("queued", "running"):
            limit *= 2
            print("\nThe machine has got slower, so start-up takes most of each job.")
            demo.run("amend", "chunked", "--set", f"resources.time={limit}s")
        elif arm["state"] != "completed":
            raise demo.stopped()
        elif _stops(arm):
            return
        else:
            limit = max(1, min(limit - 1, _short_limit(demo, "chunked")))
            print("\nThe machine has got quicker, so one job was enough. Once more, with shorter ones.")
            demo.run("restart", "chunked", "--yes", "--set", f"resources.time={limit}s")


def _stops(arm: Any) -> int:
    return sum(each["outcome"] == "time_limit" for each in arm["attempts"][-1]["allocations"])


def _short_limit(demo: _Demo, arm: str) -> int:
    """Long enough on this machine to start up and train about half of the way to the pause."""
    started = demo.ask("show", arm)["attempts"][-1]["allocations"][0]["started_at"]
    halfway = demo.ask("updates", arm)[PAUSE_AT * 6 // 10]["time"]
    return math.ceil((datetime.fromisoformat(halfway) - datetime.fromisoformat(started)).total_seconds() * 1.1)


def _compare(demo: _Demo) -> None:
    arms = {name: demo.ask("show", name) for name in ("unbroken", "chunked")}
    digests = {name: hash_file(Path(arm["output"], "final", "model.safetensors")) for name, arm in arms.items()}
    losses = [[update["metrics"]["loss"] for update in demo.ask("updates", name)] for name in arms]
    stops = _stops(arms["chunked"])
    fallbacks = [event["message"] for event in demo.ask("events", "chunked") if event["kind"] == "fell_back"]
    same = sum(one == other for one, other in zip(*losses, strict=True))
    print(f"\nStops for the time limit: {stops}\n{' '.join(fallbacks)}")
    print(f"The loss is the same at {same} of {UPDATES} updates, from {losses[0][0]:.3f} to {losses[0][-1]:.3f}.")
    for name, digest in digests.items():
        print(f"{name:<9} final/model.safetensors  sha256 {digest}")
    if len(set(digests.values())) > 1 or same != UPDATES:
        raise TrainonceError(f"The two arms differ, which they never should. Please report it, with {demo.folder}.")
    if not (stops and fallbacks):
        raise TrainonceError("The weights are identical, but the run was not interrupted as the demo intends.")
    print("The weights are identical.")


def _corpus() -> str:
    choose = random.Random(0).choice
    who = ("The first job", "A standby", "Each rank", "The last node", "Our model", "The scheduler")
    does = ("saves", "checks", "resumes from", "waits for", "seals", "keeps")
    what = ("a checkpoint", "the newest update", "its random state", "the lease", "every shard")
    when = ("before the limit", "after midnight", "once", "without a word", "at dawn")
    return "".join(f"{choose(who)} {choose(does)} {choose(what)} {choose(when)}.\n" for _ in range(4000))
