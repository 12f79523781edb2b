"""One log file, read forwards or backwards. No text leaves here unmasked, wherever a piece is cut."""

import codecs
import os
import re
import time
from pathlib import Path

from orchestrator.model.secrets import Masker

PIECE_BYTES = 4 * 1024 * 1024
_BLOCK = 64 * 1024
_LONGEST_STEP = 4 * _BLOCK
_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class LogFile:
    """With `search`, its text is only the lines that hold that. A file that does not exist is empty."""

    def __init__(self, path: Path, mask: Masker, search: str = "") -> None:
        self._path = path
        self._mask = mask
        self._search = search.casefold()

    def size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def after(self, offset: int, *, final: bool) -> tuple[str, int]:
        """The next text, and how many bytes that took. `final`: nothing more is written."""
        data = self._bytes(offset, offset + PIECE_BYTES)
        full = len(data) == PIECE_BYTES
        final = final and not full
        if self._search and not final:  # half a line cannot be judged
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 or PIECE_BYTES * full]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(data, final=final)
        # Half a character waits for its other half, and so does what may be half a secret.
        lead = self._secret_begun(offset, text)
        whole = max(0, len(text) - (0 if final else self._mask.unfinished(lead + text)))
        size = len(data) - len(decoder.getstate()[0]) - len(text[whole:].encode())
        return self._kept(self._mask(lead + text[:whole])) if whole else "", size

    def before(self, end: int, lines: int, deadline: float) -> tuple[str, int]:
        """The last lines before `end`, and where to go on from. Fewer, once a piece is full or the time is up."""
        found: list[str] = []
        room, step = PIECE_BYTES, _BLOCK
        while end > 0 and lines > 0:
            start = self.line_start(max(0, end - step))
            text = self._kept(self._between(start, end))
            count = text.count("\n", 0, -1) + bool(text)
            if count > lines and step > 1:  # masking shifts the offsets, so the place is found by halving
                step //= 2
                continue
            found.append(text)
            end, lines, room, step = start, lines - count, room - len(text), min(2 * step, _LONGEST_STEP)
            if room <= 0 or time.monotonic() > deadline:
                break
        return "".join(reversed(found)), end

    def line_start(self, offset: int) -> int:
        """A very long line is cut where a progress bar begins again, or else between two characters."""
        first = max(0, offset - _BLOCK)
        block = self._bytes(first, offset)
        if b"\n" in block or first == 0:
            return first + block.rfind(b"\n") + 1
        if b"\r" in block:
            return first + block.rfind(b"\r") + 1
        return first + next((index for index, byte in enumerate(block[:4]) if byte & 0xC0 != 0x80), 0)

    def tail(self, lines: int) -> tuple[int, int]:
        """Where its last lines begin, and how many of them it lacks."""
        position = size = self.size()
        while position > 0 and lines > 0:
            end, position = position, max(0, position - _BLOCK)
            block = self._bytes(position, end - (end == size))  # the last line's own end starts no line
            index = len(block)
            while (index := block.rfind(b"\n", 0, index)) >= 0:
                if (lines := lines - 1) == 0:
                    return position + index + 1, 0
        return position, max(0, lines - bool(size))

    def _kept(self, text: str) -> str:
        if not self._search:
            return text
        text = self._mask(_COLOURS.sub("", text))  # a colour may have stood inside a secret
        if self._search not in text.casefold():
            return ""
        return "".join(f"{line}\n" for line in re.split("[\r\n]", text) if self._search in line.casefold())

    def _between(self, start: int, end: int) -> str:
        text = self._text(start, end)
        following = self._text(end, end + _BLOCK)
        text = self._secret_begun(start, text + following) + text
        begun = text[len(text) - self._mask.unfinished(text) :]
        return self._mask(text if self._mask(begun + following).startswith(begun) else text.removesuffix(begun))

    def _secret_begun(self, offset: int, following: str) -> str:
        """The start of the secret that `offset` lies in, if it does. One may have several lines."""
        earlier = self._text(max(0, offset - _BLOCK), offset)
        begun = earlier[len(earlier) - self._mask.unfinished(earlier) :]
        return "" if self._mask(begun + following[:_BLOCK]).startswith(begun) else begun

    def _text(self, start: int, end: int) -> str:
        return self._bytes(start, end).decode(errors="replace")

    def _bytes(self, start: int, end: int) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(min(start, os.fstat(file.fileno()).st_size))  # file systems refuse to seek very far
                return file.read(end - start)
        except FileNotFoundError:
            return b""
