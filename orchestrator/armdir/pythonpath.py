"""Keeps our folder on the path of a launch line that sets its own PYTHONPATH.

PYTHONPATH is the only way into an interpreter in whose environment nothing is installed. So each assignment to
it, in the command and in the shell scripts of the working copy, gets our folder in front.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

SITE_VARIABLE = "TRAINONCE_SITE"
_NAME = "PYTHONPATH="
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|z|da)?sh\b")
_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_LARGEST = 1 << 20
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
_TAKES_ASSIGNMENTS = re.compile(r"(.*/)?(env|sudo|cross-env)|export|declare|typeset|local|readonly")
_TAKES_ONE = re.compile(r"--env|-e|-x|--export|-genv")
_BEFORE_A_COMMAND = re.compile(r"\w+\+?=.*|if|then|else|elif|do|while|until|time|exec|eval|!|\{", re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\\\n|\#[^\n]*)|<<-?[ \t]*\\?["']?(?P<document>\w+)["']?|(?P<end>[\n;&|()`]|<+|>+)"""
    r"""|(?P<word>(?:\\[^\n]|'[^']*'|"(?:\\.|[^"\\])*"|[^\s;&|()`<>'"\\])+)|.""",
    re.DOTALL,
)
_PART = re.compile(r"""\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|(?P<bare>.)""", re.DOTALL)


@dataclass
class _Word:
    """As the program gets it, but for expansions."""

    text: str = ""
    ends: list[tuple[int, str]] = field(default_factory=list)  # of each character in the source, and the open quote


def keep_site(command: str | list[str], site: Path) -> str | list[str]:
    if isinstance(command, str):
        return _in_shell(command)
    words = list(command)
    for index, is_script in _assigning(command):
        word = words[index]
        words[index] = _in_shell(word) if is_script else word.replace(_NAME, f"{_NAME}{site}:", 1).removesuffix(":")
    return words


def keep_site_in_scripts(folder: Path) -> None:
    for path in folder.rglob("*"):
        if (
            path.suffix in (*_SUFFIXES, "")
            and path.is_file()
            and not path.is_symlink()
            and path.stat().st_size < _LARGEST
        ):
            text = path.read_bytes()
            if b"PYTHONPATH=" in text and (path.suffix or _SHELL_SCRIPT.match(text)):
                kept = _in_shell(text.decode("latin-1")).encode("latin-1")
                if kept != text:  # a shell may be reading it
                    path.write_bytes(kept)


def _in_shell(script: str) -> str:
    for place, text in sorted(_insertions(script), reverse=True):
        script = script[:place] + text + script[place:]
    return script


def _insertions(script: str) -> Iterator[tuple[int, str]]:
    for words, document in _commands(script):
        for index, is_script in _assigning([word.text for word in words]):
            word = words[index]
            if is_script:
                kept = not re.fullmatch(r"-[a-z]*c|eval", words[index - 1].text if index else "")
                yield from _in_an_inner_script(word, in_a_variable=kept)
            else:
                length = word.text.index(_NAME) + len(_NAME)
                end, quote = word.ends[length - 1]
                colon = ":" if word.text[length:] else ""
                yield end, f'{quote}"${SITE_VARIABLE}"{quote}{colon}'
        if document and any(_SHELL.fullmatch(word.text) for word in words):
            yield from ((document.start + place, text) for place, text in _insertions(script[document]))


def _in_an_inner_script(word: _Word, *, in_a_variable: bool) -> Iterator[tuple[int, str]]:
    """What `sh -c` or `eval` is given, or a launch line that is kept in a variable."""
    start = word.text.index("=") + 1 if in_a_variable else 0
    for place, text in _insertions(word.text[start:]):
        end, quote = word.ends[start + place - 1]
        if in_a_variable:  # it may be run as $LINE, where quotes would stay in the value
            yield end, f'{quote}"${SITE_VARIABLE}"{quote}{":" * text.endswith(":")}'
        else:
            yield end, text.replace("'", "'\\''") if quote == "'" else re.sub(r'(["$])', r"\\\1", text)


def _assigning(words: Sequence[str]) -> Iterator[tuple[int, bool]]:
    """The words of one command that set the variable, and whether each is a script that does. Others are only text."""
    for index, word in enumerate(words):
        before, previous = words[:index], words[index - 1] if index else ""
        if _NAME not in word:
            continue
        leads = all(map(_BEFORE_A_COMMAND.fullmatch, before))
        to_a_shell = re.fullmatch(r"-[a-z]*c", previous) and any(map(_SHELL.fullmatch, before))
        if to_a_shell or previous == "eval":
            yield index, True
        elif word.startswith(_NAME):
            giver = next((each for each in reversed(before) if not re.match(r"-|\w+=|[A-Z_]+$", each)), "")
            if leads or _TAKES_ASSIGNMENTS.fullmatch(giver) or _TAKES_ONE.fullmatch(previous):
                yield index, False
        elif re.match(rf"--(env|export)=(.*,)?{_NAME}", word):
            yield index, False
        elif (leads or previous == "export") and re.match(rf"\w+=.*\b{_NAME}\S* ", word, re.DOTALL):
            yield index, True  # a launch line that is kept in a variable


def _commands(script: str) -> Iterator[tuple[list[_Word], slice | None]]:
    """The words of each simple command, and where its here-document lies."""
    words: list[_Word] = []
    place, document, resume_at = 0, None, 0
    while token := _TOKEN.match(script, place):
        place = token.end()
        if token["word"]:
            words.append(_unquoted(script, *token.span()))
        elif token["document"]:
            body = re.compile(rf"\n(.*?)^\t*{token['document']}$", re.DOTALL | re.MULTILINE).search(script, place)
            document, resume_at = (slice(*body.span(1)), body.end()) if body else (None, 0)
        elif token["end"] and token["end"][0] not in "<>":
            yield words, document
            words, document, place = [], None, max(place, resume_at) if token["end"] == "\n" else place
    yield words, document


def _unquoted(script: str, start: int, end: int) -> _Word:
    word = _Word()
    for part in _PART.finditer(script, start, end):
        kind = str(part.lastgroup)
        each = re.compile(r'(?:\\(?=["$`\\]))?(.)' if kind == "double" else "(.)", re.DOTALL)
        for character in each.finditer(script, *part.span(kind)):
            word.text += character[1]
            word.ends.append((character.end(), {"single": "'", "double": '"'}.get(kind, "")))
    return word
