"""What `trainonce.connect()` gives: the command line's verbs as methods."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import BadInputError
from orchestrator.schemas import bodies, filters, views
from orchestrator.schemas.backend import Backend
from orchestrator.schemas.paging import every
from orchestrator.sdk.connection import await_the_end, find, find_one, find_to_move, mover_of, read_log, updates_of
from orchestrator.spec.parsing.documents import read_text

BodyT = TypeVar("BodyT", bound=BaseModel)
Settings = Mapping[str, Any] | Sequence[str]
Campaign = str | os.PathLike[str] | Mapping[str, Any]
Words = str | Iterable[str]


class Lab:
    """An installation, with the clusters that it reaches over SSH. Close it, or use it in a `with` block.

    A name is whatever the command line takes: CAMPAIGN/ARM, a campaign, a short name or a job id. `set` is what
    `--set` is there, as a mapping such as `{"resources.time": "12h"}` or as a list of KEY=VALUE. Nothing asks
    before it acts. Errors are those of `orchestrator.errors`, and all derive from `trainonce.TrainonceError`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the database or the connection. Jobs go on."""
        self.backend.close()

    def submit(
        self,
        campaign: Campaign,
        *arms: str,
        set: Settings = (),
        dry_run: bool = False,
        hold: bool = False,
        start_from: str | os.PathLike[str] | None = None,
        duplicate: str | None = None,
        amend: bool = False,
        accept: str | None = None,
        restart: bool = False,
    ) -> views.Plan:
        """Record and queue the new arms of a campaign file, or of a dict whose paths start from the current folder."""
        options = {"dry_run": dry_run, "hold": hold, "amend": amend, "accept": accept, "restart": restart}
        more = {"start_from": start_from and os.fspath(start_from), "duplicate": duplicate}
        return self.backend.submit(_body(bodies.SubmitBody, **_campaign(campaign, arms, set), **options, **more))

    def rehearse(self, campaign: Campaign, *arms: str, set: Settings = (), updates: int = 4) -> list[views.Rehearsed]:
        """Try, in a scratch folder, whether the script resumes exactly. It waits for the jobs."""
        return self.backend.rehearse(_body(bodies.RehearseBody, **_campaign(campaign, arms, set), updates=updates))

    def status(
        self, *names: str, state: Words = (), tag: Words = (), where: Settings = (), archived: bool = False
    ) -> list[views.ArmSummary]:
        """Arms with their state and progress; with no name, all. `where` is like `{"lr": 3e-4}` or `["lr<1e-3"]`."""
        return find(self.backend, names, _body(filters.Selection, **_selection(state, tag, where, archived)))

    def show(self, name: str) -> views.ArmDetail:
        """One arm with its attempts, allocations, evaluations and checkpoints."""
        return self.backend.show(*self._one(name))

    def wait(self, *names: str, timeout: float | None = None) -> list[views.ArmSummary]:
        """Wait until the arms and their evaluations have ended, in whatever state. `timeout` is in seconds.

        Raises TimeoutError when that has passed. Nothing is cancelled then.
        """
        arms = await_the_end(self.backend, names, math.inf if timeout is None else timeout)
        if unfinished := [arm.full_name for arm in arms if not arm.has_ended]:
            raise TimeoutError(f"{len(unfinished)} arms have not ended after {timeout} s, such as {unfinished[0]}.")
        return arms

    def results(
        self,
        *names: str,
        group: bool = False,
        sort: str | None = None,
        reverse: bool = False,
        state: Words = (),
        tag: Words = (),
        where: Settings = (),
        archived: bool = False,
    ) -> list[dict[str, Any]]:
        """What `results --json` prints: a dict for each arm, or with `group` for each setting, best first.

        `pandas.json_normalize` makes a table of it. A metric that is not finite is a float here, and not a word.
        """
        query = _body(filters.ResultQuery, **_selection(state, tag, where, archived), sort=sort, reverse=reverse)
        return _as_dicts(self.backend.result_groups(names, query) if group else self.backend.results(names, query))

    def updates(
        self,
        *names: str,
        metrics: Words = (),
        redone: bool = False,
        attempt: int | None = None,
        points: int | None = None,
    ) -> list[dict[str, Any]]:
        """A dict for each update of each arm, with its `arm` and its `metrics`. `points` thins them out."""
        which = _body(filters.UpdateQuery, metric=_words(metrics), redone=redone, attempt=attempt, points=points)
        return _as_dicts(updates_of(self.backend, find(self.backend, names), which, with_arm=True))

    def events(self, name: str) -> list[views.EventView]:
        """What happened to one arm, in order."""
        return list(every(partial(self.backend.events, *self._one(name))))

    def logs(
        self,
        name: str,
        *,
        tail: int | None = None,
        rank: int = 0,
        attempt: int | None = None,
        allocation: int | None = None,
        evaluation: int | None = None,
        supervisor: bool = False,
        gate: bool = False,
    ) -> str:
        """One arm's output so far, across its jobs; or that of the evaluation of an update."""
        which = {"attempt": attempt, "allocation": allocation, "evaluation": evaluation}
        query = _body(filters.LogQuery, tail=tail, rank=rank, supervisor=supervisor, gate=gate, **which)
        return "".join(
            piece.text for piece in read_log(self.backend, find_one(self.backend, name), query, follow=False)
        )

    def cancel(self, name: str, *more: str, now: bool = False) -> list[views.Change]:
        """Save and stop. With `now`, do not wait for a save."""
        return self._each([name, *more], partial(self.backend.cancel, now=now))

    def resume(self, name: str, *more: str) -> list[views.Change]:
        """Carry on arms that are held, cancelled, failed or archived, and run their failed evaluations again."""
        return self._each([name, *more], self.backend.resume)

    def amend(
        self,
        name: str,
        *more: str,
        set: Settings = (),
        accept: str | None = None,
        environment: bool = False,
        duplicate: str | None = None,
    ) -> list[views.Change]:
        """Change arms, and keep their checkpoints. `accept` is the reason for a change of science or code."""
        body = _body(bodies.AmendBody, **_set(set), accept=accept, environment=environment, duplicate=duplicate)
        return self._each([name, *more], partial(self.backend.amend, body=body))

    def restart(self, name: str, *more: str, set: Settings = (), duplicate: str | None = None) -> list[views.Change]:
        """Begin a new attempt from zero, with today's code. The old one is stopped and kept."""
        body = _body(bodies.RestartBody, **_set(set), duplicate=duplicate)
        return self._each([name, *more], partial(self.backend.restart, body=body))

    def rollback(
        self,
        name: str,
        to: int,
        *,
        set: Settings = (),
        accept: str | None = None,
        skip: tuple[int, int] | None = None,
        duplicate: str | None = None,
    ) -> views.Change:
        """Go on from the checkpoint of an earlier update. `skip` is the first and last update whose batches go."""
        span = skip and f"{skip[0]}-{skip[1]}"
        body = _body(bodies.RollbackBody, to=to, **_set(set), accept=accept, skip=span, duplicate=duplicate)
        return self.backend.rollback(*self._one(name), body)

    def tag(self, name: str, *add: str, remove: Words = ()) -> list[views.Change]:
        """Add and remove tags."""
        return self._label([name], add=add, remove=_words(remove))

    def note(self, name: str, text: str) -> list[views.Change]:
        """Set the note. An empty one removes it."""
        return self._label([name], note=text)

    def archive(self, name: str, *more: str, undo: bool = False) -> list[views.Change]:
        """Take arms that have ended out of lists, or with `undo` put them back."""
        return self._label([name, *more], archived=not undo)

    def rename(self, name: str, new_name: str) -> views.Change:
        """Give an arm that has no job another name, and its directory with it."""
        return self.backend.rename(*self._one(name), _body(bodies.RenameBody, name=new_name))

    def delete(self, name: str, *more: str, dry_run: bool = False) -> list[views.Deleted]:
        """Remove arms that have no job, with their files and records, for good."""
        return self.backend.delete(_body(bodies.DeleteBody, names=[name, *more], dry_run=dry_run))

    def du(self, *names: str) -> list[views.Usage]:
        """The space that each arm takes, by kind."""
        return self.backend.disk_usage(names)

    def clean(self, *names: str, dry_run: bool = False) -> list[views.Freed]:
        """Free the space that nothing needs; with no name, of all arms."""
        return self.backend.clean(_body(bodies.CleanBody, names=names, dry_run=dry_run))

    def verify(self, name: str, *, quick: bool = False) -> list[views.VerifiedCheckpoint]:
        """Judge one arm's checkpoints, oldest first. Unless `quick`, this reads every byte."""
        return self.backend.verify(*self._one(name), quick)

    def reseal(self, name: str, accept: str, *, update: int | None = None) -> views.Change:
        """Accept a deliberate edit of a checkpoint's files, for that reason."""
        return self.backend.reseal(*self._one(name), _body(bodies.ResealBody, accept=accept, update=update))

    def export(
        self,
        name: str,
        *more: str,
        out: str | os.PathLike[str],
        update: int | None = None,
        best: bool = False,
        item: str | None = None,
        mixed: bool = False,
        on_cluster: bool = False,
    ) -> list[views.Exported]:
        """Write weights for serving into a new or empty folder: by default, of the newest valid checkpoint."""
        which = {"update": update, "best": best, "item": item, "mixed": mixed, "on_cluster": on_cluster}
        return self.backend.export(_body(bodies.ExportBody, names=[name, *more], out=os.path.abspath(out), **which))

    def move(self, name: str, *more: str, to: str, set: Settings = (), **options: Any) -> list[views.Moved]:
        """Carry arms on to another cluster. `options` are the other fields of `MoveBody`."""
        fleet, body = mover_of(self.backend), _body(bodies.MoveBody, to=to, set=_set(set)["set"], **options)
        return [fleet.move(arm.campaign, arm.name, body) for arm in find_to_move(fleet, [name, *more])]

    def handoff(self, name: str, out: str | os.PathLike[str], to: str | None = None, **options: Any) -> views.HandedOff:
        """Stop an arm for good here, and write its bundle. `options` are the other fields of `HandoffBody`."""
        return self.backend.handoff(
            *self._one(name), _body(bodies.HandoffBody, out=os.path.abspath(out), to=to, **options)
        )

    def adopt(self, bundle: str | os.PathLike[str], *, set: Settings = (), **options: Any) -> views.Adopted:
        """Verify a bundle, and carry its arm on here. `options` are the other fields of `AdoptBody`."""
        return self.backend.adopt(_body(bodies.AdoptBody, bundle=os.path.abspath(bundle), **_set(set), **options))

    def reclaim(self, name: str, force: str) -> views.Change:
        """Take back an arm that was handed off, for that reason, when its bundle is lost or unused."""
        return self.backend.reclaim(*self._one(name), _body(bodies.ReclaimBody, force=force))

    def installation(self) -> str:
        """This installation's name, for `handoff` on the other side."""
        return self.backend.installation().name

    def reindex(self, root: str | os.PathLike[str]) -> views.Pass:
        """Take the arms under a root into the database."""
        return self.backend.reindex(os.path.abspath(root))

    def tick(self, *names: str) -> views.Pass:
        """Ask the scheduler, mend the arms' chains, and send alerts."""
        return self.backend.tick(names)

    def _one(self, name: str) -> tuple[str, str]:
        arm = find_one(self.backend, name)
        return arm.campaign, arm.name

    def _each(
        self, names: Sequence[str], act: Callable[[str, str], views.Change], *, archived: bool = False
    ) -> list[views.Change]:
        return [act(arm.campaign, arm.name) for arm in find(self.backend, names, filters.Selection(archived=archived))]

    def _label(self, names: Sequence[str], **change: Any) -> list[views.Change]:
        body = _body(bodies.LabelBody, **change)
        return self._each(names, partial(self.backend.label, body=body), archived=body.archived is False)


