"""Where each line ran, and where it runs now that the code is a copy in another place."""

import bisect
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.importer.header import Option
from orchestrator.importer.script import DECLARING, Script, assignments_of, names_in
from orchestrator.importer.shell import Command, substitutes

_MOVES = ("cd", "pushd", "popd")
_FROM_HERE = re.compile(r"\bPWD\b|\bpwd\b|SLURM_SUBMIT_DIR")
_SEGMENT = r"(?:[\w.+-]+|\$\w+|\$\{\w+\}|\$\(pwd\)|`pwd`)"
# A path as far as its last `..`, after a space, a quote, `=` or the like.
_UPWARD = re.compile(rf"""(?<![^\s=:,"'(<>\[])(?:{_SEGMENT}"?/)*\.\.(?![^/\s"':,;)\]])""")
_PARENT = re.compile(r"dirname\s+\S+|\$\{\w+%+/")
_HERE = r'"?(?:\$\{?(?:PWD|SLURM_SUBMIT_DIR)\}?|\$\(pwd\)|`pwd`)"?'
_OWN_NAME = re.compile(rf"\$\(basename +{_HERE} *\)|`basename +{_HERE} *`|\$\{{(PWD|SLURM_SUBMIT_DIR)##\*/\}}")
_OWN_MOVE = re.compile(r"""(?<![^\s"'(;])(cd|pushd|--pwd|--cwd)[ =]+[^\s;&]+[\s;&]""")
_NEEDS_NO_QUOTES = re.compile(r"[\w./@%+-]+")


@dataclass(frozen=True)
class _Place:
    known: Path  # the last folder that could be worked out
    code: Path
    beyond: tuple[tuple[str, int], ...] = ()  # the `cd`s since then, with their lines
    lost: bool = False  # only the script's own shell can know

    @property
    def folder(self) -> Path | None:
        return None if self.beyond or self.lost else self.known


@dataclass(frozen=True)
class Route:
    script: Script  # with the paths that would have gone astray mended
    code: Path
    folder: Path | None  # where the launch line ran
    submit_folder: str  # for `exports`
    before_setup: list[str]
    after_setup: list[str]
    cds: str  # to go before the command


def follow(script: Script, start: Option | None, step_folder: str | None, program: str | None) -> Route:
    """`start` is the header's --chdir, `step_folder` is srun's, and `program` is the script that trains."""
    return _Walk(script, start, step_folder, program).route()


