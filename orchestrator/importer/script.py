"""A job script's body, and what can be known of its variables without running it."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.shell import ASSIGNMENT, Command, TextSpan, scan, spliced, substitutes

NAME = re.compile(r"(?<!\w)[A-Za-z_]\w*")
DECLARING = ("", "export", "declare", "typeset", "readonly", "local")
_NAMED = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
# Where a name needs no dollar sign: in a sum, a subscript and an offset.
_ARITHMETIC = re.compile(r"\(\((.*)\)\)|\$\[(.*)\]|\$\{#?\w+(?:\[(.*?)\])?(?::(?![-=+?])([^}]*))?", re.DOTALL)
_REFERENCE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}")
_WHOLE_ARRAY = re.compile(r'("?)\$\{(\w+)\[@\]\}\1')
_PIECE = re.compile(rf"""\\.|["']|{_REFERENCE.pattern}""", re.DOTALL)
_LONGEST = 1 << 16  # a value that doubles on each line would fill the memory


@dataclass(frozen=True)
class Assignment:
    name: str
    value: str  # with its quotes
    line: int
    certain: bool
    start: int  # of its command


def names_in(text: str) -> list[str]:
    """Every name that some shell may expand in the text, whatever quotes it stands in."""
    starts = (match.start() for match in re.finditer(r"\(\(|\$[{\[]", text))
    sums = (_ARITHMETIC.match(_to_the_end_of_the_sum(text, at)) for at in starts)
    bare = NAME.findall(" ".join(part for match in sums if match for part in match.groups() if part))
    return list(dict.fromkeys([*_NAMED.findall(text), *bare]))


def _to_the_end_of_the_sum(text: str, start: int) -> str:
    depth = 0
    for at in range(start, len(text)):
        depth += (text[at] in "([{") - (text[at] in ")]}")
        if not depth and at > start:
            return text[start : at + 1]
    return ""


