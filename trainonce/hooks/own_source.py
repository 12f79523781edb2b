"""Whether the user's own code reads the number of ranks, and so may work out its batch settings from that."""

from __future__ import annotations

import ast
import os
import re
import sys
import sysconfig
import traceback
from pathlib import Path

from trainonce.hooks.briefing import briefing, source_of

_THE_NUMBER = re.compile(
    r"(?<!any_)world_size|device_count|num_processes|num_devices|num_replicas|\bn_gpus?\b|SLURM_\w*(NTASKS|GPUS|NODES)",
    re.I,
)
_ONLY_TELLS = ("print", "debug", "info", "warning", "warn", "error")
_FRAMEWORK = re.compile(r"(transformers|lightning|pytorch_lightning)\.")  # wherever it is installed


def reader_of_the_world_size() -> str | None:
    """Where it does, in a file on the stack, or a module that was imported from the arm's code."""
    libraries = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    files = [each.f_code.co_filename for each in frames if not _FRAMEWORK.match(each.f_globals.get("__name__", ""))]
    if brief := briefing():
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        files += [file for file in modules if isinstance(file, str) and file.startswith(brief.work + os.sep)]
    for file in dict.fromkeys(files):
        installed = file.startswith(libraries) or {"site-packages", "dist-packages"} & set(Path(file).parts)
        if not installed and _THE_NUMBER.search(source_of(file)) and (line := first_use(Path(file).read_bytes())):
            return f"line {line} of {os.path.basename(file)}"
    return None


def first_use(source: bytes) -> int | None:
    """Its line. What is only printed or logged, as in the Trainer's own examples, decides no batch."""
    lines: list[int] = []
    try:
        nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):  # it is compiled
        return 1
    while nodes:
        match node := nodes.pop():
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))) if name in _ONLY_TELLS:
                continue
        if any(isinstance(text, str) and _THE_NUMBER.search(text) for _, text in ast.iter_fields(node)):
            lines.append(getattr(node, "lineno", 1))
        nodes += ast.iter_child_nodes(node)
    return min(lines, default=None)
