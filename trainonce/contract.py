"""The contract: what may not change within an attempt."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trainonce.errors import ContractError

WORLD_SIZE = "world_size"
SCIENCE = "science"
LENGTH = ("max_steps", "schedule")  # the terms that follow from where a run ends
_PUT_IT_BACK = "Put it back and submit the file with `--accept REASON`, or begin from zero with `--restart`."
_IF_MEANT = " To go on with the change, `amend --set policy.on_mismatch=warn` and resume."


class Contract:
    """Collects this run's terms, and holds each against the terms sealed into the resumed checkpoint."""

    def __init__(self, sealed: Mapping[str, Any], warn: Callable[[str], None] | None = None) -> None:
        """With `warn`, a changed term is reported to it and allowed. The world size only if it is released."""
        self.terms: dict[str, Any] = {}
        self.lenient = warn is not None
        self.explain: Callable[[str], str] | None = None  # words the refusal of a change, where its cause is known
        self._sealed = dict(sealed)
        self._warn = warn

    def declare(self, terms: Mapping[str, Any]) -> None:
        for name, value in terms.items():
            if name in self.terms and self.terms[name] == value:
                continue  # another rank has said it
            if name in self.terms:
                raise ContractError(
                    f"The ranks disagree on {name}: {_show(self.terms[name])} and {_show(value)}. "
                    "Declare only what is the same on every rank."
                )
            if name in self._sealed and self._sealed[name] != value:
                change = f"{name} was {_show(self._sealed[name])} and is now {_show(value)}"
                if self._warn is None and self.explain:
                    raise ContractError(self.explain(change))
                if self._warn is None or name == WORLD_SIZE:
                    meant = "" if name == WORLD_SIZE else _IF_MEANT
                    raise ContractError(f"The resume was refused: {change}. {_PUT_IT_BACK}{meant}")
                self._warn(f"The contract changed: {change}.")
            self.terms[name] = value

    def release(self, names: Iterable[str]) -> None:
        """They may differ from the checkpoint's, as the number of ranks does."""
        for name in names:
            self._sealed.pop(name, None)

    def compare_and_release(self, terms: Mapping[str, Any]) -> None:
        """For terms that follow from the number of ranks, given as the checkpoint's ranks would have them."""
        self.declare(terms)
        self.withdraw(terms)
        self.release(terms)

    def withdraw(self, names: Iterable[str]) -> None:
        """They are about to be declared anew."""
        for name in names:
            self.terms.pop(name, None)


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