def _body(kind: type[BodyT], **fields: Any) -> BodyT:
    try:
        return kind(**fields)
    except ValidationError as error:
        raise BadInputError("; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors()) + ".") from None


def _campaign(campaign: Campaign, arms: Sequence[str], settings: Settings) -> dict[str, Any]:
    if isinstance(campaign, Mapping):
        return {"spec": json.loads(_as_json(campaign)), "base_dir": os.getcwd(), "arms": arms, **_set(settings)}
    path = Path(campaign).absolute()
    return {"spec": read_text(path), "base_dir": str(path.parent), "file": str(path), "arms": arms, **_set(settings)}


def _set(settings: Settings) -> dict[str, Any]:
    if isinstance(settings, Mapping):
        settings = [f"{key}={_as_json(value)}" for key, value in settings.items()]
    return {"set": _words(settings), "set_dir": os.getcwd()}


def _selection(state: Words, tag: Words, where: Settings, archived: bool) -> dict[str, Any]:
    if isinstance(where, Mapping):
        where = [f"{key}={_as_typed(json.loads(_as_json(value)))}" for key, value in where.items()]
    return {"state": _words(state), "tag": _words(tag), "where": _words(where), "archived": archived}


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_typed, value))
    return value if isinstance(value, str) else json.dumps(value)


def _words(words: Words) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def _as_json(value: Any) -> str:
    """Programs give paths, ranges and NumPy's numbers where a file has text, lists and numbers."""

    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping | range):
            return dict(other) if isinstance(other, Mapping) else list(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise TypeError(repr(other))

    try:
        return json.dumps(value, default=plain, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise BadInputError(
            f"That cannot be part of a campaign: {error}. Give text, numbers, lists and dicts."
        ) from None


def _as_dicts(rows: Sequence[BaseModel]) -> list[dict[str, Any]]:
    dicts = [row.model_dump(mode="json") for row in rows]
    for row in dicts:
        row["metrics"] = {name: float(each) if isinstance(each, str) else each for name, each in row["metrics"].items()}
    return dicts
