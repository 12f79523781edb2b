"""Whether the user's own code reads the number of ranks, and so may work out its batch settings from that."""

from __future__ import annotations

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
_FRAMEWORK = re.compile(r"(transformers|lightning|pytorch_lightning)\.")  # wherever it is installed


def reader_of_the_world_size() -> str | None:
    """The name of such a file: one on the stack, or a module that was imported from the arm's code."""
    libraries = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    files = [each.f_code.co_filename for each in frames if not _FRAMEWORK.match(each.f_globals.get("__name__", ""))]
    if brief := briefing():
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        files += [file for file in modules if isinstance(file, str) and file.startswith(brief.work + os.sep)]
    for file in dict.fromkeys(files):
        installed = file.startswith(libraries) or {"site-packages", "dist-packages"} & set(Path(file).parts)
        if not installed and _THE_NUMBER.search(source_of(file)):
            return os.path.basename(file)
    return None
