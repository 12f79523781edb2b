"""How the cost of reading input grows: each kind at a large usual size, and at ten times that."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.common import Row, seconds
from orchestrator.checkpoints.inspection import inspect
from orchestrator.importer.convert import convert
from orchestrator.job.agent.output import Lines
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.resolve import resolve

Work = Callable[[], object]
_TOP = "campaign: c\ncluster: local\ncode: null\n"


def _campaign(folder: Path, text: str) -> Work:
    (folder / "c.yaml").write_text(_TOP + text)
    return lambda: resolve(read_document(folder / "c.yaml"), folder / "home")


def _arms(folder: Path, count: int) -> Work:
    arms = "".join(f"  a{n}: {{params: {{lr: {n}e-6}}}}\n" for n in range(count))
    return _campaign(folder, f"command: train {{{{params.lr}}}}\narms:\n{arms}")


def _aliases(folder: Path, count: int) -> Work:
    params = f"{{row: &row {list(range(100))}, rows: [{'*row, ' * (count // 100)}]}}"
    return _campaign(folder, f"command: train\nparams: {params}\narms: {{a: {{}}}}")


def _includes(folder: Path, count: int) -> Work:
    for n in range(count):
        (folder / f"{n}.yaml").write_text(f"params: { {f'p{n}_{key}': key for key in range(20)} }")
    return _campaign(folder, f"command: train\ninclude: {[f'{n}.yaml' for n in range(count)]}\narms: {{a: {{}}}}")


def _manifest(folder: Path, count: int) -> Work:
    (folder / "m.jsonl").write_text('{"text": "a record of some length, as they are"}\n' * count)
    return _campaign(folder, "trainer: {data: m.jsonl, schedule: {updates: 10}}\narms: {a: {}}")


def _job_script(folder: Path, count: int) -> Work:
    lines = "".join(f'export V{n}="$HOME/{n}"\nmodule load m{n}\n' for n in range(count // 2))
    (folder / "job.sh").write_text(f"#!/bin/bash\n#SBATCH -t 60\n{lines}python train.py --data $V1\n")
    return lambda: convert(folder / "job.sh", folder)


def _header(folder: Path, count: int) -> Work:
    tensors = {f"w{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(count)}
    header = json.dumps(tensors).encode()
    (folder / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(count))
    return lambda: inspect(folder / "m.safetensors", quick=True)


def _log_line(folder: Path, count: int) -> Work:
    lines, block = Lines([r"step (?P<update>\d+)"]), b"x" * 10**6
    return lambda: [lines.matching(block) for _ in range(count)]


_KINDS = {
    "arms in a file": (_arms, 200),
    "values behind aliases": (_aliases, 10_000),
    "included files": (_includes, 20),
    "JSONL records": (_manifest, 100_000),
    "lines of a job script": (_job_script, 200),
    "tensors in a header": (_header, 10_000),
    "MB in one line of a log": (_log_line, 10),
}


def measure(folder: Path, runs: int) -> Iterator[Row]:
    def once(make: Callable[[Path, int], Work], count: int, run: int) -> float:
        (place := folder / f"{make.__name__}-{count}-{run}").mkdir()
        return seconds(make(place, count))

    for what, (make, usual) in _KINDS.items():
        once(make, usual, -1)  # builds the validators
        small, large = (median(once(make, count, run) for run in range(runs)) for count in (usual, 10 * usual))
        beside = f"{usual:,}: {small:.3f} s"
        yield Row(f"Reading {10 * usual:,} {what}", f"{large:.2f} s", beside, "linear", large < 15 * small)
