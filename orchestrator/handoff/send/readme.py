"""The page that tells whoever gets a bundle what it is, and what to type."""

import json
import os
import shlex
from collections.abc import Iterable, Sequence

from orchestrator.handoff.bundle import BundleRecord
from orchestrator.model.fields import format_duration, format_size
from orchestrator.model.history import History
from trainonce.contract import SCIENCE
from trainonce.saving.checkpoints import Choice


def next_command(history: History, record: BundleRecord, folder: str) -> str:
    sources = history.spec.all_inputs()
    elsewhere = dict.fromkeys(
        os.path.dirname(sources[name].path) for name, each in record.inputs.items() if not each.place
    )
    return shlex.join(["trainonce", "adopt", folder, *(word for old in elsewhere for word in ("--map", f"{old}=NEW"))])


def readme(history: History, record: BundleRecord, choices: Sequence[Choice], notes: Sequence[str]) -> str:
    spec, handoff = history.spec, record.handoff
    contract = choices[0].seal.contract if choices and choices[0].seal else {}
    invariants = {
        "science digest": spec.digest,
        "seed": spec.seed,
        "ranks that the batch settings count for" if spec.changes_ranks else "nodes times ranks": spec.written_for,
        **{name: json.dumps(value, ensure_ascii=False) for name, value in contract.items() if name != SCIENCE},
        "code": spec.snapshot and f"{spec.code_digest[:12]}, at commit {spec.snapshot.commit or '(none)'}",
    }
    inputs = {
        name: (
            f"{each.digest}, "
            f"{f'in {each.place}' if each.place else f'NOT INCLUDED; it was {spec.all_inputs()[name].path}'}"
        )
        for name, each in record.inputs.items()
    }
    owner = (
        f"Only the installation {handoff.to} can adopt it."
        if handoff.to
        else "Adopt it once: a copy of this folder has no receipt of the others."
    )
    sections = [
        f"# {spec.full_name}",
        f"An arm that trainonce has handed off from {handoff.source}, where it no longer trains. {owner}",
        "## Carry it on",
        _where_to_resume(history, choices),
        *(
            [f"It had failed, and will be adopted on hold: {failure.reason}"]
            if (failure := history.failure_before_leaving)
            else []
        ),
        "In this folder, on the other cluster:",
        "\n".join(
            [
                "```sh",
                "sha256sum -c --quiet SHA256SUMS",
                *(f"export {name}=..." for name in record.withheld),
                next_command(history, record, "."),
                "```",
            ]
        ),
        "Add `--map OLD=NEW` for each folder that has another path there, and `--set root=DIR` or `--set cluster=NAME` "
        "to say where the arm is to live. By default that is `runs` in the current folder.",
        "## What may not change",
        _table(invariants.items()),
        *(["## Inputs", _table(inputs.items())] if inputs else []),
        "## Measured",
        _table(_measured(history, choices)),
        *(["## Libraries", _table(record.versions.items())] if record.versions else []),
        *(["## Notes", "\n".join(f"- {note}" for note in notes)] if notes else []),
    ]
    return "\n\n".join(sections) + "\n"


def _where_to_resume(history: History, choices: Sequence[Choice]) -> str:
    if not choices:
        return "Nothing has been saved yet."
    found = [each.found for each in choices if each.found]
    places = [f"`arm/attempt-{history.attempt}/{'' if each.kept else 'output/'}{each.name}`" for each in found]
    until = f" and stops at {history.spec.target}" if history.spec.target else ""
    goal = f"It goes on at update {choices[0].update + 1}{until}, from"
    if history.completion:
        goal = f"It is complete at update {choices[0].update}, and goes on if `until` is raised. Its checkpoint is"
    return f"{goal} {places[0]}." + "".join(f" The fallback is {place}." for place in places[1:])


def _measured(history: History, choices: Sequence[Choice]) -> Iterable[tuple[str, object]]:
    endings = [each.ending for each in history.allocations if each.ending]
    for name, key in (
        ("time per update, on average", "pace"),
        ("the slowest update", "update_seconds"),
        ("the slowest save", "save_seconds"),
        ("start-up", "startup_seconds"),
    ):
        seconds = next((value for each in reversed(endings) if (value := getattr(each, key))), None)
        shown = seconds and (format_duration(round(seconds, 1)) if seconds > 1 else f"{seconds * 1000:.3g} ms")
        yield name, shown or "not measured"
    for name, key in (("peak memory of a node", "peak_memory"), ("peak memory of a GPU", "peak_gpu_memory")):
        peak = max((getattr(each, key) or 0 for each in endings), default=0)
        yield name, format_size(peak) if peak else "not measured"
    yield "size of a checkpoint", format_size(choices[0].seal.size) if choices and choices[0].seal else None


def _table(rows: Iterable[tuple[str, object]]) -> str:
    cells = ((name, str(value).replace("|", "\\|")) for name, value in rows if value is not None)
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in cells)])
