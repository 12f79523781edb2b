"""Lets a framework's own save cost training one copy in memory: its large files are written while training goes on."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from trainonce.saving.writing import Buffers, Flight, NoSnapshotError
from trainonce.storage import PATIENCE, patiently

_WORTH_IT = 1 << 16  # bytes of tensors
# Each takes the state and then the path. transformers has imported one of them by name.
_WRITERS = (
    ("torch", "save"),
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
)


class BackgroundWriter:
    """Its work is done in the order given."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._buffers, self._flight = Buffers(), Flight()
        self._update: int | None = None
        self._waiting: dict[str, Callable[[], None]] = {}

    def begin(self, update: int) -> None:
        """The buffers hold the saves of one update at a time."""
        if update != self._update:
            self.wait()
            self._buffers.recycle()
            self._update = update

    def write(self, path: str, state: Any, dump: Callable[[Any], object]) -> None:
        """Copy the state now, and have it written after `start`."""
        self._waiting.pop(path, None)
        try:
            copied = self._buffers.snapshot(state, least=_WORTH_IT)
        except NoSnapshotError as error:
            self._warn(f"{error}, so training waits for saves.")
            copied = None
        if copied is None:
            self._flight.wait()
            dump(state)
        else:
            self._waiting[path] = lambda: patiently(partial(_dump, dump, copied()), PATIENCE)

    @contextmanager
    def diverting(self, folder: Path) -> Iterator[None]:
        """What torch and safetensors are asked to write into the folder goes through `write`."""

        def divert(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            path = arguments[1] if arguments[1:] else None
            if not (isinstance(path, (str, os.PathLike)) and folder.absolute() in Path(path).absolute().parents):
                return original(*arguments, **options)
            path = os.path.abspath(path)
            return self.write(path, arguments[0], lambda state: original(state, path, *arguments[2:], **options))

        with ExitStack() as stack:
            for name, function in _WRITERS:
                if original := vars(sys.modules[name]).get(function) if name in sys.modules else None:
                    setattr(sys.modules[name], function, partial(divert, original))
                    stack.callback(setattr, sys.modules[name], function, original)
            yield

    def start(self, then: Callable[[], None] = lambda: None) -> None:
        work, self._waiting = [*self._waiting.values(), then], {}

        def do_all() -> None:
            while work:
                work.pop(0)()

        self._flight.start(do_all)

    def check(self) -> None:
        self._flight.check()

    def wait(self) -> None:
        if self._waiting:
            self.start()
        self._flight.wait()


def _dump(dump: Callable[[Any], object], state: Any) -> None:
    dump(state)
