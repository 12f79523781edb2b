"""What this machine last saw of a cluster, for when that cannot be reached. Losing it loses nothing else."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.errors import BadInputError
from orchestrator.model.conditions import Condition
from orchestrator.model.fields import answers_to, composed
from orchestrator.model.placeholders import leaves
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.station import Sight
from orchestrator.schemas.views import ArmResult, ArmSummary, ResultRow
from trainonce.errors import TrainonceError
from trainonce.storage import Storage

_WRITE_EVERY, _RESULTS_EVERY = 10.0, 60.0  # seconds


class ClusterMemory:
    def __init__(self, path: Path, host: str) -> None:
        self._path, self._host = path, host
        self._lock = threading.RLock()
        self._written = 0.0
        self._known: dict[str, Any] = {"host": host, "arms": {}}
        self._read_at: tuple[int, int] | None = None  # the file's inode and time

    @contextmanager
    def _current(self) -> Iterator[None]:
        """A command that runs for long must not undo what others have seen meanwhile."""
        with self._lock:
            with suppress(TrainonceError, OSError):
                found = self._path.stat()
                if (stamp := (found.st_ino, found.st_mtime_ns)) != self._read_at:
                    self._read_at, record = stamp, Storage().read(self._path)
                    if record and record.get("host") == self._host:
                        ours, theirs = self._known["arms"], record["arms"]
                        later = {k: ours[k] for k in ours.keys() & theirs.keys() if ours[k]["time"] > theirs[k]["time"]}
                        self._known = {**record, "arms": {**theirs, **later}}
            yield

    def get(self, key: str) -> Any:
        with self._current():
            return self._known.get(key)

    def set(self, key: str, value: Any) -> None:
        with self._current():
            if self._known.get(key) != value:
                self._known[key] = value
                self._write()

    @property
    def seen_at(self) -> datetime | None:
        return datetime.fromtimestamp(then, UTC) if (then := self.get("time")) else None

    def wants_results(self, names: Sequence[str]) -> bool:
        with self._current():
            arms = self._known["arms"]
            asked = [arms[name] for word in names for name in self._meant(word)] if names else [*arms.values()]
        return not asked or any(map(_has_a_stale_row, asked))

    def note(self, names: Sequence[str], which: Selection, sight: Sight) -> None:
        now, rows = time.time(), {f"{row[0].campaign}/{row[0].name}": row for row in sight.results or ()}
        with self._current():
            arms, news = self._known["arms"], False
            if not (which.state or which.tag or which.where):  # what it does not list is gone, or archived
                asked = {name for word in names for name in self._meant(word)} if names else arms.keys()
                for name in asked - {arm.full_name for arm in sight.arms}:
                    if which.archived or not arms[name]["arm"]["archived"]:
                        news = bool(arms.pop(name))
            for arm in sight.arms:
                old, row = arms.get(arm.full_name, {}), rows.get(arm.full_name)
                new = {"time": now, "arm": arm.model_dump(mode="json", exclude={"cluster", "as_of"})}
                news |= any(old.get("arm", {}).get(key) != new["arm"][key] for key in ("state", "archived"))  # type: ignore[index]
                arms[arm.full_name] = {**old, **new}
                if row:
                    news |= _has_a_stale_row(arms[arm.full_name])
                    arms[arm.full_name]["row"] = [now, row[0].model_dump(mode="json"), row[1]]
            self._known["time"] = now
            if news or now - self._written > _WRITE_EVERY:
                self._write()

    def note_arm(self, arm: ArmSummary) -> None:
        self.note([arm.full_name], Selection(state=[arm.state]), Sight(arms=[arm]))

    def forget(self, names: Sequence[str]) -> None:
        with self._current():
            self._known["arms"] = {name: each for name, each in self._known["arms"].items() if name not in names}
            self._write()

    def names(self) -> list[str]:
        with self._current():
            return [*self._known["arms"]]

    def recall(self, names: Sequence[str], which: Selection) -> Sight:
        """As the cluster would have answered then."""
        with self._current():
            known = dict(self._known["arms"])
            meanings = {word: {name: known[name]["arm"]["archived"] for name in self._meant(word)} for word in names}
        rows: list[ResultRow] = []
        sight = Sight(meanings={word: found for word, found in meanings.items() if found})
        for name, each in known.items():
            if (
                any(name in found for found in meanings.values())
                if names
                else which.archived or not each["arm"]["archived"]
            ):
                with suppress(ValueError):  # another release wrote it
                    arm = ArmSummary.model_validate({**each["arm"], "as_of": each["time"]})
                    row = _row_of(arm, each["row"]) if "row" in each else None
                    if _is_selected(arm, row, which):
                        sight.arms.append(arm)
                        rows += [row] if row else []
        sight.results, sight.knows_the_params = rows, bool(rows)
        return sight

    def _meant(self, word: str) -> list[str]:
        campaign, _, short = composed(word).rpartition("/")
        parts = [name.split("/") for name in self._known["arms"]]
        whole = [each for each in parts if not (campaign and short) and each[0] == (campaign or short)]
        within = [each for each in parts if campaign in ("", each[0])]
        found = whole or [each for each in within if each[1] == short]
        return ["/".join(each) for each in found or (each for each in within if answers_to(short, each[1], ""))]

    def _write(self) -> None:
        self._written = time.time()
        with suppress(OSError):  # a full disk must not keep anyone from cancelling
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            Storage().replace(self._path, self._known, private=True)


def _has_a_stale_row(known: dict[str, Any]) -> bool:
    if "row" not in known:
        return True
    (then, row, _), arm = known["row"], known["arm"]
    return bool(row["state"] != arm["state"] or (arm["active"] and time.time() - then > _RESULTS_EVERY))


def _row_of(arm: ArmSummary, known: list[Any]) -> ResultRow:
    """It may be older than the arm's own news."""
    then, row, facts = known
    newer = {"update": arm.update, "metrics": {**row["metrics"], **arm.metrics}} if arm.update != row["update"] else {}
    return ArmResult.model_validate({**row, **newer, "state": arm.state, "as_of": then}), facts


def _is_selected(arm: ArmSummary, row: ResultRow | None, which: Selection) -> bool:
    params = leaves({**row[0].params, "seed": row[0].seed}) if row else {}
    try:
        meets = all(Condition(text, params).holds(params) for text in which.where)
    except BadInputError:
        meets = False
    return meets and arm.state in (which.state or [arm.state]) and all(composed(tag) in arm.tags for tag in which.tag)
