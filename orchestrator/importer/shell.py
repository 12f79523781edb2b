"""Finds the simple commands of a shell script, and where each stands. It runs and expands nothing."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from orchestrator.importer.findings import ImportFindings

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)((?:\[[^=]*\])?\+?)=(.*)", re.DOTALL)
_GAP = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECT = re.compile(r"(?:&>>?|[0-9]*(?:<<<|<<-?|>>|>&|<&|>\||[<>](?!\()))[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;&?|[;&|\n)]|\((?!\()")
_OPENERS = ("if", "for", "while", "until", "select", "case", "{")
_PREFIXES = ("exec", "time", "nohup", "env", "command")
_CLOSERS = ("fi", "done", "esac", "}")
_PAIRS = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}
_PARAMETER = re.compile(r"\$(?:[A-Za-z_]\w*|[0-9$@*#?!])")


@dataclass
class TextSpan:
    start: int
    end: int


@dataclass(frozen=True)
class Expansion:
    start: int
    end: int
    text: str
    quoted: bool


@dataclass
class Command:
    start: int
    line: int
    inside: str  # the outermost compound command, or nothing at the top
    before: str  # the operators on either side
    statement: TextSpan  # the whole of the list or the compound command, at the top, that it is a part of
    repeated: bool = False  # in a loop or a function
    heads: str = ""  # `for`, `select` or `case`, if these are the words that follow it
    after: str = "\n"
    end: int = 0
    document: TextSpan | None = None  # its here-document, if the shell expands that
    words: list[str] = field(default_factory=list)  # with their quotes
    redirects: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def shown(self) -> str:
        text = " ".join(self.text.split())
        return text if len(text) <= 70 else f"{text[:67]}..."

    @property
    def program(self) -> list[str]:
        """The words from the program's name on."""
        return self.words[count_prefixes(self.words) :]

    @property
    def name(self) -> str:
        if self.heads or self.text.startswith("(("):
            return self.heads or "let"
        if self.words[-1:] == ["]]"]:  # the rest of a test that has && in it
            return "[["
        return "".join(self.program[:1]).strip("\"'").rpartition("/")[2]

    @property
    def only_prints(self) -> bool:
        to_a_file = any(not each.endswith(("&1", "&2")) for each in self.redirects)
        return self.name in ("echo", "printf") and not to_a_file and self.after != "|" and "-v" not in self.words

    @property
    def certain(self) -> bool:
        return not self.inside and self.before not in ("&&", "||", "|")


def count_prefixes(words: list[str]) -> int:
    """The assignments and the words such as `exec` in front. One that has options counts as the program."""
    for count, (word, following) in enumerate(itertools.pairwise([*words, ""])):
        if not (ASSIGNMENT.match(word) or (word in _PREFIXES and not following.startswith("-"))):
            return count
    return len(words)


