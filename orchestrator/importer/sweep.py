"""An array is either a sweep, which becomes arms, or a chain, which we replace.

What a word comes to for each index is left to bash, with its arrays, sums and patterns. It is given only the
statements that do nothing but compute variables, and it runs restricted and with no PATH, so no program starts and no
file is written.
"""

import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.importer.campaign_file import Number
from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.header import Header
from orchestrator.importer.script import DECLARING, NAME, Script, assignments_of, names_in
from orchestrator.importer.shell import Command, Expansion, expansions, spliced, substitutes
from orchestrator.model import placeholders

INDEX = "SLURM_ARRAY_TASK_ID"
_COMPUTING = {*DECLARING, "let", "for", "case", "read", "unset", "printf", "[", "[[", "test"}
_EXPORTING = {"export", "declare", "typeset"}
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

    def only_computes_from_the_index(self, script: Script, command: str) -> bool:
        """Whether nothing is left for the index to decide, once the command has its values as params."""
        others = (
            each for each in script.earlier if each.name not in {*_COMPUTING, *_IDLE} - _EXPORTING or each.redirects
        )
        texts = [
            command,
            *(each.text for each in others),
            *(each.text for each in script.earlier if substitutes(each.text)),
        ]
        derived = {INDEX}
        for each in script.earlier:  # whatever is set from it, or under a test of it
            if derived.intersection(names_in(script.body[each.statement.start : each.statement.end])):
                derived.update(assignment.name for assignment in assignments_of(each))
        exports_all = re.search(r"\bset +(-\w*a|-o +allexport)", script.body)
        words = {word for text in texts for word in NAME.findall(text)}
        return derived <= self._known and derived.isdisjoint(words) and not exports_all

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


MAX_ARMS = 1000
_LONGEST_IN_A_NAME = 40
_PLAIN = re.compile(r"[\w.+-]+")
_PATTERN = re.compile(r"[*?\[]")


