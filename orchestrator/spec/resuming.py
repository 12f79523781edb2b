"""Where `resume_args` go in a command."""

import re
import shlex

from orchestrator.spec.placeholders import bare_characters

HERE = re.compile(r"\{\{\s*resume_args\s*\}\}")
_PIPE = re.compile(r"(?<![|>])\|(?!\|)")
_NEXT_COMMAND = re.compile(r"(?<![|\s\\])\s*(&&|\|\||;|\n|&(?![>&\d-]))(?=\s*[^\s|&;])")


def with_resume_args(command: str | list[str], arguments: str | list[str] | None) -> str | list[str]:
    """At {{resume_args}}; or else on the last command, and in a pipeline on its first part. `tee` must not get them."""
    if isinstance(command, list):
        words = (
            arguments
            if isinstance(arguments, list)
            else shlex.split(re.sub(r"\{\{\s*(.*?)\s*\}\}", r"{{\1}}", arguments or ""))
        )
        places = [index for index, word in enumerate(command) if HERE.fullmatch(word)] or [len(command)]
        return [*command[: places[0]], *words, *command[places[0] + 1 :]]
    text = shlex.join(arguments) if isinstance(arguments, list) else arguments or ""
    if HERE.search(command):
        return HERE.sub(lambda _: text, command)
    bare = bare_characters(command).rstrip("; \n")
    pipe = _PIPE.search(bare, _last_command(bare))
    end = pipe.start() if pipe else len(bare)
    return f"{command[:end].rstrip(' ')} {text} {command[end:]}".rstrip() if text else command


def is_a_guess(command: str | list[str]) -> bool:
    """Whether the command has several parts, and does not say which takes the arguments."""
    return isinstance(command, str) and not HERE.search(command) and _last_command(bare_characters(command).strip()) > 0


def _last_command(bare: str) -> int:
    return max((match.end() for match in _NEXT_COMMAND.finditer(bare)), default=0)
