"""Runs the benchmarks, each beside its peer, and prints a Markdown table. It needs a quiet machine."""

import argparse
import importlib
import os
import re
import tempfile
from pathlib import Path

from benchmarks.common import HEAD, enter_installation

ALL = (
    "busy",
    "idle",
    "goodput",
    "saves",
    "hooked_saves",
    "calls",
    "throughput",
    "hashing",
    "scale",
    "grid",
    "journals",
    "readers",
    "memory",
    "growth",
    "history",
    "laptop",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make benchmark ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ALL)}; by default all")
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is of")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ALL):
        parser.error(f"there is no benchmark {min(unknown)}")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else 'an unknown processor'}.")
    print(f"Medians of {arguments.runs} runs.\n\n{HEAD}")
    for name in arguments.names or ALL:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            enter_installation(Path(folder))
            for row in importlib.import_module(f"benchmarks.{name}").measure(Path(folder), arguments.runs):
                print(row, flush=True)


main()
