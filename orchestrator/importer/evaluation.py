"""What a word comes to for each index of an array.

Bash's arrays, sums and patterns are left to bash. It is given only the statements that do nothing but compute
variables, and it runs restricted and with no PATH, so no program starts and no file is written.
"""

import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from orchestrator.importer.script import Script
from orchestrator.importer.shell import Command, substitutes
from orchestrator.importer.variables import DECLARING, assignments_of, names_in

INDEX = "SLURM_ARRAY_TASK_ID"
_COMPUTING = {*DECLARING, "let", "for", "case", "read", "unset", "printf", "[", "[[", "test"}
_IDLE = {"echo", "exit", "break", "continue", "true", ":"}
_LOOKS_OUTSIDE = re.compile(r"(\[|test|!|&&|\|\|)\s+-[a-mp-y]\s|\s-(nt|ot|ef)\s|\$[0-9$@*#?!]|\$\{[0-9@*!]|~|%\(")
_ACTIVATES = re.compile(r"activate|bashrc|profile|conda|mamba|modules?\b|lmod")
_PREAMBLE = "set -fr; enable -n kill; echo() { :; }"
_SECONDS = 20


@dataclass(frozen=True)
class _Statement:
    text: str
    reads: set[str]
    sets: set[str]


class Evaluator:
    def __init__(self, script: Script, given: Mapping[str, str]) -> None:
        self._given = given
        self._statements: list[_Statement] = []
        self._known, self._by_index = {INDEX, *given}, {INDEX}
        in_functions = {each.name for one in script.earlier if one.inside == "{" for each in assignments_of(one)}
        for _, group in itertools.groupby(script.earlier, lambda command: command.statement.start):
            commands = list(group)
            span = commands[0].statement
            text = script.body[span.start : span.end]
            sets = {each.name for command in commands for each in assignments_of(command)}
            reads = set(_reads(commands, text))
            computes = span.end < script.launch.start and _only_computes(commands, text) and not sets & in_functions
            if computes and reads <= self._known | _set_first(commands):
                self._statements += [_Statement(text, reads, sets)] if sets else []
                self._known |= sets
                self._by_index |= sets if reads & self._by_index else set()
            elif any(each.name in ("source", ".", "eval") and not _ACTIVATES.search(each.text) for each in commands):
                self._known &= {INDEX, *given} - sets  # it may have set any other
            else:
                self._known -= sets

    def varies(self, text: str) -> bool:
        """Whether it depends on the index, and on nothing that only a job can know."""
        names = set(names_in(text))
        opaque = substitutes(text) or _LOOKS_OUTSIDE.search(text)
        return bool(names & self._by_index) and names <= self._known and not opaque

    def values(self, texts: list[str], indices: list[int]) -> list[list[list[str]]] | None:
        """For each text and each index, the words that it makes. None if bash fails on some index."""
        needed, kept = {name for text in texts for name in names_in(text)}, list[str]()
        for statement in reversed(self._statements):
            if statement.sets & needed:
                needed |= statement.reads
                kept.append(statement.text)
        lines = [
            *(f"{name}={shlex.quote(value)}" for name, value in self._given.items() if name in needed),
            f"for {INDEX} in {' '.join(map(str, indices))}; do (",
            *reversed(kept),
            *(f"set -- {text}; printf '%s\\0' $# \"$@\"" for text in texts),
            ") || exit; done",
        ]
        try:
            done = subprocess.run(
                [shutil.which("bash") or "bash", "--norc", "--noprofile"],
                input=os.fsencode("\n".join([_PREAMBLE, *lines])),
                env={"PATH": os.devnull, "LC_ALL": "C.UTF-8"},
                capture_output=True,
                timeout=_SECONDS,
                check=True,
            )
            fields = iter(done.stdout.decode().split("\0"))
            rows = [[[next(fields) for _ in range(int(next(fields)))] for _ in texts] for _ in indices]
        except (OSError, subprocess.SubprocessError, ValueError, StopIteration):
            return None
        return None if done.stderr else [list(column) for column in zip(*rows, strict=True)]


def _only_computes(commands: list[Command], text: str) -> bool:
    def computes(command: Command) -> bool:
        plain = all(each.startswith("<<<") or each.endswith("&2") for each in command.redirects)
        reads_input = command.name == "read" and not command.redirects
        prints = command.name == "printf" and command.only_prints
        alone = command.inside not in ("{", "(") and command.after not in ("|", "&")
        return command.name in _COMPUTING | _IDLE and plain and alone and not reads_input and not prints

    return all(map(computes, commands)) and not substitutes(text) and not _LOOKS_OUTSIDE.search(text)


def _reads(commands: list[Command], text: str) -> Iterator[str]:
    yield from names_in(text)
    for command in commands:
        yield from (name for each in assignments_of(command) for name in names_in(each.value) if name != "_")


def _set_first(commands: list[Command]) -> set[str]:
    """The names that the statement sets before it reads them, as a loop does with its own."""
    read, found = set[str](), set[str]()
    for command in commands:
        read.update([] if command.heads and command.text.startswith("((") else names_in(command.text))
        found.update(each.name for each in assignments_of(command) if each.name not in read)
    return found