@dataclass
class Sweep:
    indices: list[int] = field(default_factory=list)  # none, for one arm
    at_once: int = 0
    line: int = 0
    is_a_grid: bool = False
    _values: dict[str, list[str]] = field(default_factory=dict)  # by placeholder, for each index
    _split: dict[str, str] = field(default_factory=dict)  # variables of `env`, with their placeholders

    @property
    def variables(self) -> dict[str, str]:
        """Those that all tasks of the array shared."""
        if not self.indices:
            return {}
        ordered = sorted(self.indices)
        steps = {b - a for a, b in itertools.pairwise(ordered)}
        step = steps.pop() if len(steps) == 1 else 1
        values = {"COUNT": len(ordered), "MIN": ordered[0], "MAX": ordered[-1], "STEP": step}
        return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}

    @property
    def values(self) -> list[str]:
        return [value for values in self._values.values() for value in values]

    def lift(self, text: str, script: Script) -> str:
        """Makes params of what the index decides, so that each arm shows its values and is known by them."""
        if not self.indices:
            return text
        evaluator, findings, line = Evaluator(script, self.variables), script.findings, script.launch.line
        pieces = [each for each in expansions(text) if evaluator.varies(each.text)]
        words = [f'"{each.text}"' if each.quoted else each.text for each in pieces]
        columns = evaluator.values([*words, *(f'"{each.text}"' for each in pieces)], self.indices) if pieces else None
        edits = []
        for piece, split, whole in zip(pieces, columns or [], (columns or [])[len(pieces) :], strict=False):
            empty = [str(n) for n, values in zip(self.indices, split, strict=True) if not any(values)]
            if empty:
                findings.check(line, f"`{piece.text}` is empty for index {', '.join(empty[:8])}. Is that meant?")
            if edit := self._replace(text, piece, split, whole, script):
                edits.append(edit)
                findings.changed(
                    line, f"`{piece.text}` became `{edit[2]}`. Edit the values at the end, not in `setup`."
                )
        return spliced(text, edits)

    def keys(self, command: str, script: Script, others: str) -> tuple[dict[str, str], dict[str, Any]]:
        """What to add to `env`, and the campaign's last keys. `others` is the text of the program and the wrap."""
        if not self.indices:
            return {}, {"arms": {"main": {}}}
        env = {name: f"{{{{{placeholder}}}}}" for name, placeholder in self._split.items() if name in command}
        used = placeholders.names_in(" ".join([command, *env.values()]))
        policy = {"policy": {"max_running": self.at_once}} if self.at_once else {}
        if grid := self._as_a_grid(used, command, script, others):
            return env, {**policy, **grid}
        arms, mark = {}, "ARRAY_INDEX" if script.variables.last(INDEX) else INDEX  # `env` would undo the script's own
        for place, index in enumerate(self.indices):
            own = {name: Number.or_text(values[place]) for name, values in self._values.items() if name in used}
            seed: dict[str, Any] = {"seed": own.pop("seed")} if "seed" in own else {}
            params = {"params": {name.removeprefix("params."): value for name, value in own.items()}} if own else {}
            # `setup` sees only exports, and only env tells arms apart whose values could not be worked out.
            arms[f"task-{index}"] = {**seed, **params, "exports": {INDEX: str(index)}, "env": {mark: str(index)}}
        return env, {**policy, "arms": arms}

    def _as_a_grid(self, used: list[str], command: str, script: Script, others: str) -> dict[str, Any] | None:
        """If the indices stand for every combination of some values, and for nothing else."""
        axes = {name: list(dict.fromkeys(values)) for name, values in self._values.items() if name in used}
        combinations = set(zip(*(self._values[name] for name in axes), strict=True))
        whole = len(combinations) == len(self.indices) == math.prod(map(len, axes.values())) > 1
        plain = all(
            len(value) <= _LONGEST_IN_A_NAME and _PLAIN.fullmatch(value) for each in axes.values() for value in each
        )
        lifted = placeholders.PLACEHOLDER.sub("", command)
        if not (whole and plain and "params.index" not in axes and INDEX not in others):
            return None
        if not Evaluator(script, self.variables).only_computes_from_the_index(
            script, " ".join(f"${name}" for name in names_in(lifted))
        ):
            return None
        self.is_a_grid = True
        values = {name.removeprefix("params."): [*map(Number.or_text, each)] for name, each in axes.items()}
        seeds = {"seeds": values.pop("seed")} if "seed" in axes else {}
        return {**seeds, **({"grid": values} if values else {"arms": {"main": {}}})}

    def _replace(
        self, text: str, piece: Expansion, split: list[list[str]], whole: list[list[str]], script: Script
    ) -> tuple[int, int, str] | None:
        """A placeholder is always one word, so several words need several, or a variable that the shell splits."""
        variable, before = "".join(NAME.findall(piece.text)[:1]), text[: piece.start]
        counts, margin = {len(words) for words in split}, int(piece.quoted)
        start, end = piece.start - margin, piece.end + margin
        alone = not text[start - 1 : start].strip() and not text[end : end + 1].strip()
        alone &= not piece.quoted or text[start] == text[end - 1] == '"'
        plain = piece.quoted or not any(_PATTERN.search(word) for words in split for word in words)
        if plain and counts == {1} and split == whole:
            return piece.start, piece.end, self._placeholder([words[0] for words in split], before, variable)
        if plain and alone and len(counts) == 1 and counts != {0}:
            columns = [list(column) for column in zip(*split, strict=True)]
            if not any(len({word.partition("=")[0] for word in each}) > 1 and each[0][:2] == "--" for each in columns):
                words: list[str] = []
                for column in columns:
                    words.append(self._word(column, " ".join([text[:start], *words, ""]), variable))
                return start, end, " ".join(words)
        if piece.quoted or any(len(words) != 1 for words in whole) or script.variables.last("IFS"):
            return None
        placeholder = self._placeholder([words[0] for words in whole], "", variable).strip("{}")
        name = f"ARM_{placeholder.removeprefix('params.').upper()}"
        self._split[name] = placeholder
        return piece.start, piece.end, f"${{{name}}}"

    def _word(self, column: list[str], before: str, variable: str) -> str:
        if len(set(column)) == 1 and "{{" not in column[0]:
            return shlex.quote(column[0])
        match = re.match(r"[\w.+-]+=", column[0])
        key = match[0] if match and all(word.startswith(match[0]) for word in column) else ""
        return key + self._placeholder([word.removeprefix(key) for word in column], before + key, variable)

    def _placeholder(self, values: list[str], before: str, variable: str) -> str:
        """Named for its flag, or else for its variable."""
        flag = re.search(r"""(?:--(?:[\w-]+\.)*([A-Za-z][\w-]+)\s+|([A-Za-z][\w-]+)=)"?$""", before[-200:], re.ASCII)
        name = (flag[1] or flag[2] if flag else "index" if variable == INDEX else variable).lower().replace("-", "_")
        same = next((known for known, others in self._values.items() if others == values), None)
        if name == "seed" and name not in self._values and all(re.fullmatch("0|[1-9][0-9]{0,8}", v) for v in values):
            placeholder = name
        elif same and (not flag or same.removeprefix("params.") == name):
            placeholder = same
        else:
            taken = {"params.seed", *self._values}  # an arm's own seed is shown under that name
            names = (f"params.{name}{f'_{n}' if n > 1 else ''}" for n in range(1, len(taken) + 2))
            placeholder = next(each for each in names if each not in taken)
        self._values[placeholder] = values
        return f"{{{{{placeholder}}}}}"


def read_sweep(header: Header, readers: str, findings: ImportFindings) -> Sweep:
    """`readers` is the text that may use the index: the script's, and that of the files which its command names."""
    array = header.last("array")
    if array is None:
        return Sweep()
    ranges, _, at_once = (array.value or "").partition("%")
    if INDEX not in readers:
        findings.check(
            array.line,
            f"{array} is left out: it looks like a chain of jobs, which trainonce makes itself. If the program "
            f"reads {INDEX}, add an arm for each index, with that variable under `env`.",
        )
        return Sweep()
    indices: list[int] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?::([1-9][0-9]*))?)?", part)
        indices += (
            range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))[: MAX_ARMS + 1] if match else []
        )
        if match is None or not 0 < len(indices) <= MAX_ARMS:
            raise findings.refusal(array.line, f"{array} must name 1 to {MAX_ARMS} indices, such as 0-7.")
    findings.check(array.line, f"{array} became an arm for each index. If it was a chain of one run, keep one arm.")
    return Sweep(list(dict.fromkeys(indices)), int(at_once) if at_once.isdecimal() else 0, array.line)