def assignments_of(command: Command) -> Iterator[Assignment]:
    """Where the value is not written down, as with `read`, the whole command stands for it."""
    name, words, text = command.name, command.program, " ".join([*command.words, *command.redirects])
    names = re.findall(r"\$\{(\w+):?=", text)
    if name in DECLARING:
        for match in filter(None, map(ASSIGNMENT.match, command.words)):
            value = f"{match[3]} ${{_{match[2].rstrip('+')}}}" if "[" in match[2] else match[3]
            yield Assignment(match[1], value, command.line, command.certain and not match[2], command.start)
    elif name in ("read", "mapfile", "readarray", "unset", "getopts"):
        names += filter(NAME.fullmatch, words[1:])
    elif name in ("for", "select", "let"):
        names += filter(NAME.fullmatch, words[:1] if command.heads else [])
        names += re.findall(r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", text if "in" not in words else "")
        text = f"(({text.removeprefix('let')}))" if name == "let" else text
    elif name == "printf" and words[1:2] == ["-v"]:
        names += words[2:3]
    yield from (Assignment(each, text, command.line, False, command.start) for each in names)


class Variables:
    def __init__(self, commands: Iterable[Command], given: Mapping[str, str], findings: ImportFindings) -> None:
        self._given, self._findings = given, findings
        self._by_name: dict[str, list[Assignment]] = {}
        self._last_move, exports_all = -1, False
        self.exported: set[str] = set()
        for command in commands:
            assigned = list(assignments_of(command))
            for each in assigned:
                self._by_name.setdefault(each.name, []).append(each)
            if command.name == "set" and (switch := re.search(r" ([-+])(\w*a|o allexport)", command.text)):
                exports_all = switch[1] == "-"
            elif command.name in ("cd", "pushd", "popd"):
                self._last_move = command.start
            elif exports_all or command.name == "export" or re.match(r"(declare|typeset) -\w*x", command.text):
                self.exported.update(each.name for each in assigned)
                self.exported.update(filter(NAME.fullmatch, command.words[1:] if command.name == "export" else []))

    def last(self, name: str, before: int | None = None) -> Assignment | None:
        found = reversed(self._by_name.get(name, []))
        return next((each for each in found if before is None or each.start < before), None)

    def behind(self, text: str) -> list[Assignment]:
        """Every assignment that may reach the text, however indirectly."""
        return self.behind_names(names_in(text))

    def behind_names(self, names: Iterable[str]) -> list[Assignment]:
        seen = set(waiting := list(names))
        while waiting:
            for each in self._by_name.get(waiting.pop(), []):
                waiting += (new := set(names_in(each.value)) - seen)
                seen |= new
        found = (each for name in seen for each in self._by_name.get(name, []))
        return sorted(found, key=lambda each: (each.start, each.name))

    def in_full(self, text: str) -> str:
        return " ".join([text, *(each.value for each in self.behind(text))])

    def literal(
        self, word: str, at: int | None = None, folder_at: Callable[[int | None], Path | None] = lambda _: None
    ) -> str | None:
        """The word's value at that place in the script, if it is the same whenever the script runs."""
        values: dict[Assignment, str | None] = {}

        def expand(word: str, at: int | None) -> str | None:
            def value(match: re.Match[str]) -> str:
                name = match[1] or match[2]
                assigned = self.last(name, at)
                if assigned is None:
                    return str(folder_at(at) or "$") if name == "PWD" else self._given.get(name, "$")
                if assigned not in values:
                    values[assigned] = expand(assigned.value, assigned.start) if assigned.certain else None
                return values[assigned] or "$"

            word = re.sub(r"\$\(pwd\)|`pwd`", "${PWD}", re.sub(r"^~(?=/|$)", "$HOME", word))
            word = _REFERENCE.sub(value, re.sub(r"\$\{(SLURM_SUBMIT_DIR):-[^{}]*\}", r"${\1}", word))
            return None if re.search(r"[$`(]", word) or len(word) > _LONGEST else " ".join(shlex.split(word))

        try:
            return expand(word, at)
        except (ValueError, RecursionError):
            return None

    def spell_out(self, words: list[str]) -> tuple[list[str], list[Assignment]]:
        """Put in the text of variables that hold part of a command line, so that their flags can be seen."""
        used: list[Assignment] = []
        for _ in range(8):  # variables hold variables
            text = " ".join(self._spelled(word, used) for word in words)
            words = [word for command in scan(text, self._findings) for word in command.words]
        return words, list(dict.fromkeys(used))

    def _fixed(self, name: str) -> Assignment | None:
        """Only if its text means at the launch line what it meant where it was assigned."""
        found = self.last(name)
        if found is None or not found.certain:
            return None
        names = names_in(found.value)
        if self._last_move > found.start and ("PWD" in names or substitutes(found.value)):
            return None
        return None if any(each and each.start >= found.start for each in map(self.last, names)) else found

    def _spelled(self, word: str, used: list[Assignment]) -> str:
        if (array := _WHOLE_ARRAY.fullmatch(word)) and (found := self._fixed(array[2])) and found.value[:1] == "(":
            items = [item for command in scan(found.value[1:-1], self._findings) for item in command.words]
            pasted = items if array[1] else list(map(_split_again, items))
            if None in pasted or any(item.startswith("[") for item in items):
                return word
            used.append(found)
            return " ".join(filter(None, pasted))
        quote = ""

        def replace(match: re.Match[str]) -> str:
            nonlocal quote
            if match[0] in "'\"" and quote in ("", match[0]):
                quote = "" if quote else match[0]
            found = self._fixed(match[1] or match[2] or "")
            text = _as_pasted(found.value, quote) if found and (quote or match[0] == word) else None
            if found is None or text is None:
                return match[0]
            used.append(found)
            return text

        return word if "$(" in word or "`" in word else _PIECE.sub(replace, word)


def _split_again(item: str) -> str | None:
    """An array's item as it must be written for ${ARRAY[@]} with no quotes, which splits it at its spaces."""
    if not re.search(r"""["'\\]""", item):
        return item
    safe = r"[\w\s.,:=/@%+-]"
    part = rf"""(?:{safe}|\$\w+|\$\{{\w+\}})"""
    if not re.fullmatch(rf"""(?:{part}|"{part}*"(?!\w)|'{safe}*')*+""", item):
        return None
    return " ".join(re.sub("[\"']", "", item).split())


def _as_pasted(value: str, quote: str) -> str | None:
    """The value as it must be written where its variable stands, or None if that could change its meaning."""
    match = re.fullmatch(r""""((?:[^"\\]|\\.)*)"|'([^']*)'""", value, re.DOTALL)
    if match is None or quote == "'":
        return None
    text = re.sub(r"[\\\"$`]", r"\\\g<0>", match[2]) if match[2] else (match[1] or "").replace("\\\n", "")
    if not re.search(r"(^|\s)-|\.py\b|^\s*(accelerate launch|torchrun|deepspeed)\b", text):
        return None
    if quote:
        return text if re.search("['\"\n]", text) else " ".join(text.split())
    plain = re.sub(r"\$\(\(.*?\)\)|\$\([^()]*\)|\$\{[^{}]*\}", "", text)
    return None if re.search(r"""[\\'";&|<>()#{}~]""", plain) else " ".join(text.split())


@dataclass(frozen=True)
class Script:
    body: str
    first_line: int
    commands: list[Command]
    chosen: int
    given: Mapping[str, str]  # the variables that its job would have started with
    findings: ImportFindings

    @property
    def launch(self) -> Command:
        return self.commands[self.chosen]

    @cached_property
    def earlier(self) -> list[Command]:
        return self.commands[: self.chosen]

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.earlier, self.given, self.findings)

    def parts(self, command: Command) -> Iterator[tuple[TextSpan, str]]:
        """The command as it is written, and its here-document."""
        for span in filter(None, (TextSpan(command.start, command.end), command.document)):
            yield span, self.body[span.start : span.end]

    def text(self, command: Command) -> str:
        return "\n".join(text for _, text in self.parts(command))

    def edited(self, edits: list[tuple[int, int, str]]) -> "Script":
        """The edits stay within words and add no lines, so each command keeps its place and its line."""
        if not edits:
            return self
        body = spliced(self.body, edits)
        return replace(self, body=body, commands=scan(body, self.findings, self.first_line))