class _Walk:
    def __init__(self, script: Script, start: Option | None, step_folder: str | None, program: str | None) -> None:
        self._script, self._variables, self._findings = script, script.variables, script.findings
        self._submit = Path(script.given["SLURM_SUBMIT_DIR"])
        self._starts, self._places = [-1], [_Place(self._submit, self._submit)]
        self._moves: list[tuple[Command, _Place, _Place]] = []
        if start:
            self._places = [self._moved(shlex.quote(start.value or "."), start.line, 0)]
        self._walk()
        launch = script.launch
        self._end = self._moved(step_folder, launch.line, launch.start) if step_folder else self._places[-1]
        self._code = self._with_program(program)
        self._uses_copy = False

    def route(self) -> Route:
        edits = [*self._redirected_moves(), *self._anchors()]
        first, line = self._places[0].known, self._script.launch.line
        before = ["CODE_COPY=$PWD"] if self._uses_copy else []
        before += [f"cd {self._from_the_top(first)}"] if first != self._code else []
        if self._code != self._submit:
            self._findings.changed(
                self._moves[-1][0].line if self._moves else line,
                f"{self._code} became `code`. The command runs in a snapshot of it, made at submit.",
            )
        inside = self._submit.is_relative_to(self._code)
        submit = os.path.normpath(f"$PWD/{os.path.relpath(self._submit, self._code)}") if inside else str(self._submit)
        after, cds = self._repeated_moves()
        return Route(self._script.edited(edits), self._code, self._end.folder, submit, before, after, cds)

    def _walk(self) -> None:
        stack: list[_Place] = []
        previous = self._places[0]
        for command in self._script.earlier:
            if command.name not in _MOVES:
                continue
            here, word = self._places[-1], _target(command)
            if command.inside == "(":  # it holds as far as the bracket
                self._starts += [command.start, command.statement.end]
                self._places += [replace(here, lost=True), here]
                continue
            if command.inside or command.before == "||":
                there = replace(here, lost=True)
            elif command.name == "popd" or word == "-":
                there = (stack.pop() if stack else here) if command.name == "popd" else previous
            else:
                there = self._moved(word, command.line, command.start)
                stack += [here] if command.name == "pushd" else []
                self._moves.append((command, here, there))
            previous = here
            self._starts.append(max(command.start, self._starts[-1]))
            self._places.append(there)
        self._starts = [max(self._starts[: n + 1]) for n in range(len(self._starts))]

    def _folder_at(self, at: int | None) -> Path | None:
        return self._places[-1 if at is None else bisect.bisect_left(self._starts, at) - 1].folder

    def _literal(self, word: str, at: int) -> str | None:
        return self._variables.literal(word, at, self._folder_at)

    def _is_absolute(self, word: str, at: int) -> bool:
        """As written, so that it means the same in a job of ours."""
        return (self._literal(word, at) or "").startswith("/") and not _FROM_HERE.search(self._variables.in_full(word))

    def _moved(self, word: str, line: int, at: int) -> _Place:
        here, value = self._places[-1], self._literal(word, at)
        if not value or (here.folder is None and not value.startswith("/")):
            changes = any((each := self._variables.last(name)) and each.start > at for name in names_in(word))
            lost = here.lost or changes or substitutes(word) or bool(_UPWARD.search(word))
            return replace(here, beyond=(*here.beyond, (word, line)), lost=lost)
        target = Path(os.path.normpath(here.known / value))
        if self._is_absolute(word, at):
            return _Place(target, target if _may_be_code(target) else here.code)
        if "SLURM_SUBMIT_DIR" in word and target.is_relative_to(self._submit):
            return _Place(target, self._submit)
        return _Place(target, target if _may_be_code(target) and not target.is_relative_to(here.code) else here.code)

    def _with_program(self, program: str | None) -> Path:
        """`python ../train.py`, submitted from a folder of job scripts: the code is what holds both."""
        code, folder, at = self._end.code, self._end.folder, self._script.launch.start
        value = program and not self._is_absolute(program, at) and self._literal(program, at)
        if not value or folder is None or not (folder / value).is_file():
            return code
        both = Path(os.path.commonpath([code, os.path.normpath(folder / value)]))
        in_a_repository = any(_may_be_code(each) and (each / ".git").exists() for each in (both, *both.parents))
        return both if in_a_repository else code

    def _from_the_top(self, folder: Path) -> str:
        inside = folder.is_relative_to(self._code)
        return shlex.quote(os.path.relpath(folder, self._code) if inside else str(folder))

    def _leaves(self, folder: Path, path: str) -> bool:
        """Whether the way from a folder of the code passes out of it, even if it comes back in."""
        inner = os.path.relpath(folder, self._code)
        return folder.is_relative_to(self._code) and os.path.normpath(f"{inner}/{path}").split("/")[0] == ".."

    def _redirected_moves(self) -> list[tuple[int, int, str]]:
        """`setup` goes where the command will be, so that each finds what the other leaves there."""
        edits = []
        for command, here, there in self._moves:
            word, target = _target(command), there.folder
            if target is None or len(command.program) < 2:
                continue
            value, inside = self._literal(word, command.start) or "", target.is_relative_to(self._code)
            if self._is_absolute(word, command.start):
                right = not inside
            elif value.startswith("/"):
                right = inside and ".." not in value and self._submit.is_relative_to(self._code)
            else:
                right = here.known.is_relative_to(self._code) == inside and not self._leaves(here.known, value)
            if not right:
                new = self._from_the_top(target)
                new = f'"$CODE_COPY"/{new}'.removesuffix("/.") if inside else new
                self._uses_copy |= inside
                start = self._script.body.index(word, self._script.body.index(command.name, command.start) + 2)
                edits.append((start, start + len(word), new))
                self._findings.changed(command.line, f"`{command.name} {word}` became `{command.name} {new}`.")
        return edits

    def _repeated_moves(self) -> tuple[list[str], str]:
        """The command starts at the top of the copy, wherever `setup` has ended."""
        end, line = self._end, self._script.launch.line
        live = "and so runs that folder's code as it is at each job. To run a snapshot, name the folder as `code`"
        if end.lost:
            self._findings.check(
                end.beyond[-1][1] if end.beyond else line,
                "Only the job can work out the command's folder, so it goes where `setup` ends. If that is outside "
                "the snapshot, it runs the code there as it is at each job.",
            )
            step = [f"cd {word}" for word, _ in end.beyond[len(self._places[-1].beyond) :]]
            folder = "$PWD" if end.beyond or self._places[-1].lost else self._from_the_top(end.known)
            return [*step, f"export LAUNCH_FOLDER={folder}"], 'cd "$LAUNCH_FOLDER" && '
        words = [self._from_the_top(end.known)] if end.known != self._code else []
        if words and end.known.is_relative_to(self._code):
            self._findings.changed(line, f"`cd {words[0]}` goes before the command, which starts at the code's top.")
        elif words:
            self._findings.check(line, f"`cd {words[0]}` goes before the command, {live} and take the `cd` out.")
        for word, where in end.beyond:
            self._findings.check(where, f"`cd {word}` goes before the command, {live} and take the `cd` out.")
        return [], "".join(f"cd {word} && " for word in [*words, *(word for word, _ in end.beyond)])

    def _anchors(self) -> list[tuple[int, int, str]]:
        """A path that leads out of the code would lead out of the copy, to nowhere. It is made absolute."""
        script, edits = self._script, []
        followed = {command.start for command, _, there in self._moves if there.folder}
        for command in (*script.earlier, script.launch):
            if command.only_prints or command.start in followed:
                continue
            for span, text in script.parts(command):
                for match in _UPWARD.finditer(text):
                    if new := self._anchored(command, match):
                        edits.append((span.start + match.start(), span.start + match.end(), new))
                for match in _OWN_NAME.finditer(text):
                    if new := self._own_name(command, match[0]):
                        edits.append((span.start + match.start(), span.start + match.end(), new))
                parent = _PARENT.search(text)
                if parent and _FROM_HERE.search(self._variables.in_full(parent[0])):
                    self._doubt(command, parent[0].rstrip('")'))
        return edits

    def _own_name(self, command: Command, written: str) -> str | None:
        """A project is often named for its folder, and the copy has another name."""
        folder = self._submit if "SLURM_SUBMIT_DIR" in written else self._folder_at(command.start)
        if folder != self._code:
            return None
        if not _NEEDS_NO_QUOTES.fullmatch(self._code.name):
            self._findings.check(command.line, f"`{written}` is now the name of the code's copy. Write the name in.")
            return None
        self._findings.changed(command.line, f"`{written}` became {self._code.name}: the code's copy has another name.")
        return self._code.name

    def _anchored(self, command: Command, match: re.Match[str]) -> str | None:
        written, at = match[0].replace('"', ""), command.start
        value, text = self._literal(written, at), match.string
        shown = re.split(r"""[\s"':,;)]""", written + text[match.end() :])[0] if "(" not in written else written
        if value is None or self._is_absolute(written, at):
            if _FROM_HERE.search(self._variables.in_full(written)) or written[0] != "$":
                self._doubt(command, shown)
            return None
        if value.startswith("/"):  # from $PWD, which is now the copy's
            folders: set[Path | None] = {self._code}
            value = value.replace(str(self._code), ".", 1) if Path(value).is_relative_to(self._code) else "."
        else:
            folders = self._folders_that_use(command, text)
        leading_out = [each for each in folders if each and self._leaves(each, value)]
        if not leading_out:
            if None in folders:
                self._doubt(command, shown)
            return None
        target = os.path.normpath(leading_out[0] / value)
        unsure = len(folders) > 1 or command.name == "ln" or _OWN_MOVE.search(text, 0, match.start())
        in_quotes = re.search("[\"']", text) or command.name in DECLARING or command.document
        if unsure or (in_quotes and not _NEEDS_NO_QUOTES.fullmatch(target)):
            self._doubt(command, shown)
            return None
        self._findings.changed(
            command.line, f"`{shown}` leads out of the code, which runs as a copy. Its `{written}` became {target}."
        )
        return shlex.quote(target) + '"' * match[0].count('"')

    def _folders_that_use(self, command: Command, text: str) -> set[Path | None]:
        """A relative path in a variable is read from wherever the variable is used. None stands for any other."""
        script, names = self._script, {each.name for each in assignments_of(command)}
        if command is script.launch:
            return {self._end.folder}
        if command.name not in DECLARING or substitutes(text):
            return {self._folder_at(command.start)}
        folders = {self._end.folder} if names & self._variables.exported else set()
        for user in (*script.earlier, script.launch):
            used = script.text(user)
            if user.start <= command.start or user.only_prints or "$" not in used:
                continue
            if names.intersection(re.findall(r'/"?\$\{?(\w+)', used)):  # it goes on from another path
                folders.add(None)
            elif user.name not in DECLARING and any(each.name in names for each in self._variables.behind(used)):
                folders.add(self._end.folder if user is script.launch else self._folder_at(user.start))
        return folders

    def _doubt(self, command: Command, path: str) -> None:
        self._findings.check(
            command.line, f"`{path}` may lead out of the code, which now runs as a copy elsewhere. Make it absolute."
        )


def _target(command: Command) -> str:
    return command.program[-1] if len(command.program) > 1 else "~"


def _may_be_code(folder: Path) -> bool:
    return os.path.isdir(folder) and not Path.home().is_relative_to(folder)
