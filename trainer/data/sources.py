"""Files as samples. A sample is its token ids, and what is to be predicted from each."""

from __future__ import annotations

import json
import random
from array import array
from typing import Any

import numpy
import torch

from trainer.data.rows import IGNORED, count_targets
from trainonce.stages import count_windows, is_records, records_in

_TRIED = 200
Sample = tuple[torch.Tensor, torch.Tensor]


def open_source(source: dict[str, Any], context: int, tokenizer: Any) -> Windows | Records:
    if is_records(source["path"]):
        return Records(source["path"], source["field"], context, tokenizer)
    return Windows(source["path"], source["dtype"], context)


class Windows:
    def __init__(self, path: str, dtype: str, context: int) -> None:
        self._count = count_windows(path, dtype, context)
        self._tokens = numpy.memmap(path, dtype=numpy.dtype(dtype).newbyteorder("<"), mode="r")
        self._context = context

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        start = index * self._context
        tokens = torch.from_numpy(self._tokens[start : start + self._context + 1].astype(numpy.int64))
        return tokens[:-1], tokens[1:]

    def share_cut_to_nothing(self) -> float:
        return 0.0


class Records:
    """Read and tokenized as they are needed. Their sizes in bytes stand in for their lengths."""

    def __init__(self, path: str, field: str, context: int, tokenizer: Any) -> None:
        self.lengths, self._offsets = array("q"), array("q")
        for _, offset, line in records_in(path):
            self._offsets.append(offset)
            self.lengths.append(len(line))
        self._path, self._field, self._context, self._tokenizer = path, field, context, tokenizer

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Sample:
        with open(self._path, "rb") as file:
            file.seek(self._offsets[index])
            parts = self._parts(json.loads(file.readline()))
        tokens = [token for ids, _ in parts for token in ids]
        wanted = [token if learnt else IGNORED for ids, learnt in parts for token in ids]
        length = max(1, min(len(tokens) - 1, self._context))
        return torch.tensor([*tokens, 0][:length]), torch.tensor([*wanted, IGNORED, IGNORED][1 : length + 1])

    def share_cut_to_nothing(self) -> float:
        """Judged by a sample of the records."""
        tried = random.Random(0).sample(range(len(self)), min(len(self), _TRIED))
        return sum(not count_targets(self[index]) for index in tried) / len(tried)

    def _parts(self, record: dict[str, Any]) -> list[tuple[list[int], bool]]:
        """Stretches of tokens, and whether each is learnt."""
        if isinstance(text := record.get(self._field), str) and text:
            return [(self._encode(text, first=True, last=True), True)]
        if record.get("completion"):
            return [
                (self._encode(record["prompt"], first=True), False),
                (self._encode(record["completion"], last=True), True),
            ]
        if ids := record.get("tokens") or record.get("input_ids"):
            return [(ids, True)]
        return self._chat(record["messages"])

    def _chat(self, messages: list[dict[str, Any]]) -> list[tuple[list[int], bool]]:
        def render(count: int, *, prompt: bool) -> str:
            return str(
                self._tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt)
            )

        parts, said = [], ""
        for number in (n for n, message in enumerate(messages) if n and message["role"] == "assistant"):
            for text, learnt in ((render(number, prompt=True), False), (render(number + 1, prompt=False), True)):
                if not text.startswith(said):
                    raise ValueError(
                        "The chat template rewrites earlier turns. Give the records as prompt and completion."
                    )
                parts.append((self._encode(text[len(said) :]), learnt))
                said = text
        return parts

    def _encode(self, text: str, *, first: bool = False, last: bool = False) -> list[int]:
        if self._tokenizer is None:
            return list(text.encode(errors="replace"))
        ids: list[int] = self._tokenizer(text, add_special_tokens=first, verbose=False)["input_ids"]
        end = self._tokenizer.eos_token_id
        return [*ids, end] if last and end is not None and ids[-1:] != [end] else ids
