"""A job script's directives, and the options of sbatch and srun, read by Slurm's rules, which are not a shell's."""

import difflib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.importer.findings import ImportFindings

# NAME/LETTER, then = if it takes a value, or ? if it may have one attached.
_SHARED = """
    account/A= acctg-freq= bb= bbf= begin/b= chdir/D= cluster-constraint= clusters/M= comment= constraint/C=
    container= container-id= contiguous core-spec/S= cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task/c=
    deadline= delay-boot= dependency/d= distribution/m= error/e= exclude/x= exclusive? export= extra=
    extra-node-info/B= gid= gpu-bind= gpu-freq= gpus/G= gpus-per-node= gpus-per-socket= gpus-per-task= gres=
    gres-flags= help/h hint= hold/H input/i= job-name/J= licenses/L= mail-type= mail-user= mcs-label= mem= mem-bind=
    mem-per-cpu= mem-per-gpu= mincpus= network= nice? no-kill/k? nodefile/F= nodelist/w= nodes/N= ntasks/n=
    ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= oom-kill-step? open-mode= output/o=
    overcommit/O oversubscribe/s partition/p= power= prefer= priority= profile= propagate? qos/q= quiet/Q reboot
    reservation= segment= signal= sockets-per-node= spread-job switches= tasks-per-node= test-only thread-spec=
    threads-per-core= time/t= time-min= tmp= tres-bind= tres-per-task= uid= usage use-min-nodes verbose/v version/V
    wckey= cluster=
"""
_SBATCH = """
    array/a= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue? stepmgr
    wait/W wait-all-nodes= wrap=
"""
_SRUN = """
    accel-bind= bcast? compress? cpu-bind= cpu_bind= disable-status/X epilog= exact het-group= immediate/I? jobid=
    kill-on-bad-exit/K? label/l mpi= multi-prog overlap preserve-env/E prolog= pty? quit-on-interrupt relative/r=
    resv-ports? slurmd-debug= task-epilog= task-prolog= threads/T= unbuffered/u wait/W= whole
    container-image= container-mounts= container-name= container-workdir= container-env= environment=
"""
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "cpu_bind": "cpu-bind"}


@dataclass(frozen=True)
class Option:
    name: str
    value: str | None
    line: int

    def __str__(self) -> str:
        """Quoted in the one way that both sbatch and a shell read alike."""
        if self.value is None:
            return f"--{self.name}"
        if re.fullmatch(r"""[^\s"'\\#]+""", self.value):
            return f"--{self.name}={self.value}"
        escaped = re.sub(r'["\\]', r"\\\g<0>", self.value)
        return f'--{self.name}="{escaped}"'


class Grammar:
    def __init__(self, program: str, table: str) -> None:
        self.program = program
        rows = re.findall(r"([a-z_-]+)(?:/(\w))?([=?]?)", table)
        self._takes: dict[str, str] = {name: takes for name, _, takes in rows}
        self._letters: dict[str, str] = {letter: name for name, letter, _ in rows if letter}

    def knows(self, name: str) -> bool:
        return name in self._takes

    def meant_by(self, name: str) -> str | None:
        return None if self.knows(name) else next(iter(difflib.get_close_matches(name, self._takes, 1, 0.85)), None)

    def parse(self, words: Sequence[tuple[str, int]], findings: ImportFindings) -> tuple[list[Option], int]:
        """From words with their lines: the options in front, and the number of words that they took."""
        options, rest = [], list(words)
        while rest and rest[0][0].startswith("-") and rest[0][0] != "-":
            word, line = rest.pop(0)
            if word == "--":
                break
            for name, value in (
                self._long(word, line, findings) if word[1] == "-" else self._short(word, line, findings)
            ):
                if value is None and self._takes.get(name) == "=":
                    if not rest:
                        raise findings.refusal(line, f"--{name} needs a value.")
                    value = rest.pop(0)[0]
                elif value is not None and self._takes.get(name) == "":
                    raise findings.refusal(line, f"--{name} takes no value.")
                elif value is None and self._has_detached_value(name, rest, line):
                    value = rest.pop(0)[0]
                options.append(Option(_ALIASES.get(name, name), value, line))
        return options, len(words) - len(rest)

    def _has_detached_value(self, name: str, rest: list[tuple[str, int]], line: int) -> bool:
        """A site's plug-in may add options. In a header, no command can follow one."""
        follows = bool(rest) and rest[0][1] == line and not rest[0][0].startswith("-")
        return self.program == "sbatch" and not self.knows(name) and follows

    def _long(self, word: str, line: int, findings: ImportFindings) -> list[tuple[str, str | None]]:
        name, equals, value = word[2:].partition("=")
        matches = [name] if self.knows(name) else sorted(each for each in self._takes if each.startswith(name))
        if len(matches) > 1:
            raise findings.refusal(line, f"--{name} could be --{' or --'.join(matches[:4])}. Write it in full.")
        return [(matches[0] if matches else name, value if equals else None)]

    def _short(self, word: str, line: int, findings: ImportFindings) -> list[tuple[str, str | None]]:
        found: list[tuple[str, str | None]] = []
        for index, letter in enumerate(word[1:], 2):
            if letter not in self._letters:
                raise findings.refusal(line, f"{self.program} has no option -{letter}. Write its long name.")
            name = self._letters[letter]
            if self._takes[name]:
                return [*found, (name, word[index:] or None)]
            found.append((name, None))
        return found


