"""A change of the number of ranks: whether a job may make it, and the batch settings that keep the global batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainonce.contract import WORLD_SIZE, Contract
from trainonce.errors import ContractError
from trainonce.protocol import Fit, Fitted

GLOBAL_BATCH = "global_batch_size"
WRITTEN_FOR = "written_for_ranks"
_SPLIT = ("batch", "accumulation")  # the terms of a hook that say how the global batch is made up
_CANNOT = (
    "the script has not said that it can train with another number. The built-in trainer and the Trainer and Lightning "
    "hooks can, and so can a script that calls attach(any_world_size=True)"
)


@dataclass(frozen=True)
class Leeway:
    """What the resources of an arm that may change its ranks say. The command may start another number than theirs."""

    written_for: int
    own: int  # of the arm's first shape
    shape: int  # of this job
    reader: str | None = None  # what in the campaign file tells the script the number


def refusal(before: int, after: int, why: str, way_on: str = "") -> str:
    way_on = way_on or f"Give the arm {before} rank{'s' * (before != 1)}, and resume"
    return f"The number of ranks cannot change from {before} to {after}: {why}. {way_on}."


def split(batch: int, ranks: int, micro: int, *, uneven: bool = False) -> tuple[int, int] | None:
    """The micro-batch and accumulation for a global batch. The micro-batch never grows, since memory limits it."""
    share = -(-batch // ranks)
    if uneven:
        steps = -(-share // micro)
        return -(-share // steps), steps
    if batch % ranks:
        return None
    size = next(size for size in range(micro, 0, -1) if share % size == 0)
    return size, share // size


class Rescaling:
    """One job's. Its methods raise ContractError to refuse."""

    def __init__(self, leeway: Leeway | None, sealed: Mapping[str, Any], contract: Contract, *, turns: bool) -> None:
        """`sealed` has all of the checkpoint's terms, also those that the contract no longer holds the job to."""
        self.saved_by: int | None = sealed.get(WORLD_SIZE)
        self.written_for: int | None = None  # known once ranks that may change have attached
        self._leeway = leeway
        self._sealed = sealed
        self._contract = contract
        self._turns = turns
        self._size = 0
        self._fitted: Fitted | None = None
        self._compared: list[str] = []

    @property
    def objection(self) -> str | None:
        """To a script that cannot change, in this job's shape."""
        leeway = self._leeway
        differs = leeway and leeway.shape != leeway.written_for
        return refusal(leeway.written_for, leeway.shape, _CANNOT) if leeway and differs else None

    def attach(self, size: int, *, able: bool) -> None:
        self._size = size
        if self._leeway and able:
            self._contract.release([WORLD_SIZE])
            if (before := self.saved_by) and before != size:
                self._contract.explain = lambda change: refusal(before, size, change)
            self._settle_on(self._sealed.get(WRITTEN_FOR) or self.saved_by or self._by_the_resources(self._leeway))
        elif objection := self.objection:
            raise ContractError(objection)
        elif self._leeway and self.saved_by and self.saved_by != size:
            raise ContractError(refusal(self.saved_by, size, _CANNOT))
        self._contract.declare({WORLD_SIZE: size})

    def fit(self, call: Fit) -> Fitted:
        size, each, written = self._size, call.micro * call.accumulation, (call.micro, call.accumulation)
        if self._leeway is None:
            return Fitted(*written, each * size, size, *written)
        ranks = self._ranks_meant(self._leeway, each, call.reader or self._leeway.reader)
        before = self.saved_by or ranks
        now = written if ranks == size else split(each * ranks, size, call.micro, uneven=call.uneven)
        if now is None:
            raise ContractError(
                refusal(
                    ranks if before == size else before,
                    size,
                    f"a global batch of {each * ranks} cannot be shared evenly among {size}",
                    f"Choose a number of ranks that divides {each * ranks}",
                )
            )
        if {before, ranks} != {size}:
            self._contract.release(_SPLIT)
        self._settle_on(ranks)
        self._contract.terms[GLOBAL_BATCH] = each * ranks
        then = (before, *was) if (was := self._sealed_split()) and self._batch == each * ranks else (ranks, *written)
        self._fitted = Fitted(*now, each * ranks, *then)
        return self._fitted

    def note_compared(self, what: str, terms: Mapping[str, Any]) -> None:
        self._contract.compare_and_release(terms)
        self._compared += [what] * (what not in self._compared)

    def event(self) -> str | None:
        """What to record once training begins, if this job makes a change."""
        before, fitted = self.saved_by or self.written_for, self._fitted
        if before in (None, self._size):
            return None
        said = [f"The number of ranks changed from {before} to {self._size}."]
        if fitted:
            same = self._batch in (None, fitted.global_batch)
            said.append(
                f"The micro-batch is {fitted.micro} and the accumulation {fitted.accumulation}, for "
                f"{'the same' if same else 'the new'} global batch of {fitted.global_batch}."
            )
        else:
            said.append("The script has promised to keep the same global batch.")
        said += [f"Compared before training: {'; '.join(self._compared)}."] if self._compared else []
        return " ".join([*said, "From here on the bytes will differ from an unbroken run's."])

    def _settle_on(self, ranks: int) -> None:
        self.written_for = self._contract.terms[WRITTEN_FOR] = ranks

    def _sealed_split(self) -> tuple[int, int] | None:
        micro, accumulation = (self._sealed.get(name) for name in _SPLIT)
        micro = micro[0] if isinstance(micro, list) and len(micro) == 1 else micro  # Lightning's, for each loader
        return (micro, accumulation) if isinstance(micro, int) and isinstance(accumulation, int) else None

    @property
    def _batch(self) -> int | None:
        """The checkpoint's global one."""
        was = self._sealed_split()
        return self._sealed.get(GLOBAL_BATCH) or (was[0] * was[1] * self.saved_by if was and self.saved_by else None)

    def _ranks_meant(self, leeway: Leeway, each: int, reader: str | None) -> int:
        """The number at which settings that give each rank so many samples come to the global batch."""
        size, batch = self._size, self._batch
        earlier = self._sealed.get(WRITTEN_FOR) or self.saved_by
        # Where the batch may change, an alternative that happens to come to the old one must not bring that back.
        here = size if reader or not self._turns or size != leeway.shape else None
        named = (leeway.written_for, leeway.own) if size == leeway.shape else ()
        for ranks in (here, earlier, *named):
            if ranks and each * ranks == batch:
                return ranks
        if batch and not self._turns:
            if size == self.saved_by == earlier:
                return size  # the ranks are as ever, and the contract has its say on the settings
            raise ContractError(
                refusal(
                    (earlier if self.saved_by == size else self.saved_by) or leeway.written_for,
                    size,
                    f"the checkpoint has a global batch of {batch}, and the settings give each rank {each} samples, "
                    f"which comes to that neither with {size} ranks nor with the {earlier} that they were written for",
                    "Put the batch settings back, and submit with `--accept REASON`",
                )
            )
        ranks = self._by_the_resources(leeway, earlier if batch else None)
        if reader and ranks != size:
            why = f"{reader} reads the number of ranks, so its batch settings may allow for it already"
            raise ContractError(refusal(ranks, size, why, f"A job with {ranks} must train and save first"))
        return ranks

    def _by_the_resources(self, leeway: Leeway, earlier: int | None = None) -> int:
        """The written number, as far as the ranks that have really started bear it out."""
        size, written = self._size, leeway.written_for
        if size in (written, leeway.shape):
            return written
        if leeway.shape == written:
            return size
        if earlier:
            return earlier
        why = f"the command starts {size} by a count of its own, so it is not known how many the batch is written for"
        raise ContractError(refusal(written, leeway.shape, why, "A job with the first resources must train first"))
