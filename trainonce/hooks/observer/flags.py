"""Finds how a script is told to resume, and tells it, where the campaign file does not."""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

from trainonce.hooks.briefing import Briefing, ask, briefing, program, source_of, tell
from trainonce.protocol import ClaimResume

# The environment carries these to the processes that a script spawns after it has read its arguments.
FLAG_VARIABLE, FOLDER_VARIABLE = "TRAINONCE_RESUME_FLAG", "TRAINONCE_SCRIPT_OUTPUT"
RESUME_FLAG = re.compile(r"--(auto[-_]?)?resume([-_]from)?([-_](checkpoint|ckpt|training))?([-_](path|file|dir))?")
NANOGPT = re.compile(r"configurator\.py.*init_from == .resume.", re.DOTALL)
_NANOGPT_FLAG = "--init_from=resume"
_FINDS_ITS_OWN = (True, "auto", "latest", "last")
_PLACE = ("TRAINONCE_NODE_RANK", "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def flag_in(source: str) -> str | None:
    """What a script with this source would be given."""
    if NANOGPT.search(source):
        return _NANOGPT_FLAG
    flags = re.findall(r"""add_argument\(\s*(?:["']-\w["'],\s*)?["'](--[\w-]+)""", source)
    return next(filter(RESUME_FLAG.fullmatch, flags), None)


def patch(argparse: Any) -> None:
    original = argparse.ArgumentParser.parse_known_args

    @functools.wraps(original)
    def parse_known_args(self: Any, *arguments: Any, **options: Any) -> Any:
        parsed = original(self, *arguments, **options)
        if brief := _briefing():
            _fill_in(brief, self._actions, parsed[0])
        return parsed

    argparse.ArgumentParser.parse_known_args = parse_known_args


def tell_nanogpt() -> None:
    """It and its many descendants read their arguments by hand."""
    if (brief := _briefing()) and program().endswith(".py") and NANOGPT.search(source_of(sys.argv[0])):
        os.environ[FLAG_VARIABLE] = _NANOGPT_FLAG
        if _is_to_resume(brief):
            sys.argv.append(_NANOGPT_FLAG)
            tell(f"The script was given {_NANOGPT_FLAG}.", warning=False)


def _briefing() -> Briefing | None:
    brief = briefing()
    return brief if brief and brief.follows and not brief.hooked else None


def _fill_in(brief: Briefing, actions: list[Any], parsed: Any) -> None:
    if isinstance(folder := getattr(parsed, "output_dir", None), (str, Path)):
        os.environ[FOLDER_VARIABLE] = os.path.abspath(folder)
    for action in actions:
        flag = next(filter(RESUME_FLAG.fullmatch, action.option_strings), None)
        if flag is None or action.choices or action.const is False:
            continue
        switch = action.nargs == 0 or isinstance(action.default, bool)
        if not (switch or (action.type in (None, str, Path) and action.nargs in (None, "?"))):
            continue
        os.environ[FLAG_VARIABLE] = flag
        if getattr(parsed, action.dest, None) not in _FINDS_ITS_OWN and brief.start and _is_to_resume(brief):
            start = Path(brief.start)
            start = start.parent if flag.endswith("dir") and start.is_file() else start
            setattr(parsed, action.dest, switch or (action.type or str)(start))
            tell(f"The script was given {flag}{'' if switch else f' {start}'}.", warning=False)


@functools.cache
def _is_to_resume(brief: Briefing) -> bool:
    """Of a command that runs one script for several stages, only the first run is, and from its own checkpoint."""
    note = brief.note
    ours = note.stage == 1 and note.program in ("", program()) if note else os.path.isfile(brief.checkpoint or "")
    if brief.told or not ours:
        return False
    return bool(ask(ClaimResume(" ".join(os.environ.get(name, "") for name in _PLACE))).get("granted"))
