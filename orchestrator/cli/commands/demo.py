"""`trainonce demo`: the real commands, on the local scheduler, in a folder of its own."""

import math
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import typer

from orchestrator.errors import BadInputError
from orchestrator.schemas.filters import UpdateQuery
from orchestrator.schemas.paging import every
from orchestrator.schemas.views import AllocationView, ArmDetail, EventView, UpdateView
from orchestrator.sdk.connection import connect
from trainonce.errors import TrainonceError
from trainonce.hashing import files_under, hash_file

UPDATES, PAUSE_AT = 150, 100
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
checkpoints: {{every: 25}}
arms:
  unbroken: {{}}
  chunked: {{until: {PAUSE_AT}}}
"""


class _Demo:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.home = folder / "home"
        self._steps = 0
        for name in [name for name in os.environ if name.startswith("TRAINONCE_")]:
            del os.environ[name]
        os.environ["TRAINONCE_HOME"] = str(self.home)
        self._backend = connect()

    def say(self, text: str) -> None:
        self._steps += 1
        title = f"{self._steps}. {text}"
        print(f"\n\033[1m{title}\033[0m" if sys.stdout.isatty() else f"\n{title}", flush=True)

    def run(self, *arguments: str) -> None:
        print(f"\n$ trainonce {shlex.join(arguments)}", flush=True)
        if self.call(*arguments).returncode:
            raise TrainonceError(f"The demo stopped at that command. Look into it with TRAINONCE_HOME={self.home}.")

    def call(self, *arguments: str, capture: bool = False) -> subprocess.CompletedProcess[bytes]:
        command = [sys.executable, "-P", "-m", "orchestrator.cli", *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=capture)

    def show(self, arm: str) -> ArmDetail:
        return self._backend.show("demo", arm)

    def allocations(self, arm: str) -> list[AllocationView]:
        return self.show(arm).attempts[-1].allocations

    def updates(self, arm: str) -> list[UpdateView]:
        return list(every(partial(self._backend.updates, "demo", arm, UpdateQuery())))

    def events(self, arm: str) -> list[EventView]:
        return list(every(partial(self._backend.events, "demo", arm)))


def run_demo(folder: Path | None) -> None:
    began = time.monotonic()
    if folder is not None and folder.exists() and any(folder.iterdir()):
        raise BadInputError(f"{folder} is not empty. Name a new folder, or leave out --folder.")
    # This also warms the disk cache, so that the first start-up is like the later ones.
    if subprocess.run([sys.executable, "-P", "-c", "import deepspeed, safetensors"], capture_output=True).returncode:
        raise BadInputError("The demo trains for real, and needs DeepSpeed. Install trainonce with its `train` extra.")
    folder = folder.absolute() if folder else Path(tempfile.mkdtemp(prefix="trainonce-demo-"))
    folder.mkdir(parents=True, exist_ok=True)
    demo = _Demo(folder)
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

    limit = _short_limit(demo)
    demo.say(f"Train the same experiment to update {PAUSE_AT}, in a job of only {limit} s. A twin needs a reason.")
    demo.run(
        "submit", "demo.yaml", "chunked", "--set", f"resources.time={limit}s", "--duplicate", "compare the weights"
    )

    demo.say("Submit it again, as happens by accident. Nothing is queued.")
    demo.run("submit", "demo.yaml", "chunked", "--set", f"resources.time={limit}s")

    demo.say("That job saves before its time limit, and the next one resumes. Give the later ones more time.")
    _cross_a_limit(demo, limit)

    newest = Path(demo.show("chunked").checkpoints[-1].path)
    victim = max((newest / name for name in files_under(newest)), key=os.path.getsize)
    demo.say(f"Flip one bit in {victim.relative_to(newest.parent)}, then train on to update {UPDATES}.")
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.write_bytes(data)
    demo.run("amend", "chunked", "--set", f"until={UPDATES}")
    demo.run("wait", "chunked")
    demo.run("show", "chunked")

    demo.say("Compare the two arms.")
    _compare(demo)


def _cross_a_limit(demo: _Demo, limit: int) -> None:
    """Only one job is short, since start-up may take all of such a job on a machine that has got busy."""
    while True:
        while demo.show("chunked").state == "queued" and not demo.allocations("chunked")[0].started_at:
            time.sleep(0.2)
        demo.run("amend", "chunked", "--set", "resources.time=10m")
        demo.run("wait", "chunked")
        if (outcome := demo.allocations("chunked")[0].outcome) == "time_limit":
            return
        limit = math.ceil(limit / 2) if outcome == "finished" else limit * 2
        print(f"\nThe machine's speed has changed, so that job did not save at its limit. Once more, with {limit} s.")
        demo.run("restart", "chunked", "--yes", "--set", f"resources.time={limit}s")


def _short_limit(demo: _Demo) -> int:
    """Long enough on this machine to start up and train about half of the way to the pause."""
    started = demo.allocations("unbroken")[0].started_at
    assert started is not None
    return math.ceil((demo.updates("unbroken")[PAUSE_AT // 2].time - started).total_seconds() * 1.1)


def _compare(demo: _Demo) -> None:
    arms = ("unbroken", "chunked")
    digests = {arm: hash_file(Path(demo.show(arm).output, "final", "model.safetensors")) for arm in arms}
    losses = [[update.metrics["loss"] for update in demo.updates(arm)] for arm in arms]
    stops = sum(each.outcome == "time_limit" for each in demo.allocations("chunked"))
    fallbacks = [event.message for event in demo.events("chunked") if event.kind == "fell_back"]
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