SBATCH = Grammar("sbatch", _SHARED + _SBATCH)
SRUN = Grammar("srun", _SHARED + _SRUN)


_DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM)(.*)")
_NEAR_MISS = re.compile(r"\s+#SBATCH\s+-|\s*(?:#\s+SBATCH|#sbatch|#!SBATCH|!#SBATCH)\s+-")
_SPACE = " \t\v\f\r"
HETEROGENEOUS = (
    "This is a heterogeneous job, and an arm has one kind of node. Import a script with the training component alone."
)


@dataclass(frozen=True)
class Header:
    options: list[Option]
    length: int  # in lines

    def last(self, name: str) -> Option | None:
        return next((option for option in reversed(self.options) if option.name == name), None)

    def value(self, name: str) -> str | None:
        option = self.last(name)
        return option.value if option else None


def read_header(text: str, findings: ImportFindings) -> Header:
    lines = text.split("\n")
    length = next((n for n, line in enumerate(lines) if line.strip(_SPACE)[:1] not in ("", "#")), len(lines))
    words: list[tuple[str, int]] = []
    for number, line in enumerate(lines, 1):
        directive = _DIRECTIVE.match(line)
        if directive and number <= length:
            words += [(word, number) for word in _words(directive[1], number, findings)]
        elif directive:
            findings.check(number, f"sbatch ignores `{line}`, since line {length + 1} ends the header. So do we.")
        elif _NEAR_MISS.match(line):
            findings.note(number, f"`{line.strip()}` is no directive: only #SBATCH in column one is.")
        elif number <= length and line.startswith(("#PBS", "#BSUB")):
            findings.check(number, f"`{line}` is not converted. Give what it asks for under `resources`.")
    for word, number in words:
        if word.lower() in ("hetjob", "packjob", ":"):
            raise findings.refusal(number, HETEROGENEOUS)
    options, used = SBATCH.parse(words, findings)
    if used < len(words):
        word, number = words[used]
        if unicodedata.category(word[0]) == "Pd" and word[0] != "-":
            raise findings.refusal(number, f"{word} starts with a dash where hyphens belong. Type them again.")
        raise findings.refusal(
            number, f"sbatch would reject this line: {word!r} belongs to no option. Remove it, or quote the value."
        )
    return Header(options, length)


def _words(text: str, line: int, findings: ImportFindings) -> Iterator[str]:
    word, quote, escaped = "", "", False
    for character in text:
        if character in _SPACE and not (quote or escaped):  # Slurm 22.05 would reject an escaped one
            if word:
                yield word
            word = ""
        elif escaped:
            word, escaped = word + character, False
        elif character == "\\":
            escaped = True
        elif character == quote or (not quote and character in "'\""):
            quote = "" if quote else character
        elif character == "#" and not quote:
            break
        else:
            word += character
    if quote:
        raise findings.refusal(line, f"sbatch would reject this line: a {quote} is not closed. Close it.")
    if word:
        yield word