def scan(text: str, findings: ImportFindings, first_line: int = 1) -> list[Command]:
    commands: list[Command] = []
    nesting: list[str] = []
    documents: list[tuple[str, Command]] = []  # the end marks of here-documents that start after this line
    statement: TextSpan | None = None
    current, before, heads, at = None, "\n", "", 0
    counted = 0
    while (at := _after(_GAP, text, at)) < len(text):
        redirect = _REDIRECT.match(text, at)
        statement = statement or TextSpan(at, at)
        if not redirect and (operator := _OPERATOR.match(text, at)):
            at = operator.end()
            if current:
                current.after = operator[0]
            if current or operator[0] != "\n" or before not in ("&&", "||", "|"):
                before = operator[0]
            if operator[0] == "(":
                nesting.append("(")
            elif operator[0] == ")" and nesting[-1:] == ["("]:
                nesting.pop()
            elif operator[0] == ")" and current and not current.heads:
                commands.pop()  # it was a pattern of `case`
            if not nesting and before in ("\n", ";", "&"):
                statement = None
            while operator[0] == "\n" and documents:
                written, reader = documents.pop(0)
                mark, line = re.sub(r"""["'\\]""", "", written), reader.line
                end_mark = re.compile(rf"^\t*{re.escape(mark)}$", re.MULTILINE).search(text, at)
                if end_mark is None:
                    raise findings.refusal(line, f"This here-document never ends: no line is exactly {mark}.")
                reader.document = TextSpan(at, end_mark.start()) if mark == written else None
                at = end_mark.end()
            current = None
            continue
        first_line, counted = first_line + text.count("\n", counted, at), at
        line = first_line
        try:
            end = _word_end(text, redirect.end() if redirect else at)
        except (IndexError, RecursionError):
            raise findings.refusal(line, "A quote or a bracket that opens here is never closed. Close it.") from None
        word = text[at:end]
        if word == "\\ " and not text[end:].partition("\n")[0].strip():
            raise findings.refusal(line, "A space follows the backslash, so the command ends here. Delete the space.")
        if (current is None and word in _OPENERS) or (word == "{" and current and current.words[:1] == ["function"]):
            nesting.append(word)
            current, before, heads = None, "\n", word if word in ("for", "select", "case") else ""
        elif current is None and word in _CLOSERS:
            del nesting[-1:]
            before = "\n"
        elif current or word not in ("then", "else", "elif", "do", "!"):
            if current is None:
                repeated = not {"if", "case", "("}.issuperset(nesting)
                commands.append(current := Command(at, line, "".join(nesting[:1]), before, statement, repeated, heads))
                heads = ""
            (current.redirects if redirect else current.words).append(word)
            current.end = end
            if redirect and re.fullmatch(r"[0-9]*<<-?", redirect[0].strip()):
                documents.append((text[redirect.end() : end], current))
        at = statement.end = end
    return commands


def expansions(text: str, *, document: bool = False) -> Iterator[Expansion]:
    """The outermost variables, sums and substitutions that this shell expands, and not some shell that it starts."""
    at, quoted = 0, document
    while at < len(text):
        character, end = text[at], at + 1
        if character == "\\":
            end += 1
        elif character == '"' and not document:
            quoted = not quoted
        elif character == "'" and not quoted:
            end = text.find("'", end) + 1 or len(text)
        elif character == "#" and not quoted and text[at - 1 : at].isspace():
            end = _after(_GAP, text, at)
        elif character == "`" or text.startswith(("$(", "${"), at):
            try:
                end = _closed(text, at + (character == "$"))
            except (IndexError, RecursionError):
                return
            yield Expansion(at, end, text[at:end], quoted)
        elif parameter := _PARAMETER.match(text, at):
            end = parameter.end()
            yield Expansion(at, end, parameter[0], quoted)
        at = end


def spliced(text: str, edits: list[tuple[int, int, str]]) -> str:
    """With what stands between each start and end replaced."""
    pieces, at = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[at:start], new]
        at = end
    return "".join([*pieces, text[at:]])


def substitutes(text: str) -> bool:
    """Whether expanding it may run a command."""
    return re.search(r"`|[<>]\(|\$\((?!\()", text) is not None


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _word_end(text: str, at: int) -> int:
    start = at
    while at < len(text):
        character = text[at]
        if character == "\\":
            at += 2
        elif character in "'\"`" or (character == "(" and (at == start or text[at - 1] in "$=<>@?*+!")):
            at = _closed(text, at)
        elif text.startswith("${", at):
            at = _closed(text, at + 1)
        elif character in " \t\n;&|()<>" and not text.startswith(("<(", ">("), at):
            break
        else:
            at += 1
    return min(at, len(text))


def _closed(text: str, at: int) -> int:
    """Just past the mate of the quote or bracket at `at`."""
    opener, at = text[at], at + 1
    while (character := text[at]) != _PAIRS[opener]:
        if opener == "'":
            at += 1
        elif character == "\\":
            at += 2
        elif opener != "`" and text.startswith(("$(", "${"), at):
            at = _closed(text, at + 1)
        elif character in {"(": "'\"`(", "{": '"`', '"': "`"}.get(opener, ""):
            at = _closed(text, at)
        elif opener == "(" and character == "#" and text[at - 1].isspace():
            at = _after(_GAP, text, at)
        else:
            at += 1
    return at + 1
