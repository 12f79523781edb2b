"""One adoption, from an opened bundle to an arm directory that goes on here, with its inputs found on this side."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import trainonce
from orchestrator.armdir import privacy
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import hide_from_git
from orchestrator.armdir.runtime import store_runtime
from orchestrator.armdir.user_files import digest_input
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.handoff import copying
from orchestrator.handoff.bundle import Bundle
from orchestrator.handoff.receive.arrival import come_back, leave_receipt
from orchestrator.handoff.receive.path_map import PathMap
from orchestrator.handoff.receive.unpacking import Unpacker
from orchestrator.handoff.secrets import fill_in, find_secrets
from orchestrator.model.arm import ArmSpec, Input
from orchestrator.model.history import History
from orchestrator.model.paths import is_sent
from orchestrator.model.records import AdoptRequest, Brought, Site
from orchestrator.progress import Progress
from orchestrator.spec import relocation
from orchestrator.spec.identity.science import as_written_here
from orchestrator.spec.moved import moved_on
from orchestrator.spec.parsing.nodes import Node
from orchestrator.spec.ranks import describe_change_of_ranks
from trainonce import versions
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.saving.seal import read_seal
from trainonce.storage import Storage


@dataclass(frozen=True)
class Adopter:
    installation: str
    by: str
    site: Site
    time: float
    hold: bool
    check_paths: bool
    remark: str | None
    linking: bool = False  # the bundle is deleted afterwards, so its checkpoints need no copy


def spec_here(
    brought: ArmSpec, withheld: Mapping[str, bool], former: ArmSpec | None, changes: Node, paths: PathMap, home: Path
) -> tuple[ArmSpec, dict[str, str]]:
    """Before its inputs have been looked for; and the values that its secrets get here."""
    relocation.check_changes(changes, brought, withheld)
    secrets = _find_secrets(withheld, former, changes)
    stored = fill_in(brought.stored(), secrets)
    if hash_json(stored["science"]) == brought.digest:
        stored["kept_digest"] = None
    moved = former.moved if former else moved_on(brought.moved, paths.prefixes)
    stored = {**relocation.with_paths(stored, paths), "moved": moved}
    stored = relocation.as_it_was_here(stored, brought, former) if former else stored
    return relocation.relocate(stored, brought, changes, home, back=former is not None), secrets


def _find_secrets(withheld: Mapping[str, bool], former: ArmSpec | None, changes: Node) -> dict[str, str]:
    given = changes.get("env")
    typed = {
        name: "" if node.value is None else node.string(name) for name, node in (given.value if given else {}).items()
    }
    known = {
        **({each.name: each.value for each in find_secrets([former], [])} if former else {}),
        **os.environ,
        **typed,
    }
    if needed := [name for name, needed in withheld.items() if needed and name not in known]:
        raise BadInputError(
            f"The arm needs {', '.join(needed)}, which the bundle leaves out as a secret. Export a variable of that "
            f"name, or add --set env.{needed[0]}=VALUE. Nothing was adopted."
        )
    return known


def require_inputs(
    spec: ArmSpec, changes: Node, right: Mapping[str, Collection[str]], large: Collection[str], *, read: bool
) -> None:
    """Those that are `large` must be here. Nor may other contents lie in a small one's place, for a script to read."""
    for name, digests in right.items():
        source = spec.all_inputs()[name]
        place = _named_place(changes, name) or source.path
        if name not in large and (is_sent(place) or not os.path.exists(place)):
            continue
        if not os.path.exists(place) or (read and digest_input(Input(path=place, check=source.check)) not in digests):
            if name not in large:
                raise BadInputError(
                    f"{place} is the place of the input {name} there, and holds something else. Put the right one "
                    "there, or give it another place with --map OLD=NEW."
                )
            raise BadInputError(
                f"The input {name} is too large to go along, and {place} "
                f"{'holds something else' if os.path.exists(place) else 'does not exist'} there. Name its folder under "
                "`paths` for both clusters, or add --map OLD=NEW; or have it copied with --inputs-up-to SIZE."
            )


def _named_place(changes: Node, name: str) -> str | None:
    node = (changes.get("inputs") or Node({}, changes.origin)).get(name)
    return str((node.get("path") or node).path(f"inputs.{name}")) if node else None


class Adoption:
    """Making one reads no large file and writes nothing."""

    def __init__(
        self, bundle: Bundle, brought: History, here: History | None, changes: Node, paths: PathMap, home: Path
    ) -> None:
        self.notes: list[str] = []
        self._bundle = bundle
        self._brought = brought
        self._former = here.spec if here else None
        self._changes = changes
        self._paths = paths = paths.undoing(brought.spec.moved, here.spec.moved) if here else paths
        self.spec, self._secrets = spec_here(brought.spec, bundle.record.withheld, self._former, changes, paths, home)
        for name in bundle.record.withheld.keys() - self._secrets.keys():
            self.notes.append(
                f"{name} was withheld and is not set here, so the arm has none. `amend --set env.{name}=VALUE` adds it."
            )
        self._check_start()
        if len(self.spec.resources.alternatives) < len(brought.spec.resources.alternatives):
            self.notes.append("Alternatives of the other cluster stay behind. `amend` sets resources.alternatives.")
        self.notes += describe_change_of_ranks(brought.spec, self.spec)

    def carry_out(self, adopter: Adopter, progress: Progress, still_alone: Callable[[], None]) -> None:
        """`still_alone` raises if another command may have taken over the stage."""
        root, storage = Path(self.spec.root), Storage()
        hide_from_git(root / ".trainonce")
        hide_from_git(root / self.spec.campaign)
        stage = root / self.spec.campaign / f".adopt-{self._bundle.record.handoff.id}"
        stage.mkdir(mode=0o700, exist_ok=True)  # secrets are filled in there
        try:
            self._stage_and_commit(Unpacker(self._bundle, self._brought, stage, progress), adopter, still_alone)
        except TrainonceError:  # after any other interruption, the next run goes on with what has been copied
            still_alone()
            storage.remove(stage)
            raise
        storage.remove(stage)

    def _stage_and_commit(self, unpacker: Unpacker, adopter: Adopter, still_alone: Callable[[], None]) -> None:
        staged, handoff, target = unpacker.directory, self._bundle.record.handoff, self.spec.directory
        storage = staged.storage
        storage.remove(staged.paths.request(len(self._brought.requests) + 1))
        storage.remove(unpacker.place("code"))  # with the links that an earlier run made there
        unpacker.copy_all_but_checkpoints(self._secrets)
        moves = self._settle_inputs(unpacker, adopter.check_paths)
        absent = [new for old, new in self._paths.prefixes.items() if self._paths.used[old] and not os.path.exists(new)]
        if adopter.check_paths and absent:
            raise BadInputError(
                f"--map: {', '.join(absent)} does not exist. Nothing was adopted. Bring it there, or correct the path."
            )
        found = unpacker.copy_checkpoints(linking=adopter.linking)
        self._settle_templates(unpacker)
        self._settle_code(target / unpacker.own / "code")
        unpacker.make_links(PathMap({**self._paths.prefixes, **moves, str(self._brought.spec.directory): str(target)}))
        unpacker.provide_code(self.spec, adopter.site.spares)
        unused = [old for old in self._paths.prefixes if not (self._paths.used[old] or old in self._paths.implied)]
        self.notes += [
            *(f"--map {old}=... matched no path." for old in unused),
            *(note for note in self._bundle.record.notes if "left out" in note),
            *unpacker.notes,
            *self._compare_versions(),
        ]
        if failure := self._brought.failure_before_leaving:
            self.notes.append(f"It is held, as it had failed: {failure.reason}")
        output = ArmDirectory(target).paths.attempt(staged.attempt).output
        request = AdoptRequest(
            time=adopter.time,
            by=adopter.by,
            reason=" ".join(
                filter(
                    None,
                    [
                        f"Arrived on {handoff.cluster}."
                        if handoff.cluster
                        else f"Adopted by {adopter.by} at {adopter.installation}, from {handoff.source}.",
                        *self.notes,
                        adopter.remark,
                    ],
                )
            ),
            after=len(self._brought.allocations),
            spec=self.spec,
            handoff=handoff,
            site=adopter.site,
            runtime=store_runtime(Path(self.spec.root)),
            hold=adopter.hold or failure is not None,
            checkpoints=tuple(
                Brought(
                    update=each.update,
                    path=str((output.parent if each.kept else output) / each.name),
                    size=read_seal(each.path).size,
                )
                for each in reversed(found)
            ),
        )
        staged.append(self._brought, request)
        privacy.tighten(staged.paths, [attempt.history() for attempt in staged.attempts()])
        unpacker.sync()
        still_alone()
        leave_receipt(storage, self._bundle.folder, handoff, adopter.installation, adopter.time)
        if self._former:
            here, last = ArmDirectory(target), len(self._brought.requests) + 1
            come_back(staged, here, last, lambda: unpacker.merge_into(here.paths, self.spec, found))
        else:
            storage.move(staged.paths.folder, target)

    def _check_start(self) -> None:
        spec, saved = self.spec, max((each.update for each in self._bundle.record.checkpoints), default=0)
        if self._changes.get("until") and (spec.until or saved) < saved:
            raise ConflictError(
                f"{spec.full_name} has already saved update {saved}, so it cannot stop at {spec.until}. "
                "Set a later `until`."
            )
        if spec.start_from and not saved and not os.path.exists(spec.start_from):
            raise BadInputError(
                f"The arm is to continue {spec.start_from}, which is not here. Bring it, and use --map."
            )

    def _settle_inputs(self, unpacker: Unpacker, check: bool) -> dict[str, str]:
        """Return the new path of each, by its old one."""
        brought, former = self._brought.spec, self._former
        moves, rewritten, copy_of, old = {}, {}, {}, brought.all_inputs()
        for number, (name, source) in enumerate(self.spec.all_inputs().items(), 1):
            listed, original = self._bundle.record.inputs[name], brought.science["inputs"][name]
            right = {
                original,
                brought.input_digest(name),
                *([former.input_digest(name)] if former and former.digest == brought.digest else []),
            }
            bundled = unpacker.place(listed.place) if listed.place else None
            places = [*([source.path] if source.path != old[name].path else []), str(bundled or source.path)]
            if named := _named_place(self._changes, name):
                places = [named]
            wanted = _WantedInput(name, old[name], {*right, listed.digest}, places, bundled)
            # What the built-in trainer reads is content: a path in it is text to learn.
            paths = self._paths if name in self.spec.inputs else PathMap({})
            settled = _settle_input(wanted, paths, unpacker.place(f"rewritten/{number}"), check=check)
            staged = unpacker.directory.paths.folder
            place = (
                self.spec.directory / settled.path.relative_to(staged)
                if settled.path.is_relative_to(staged)
                else settled.path
            )
            moves[source.path] = moves[old[name].path] = str(place)
            if place != settled.path or place.is_relative_to(self.spec.directory):
                copy_of[name] = self.spec.copy_of.get(name, source.path)
            rewritten.update({name: settled.digest} if settled.as_found in right and settled.digest != original else {})
            self.notes += settled.notes
        spec = ArmSpec.model_validate(
            {
                **relocation.with_paths(self.spec.stored(), PathMap(moves)),
                "rewritten": rewritten,
                "copy_of": copy_of,
                "root": self.spec.root,
                "code": self.spec.code,
            }
        )
        twins = dict.fromkeys([*spec.accepted, hash_json(as_written_here(spec))])
        self.spec = spec.model_copy(update={"accepted": [digest for digest in twins if digest != spec.digest]})
        return moves

    def _settle_templates(self, unpacker: Unpacker) -> None:
        """The spec holds their text, but `amend --accept` reads the files again."""
        render = dict(self.spec.render)
        for name, path in render.items():
            if path == self._brought.spec.render[name] or not os.path.isfile(path):
                below = f"render/{name}/{Path(path).name}"
                copying.write(unpacker.place(below), [self.spec.templates[name].encode()])
                render[name] = str(self.spec.directory / unpacker.own / below)
        self.spec = self.spec.model_copy(update={"render": render})

    def _settle_code(self, copy: Path) -> None:
        """Later, `amend --accept` and `restart` take the code from a folder that was named, or else from our copy."""
        spec = self.spec
        if spec.snapshot is None:
            return
        named = spec.code != self._brought.spec.code and os.path.isdir(spec.code or "")
        inside = f"{spec.directory}/"
        links = {name: to for name, to in spec.snapshot.links.items() if to.startswith(inside) or os.path.exists(to)}
        ignored = (*spec.snapshot.unversioned, *spec.snapshot.ignored)
        if absent := [name for name in ignored if not (named and os.path.lexists(f"{spec.code}/{name}"))]:
            self.notes.append(
                f"What git ignores did not come along: {', '.join(absent)}. If the script reads any of it, put that "
                f"in {spec.code if named else copy}, where each job looks."
            )
        if gone := sorted(spec.snapshot.links.keys() - links.keys()):
            self.notes.append(
                f"The code folder had {', '.join(gone)}, which the snapshot only linked to. If the arm needs that, "
                "use `links`."
            )
        stored_as = (
            spec.snapshot.stored_as if spec.code_folder.is_dir() else f"adopted-{self._bundle.record.handoff.id}"
        )
        snapshot = spec.snapshot.model_copy(update={"links": links, "stored_as": stored_as})
        self.spec = spec.model_copy(update={"code": spec.code if named else str(copy), "snapshot": snapshot})

    def _compare_versions(self) -> list[str]:
        """`setup` is for compute nodes, so it is not run here."""
        then, now = self._bundle.record.versions, None
        if then and self.spec.setup:
            return ["The libraries' versions are compared when its first job has run `setup`."]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(Path(trainonce.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
        }
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = [sys.executable if self.spec.trainer else "python3", "-m", "trainonce.versions"]
            now = json.loads(subprocess.run(command, env=environment, cwd="/", capture_output=True, timeout=60).stdout)
        return [
            f"WARNING: the checkpoint was written with {name} {version}, and here there is {now.get(name, 'none')}."
            for name, version in then.items()
            if now and versions.differ(version, now.get(name, ""))
        ]


_PACKED = (".gz", ".zst", ".xz", ".bz2", ".zip", ".parquet", ".arrow", ".pkl", ".db")


@dataclass
class _WantedInput:
    name: str
    source: Input  # as the bundle has it
    digests: set[str]  # any of which is this input
    places: list[str]  # to look in, best first
    bundled: Path | None


@dataclass
class _SettledInput:
    path: Path
    digest: str
    as_found: str  # the digest before any rewriting
    notes: list[str] = field(default_factory=list)


def _settle_input(wanted: _WantedInput, paths: PathMap, scratch: Path, *, check: bool) -> _SettledInput:
    """A rewritten copy goes below `scratch`. What was found is never changed."""
    path, digest = _find_input(wanted)
    copy = scratch / path.name
    rewriting = paths.rewrite_input(path, copy, check=check) if path.is_file() or wanted.bundled else None
    if rewriting is None:
        packed = paths.prefixes and path.suffix in _PACKED
        return _SettledInput(
            path,
            digest,
            digest,
            [f"The input {wanted.name} is not plain text, so any paths in it stay as they are."] if packed else [],
        )
    if rewriting.missing:
        raise BadInputError(
            f"--map: {rewriting.missing} of the {rewriting.paths} new paths in the input {wanted.name} do not exist, "
            f"such as {', '.join(rewriting.examples)}. Nothing was adopted. "
            "Bring them there, or correct the path."
        )
    new = digest_input(Input(path=str(copy), check=wanted.source.check))
    note = (
        f"Rewrote {rewriting.paths} path{'s' * (rewriting.paths > 1)} in a copy of the input "
        f"{wanted.name}{', all of which exist' if check else ''}, "
        f"and nothing else changed. Its digest was {digest} and is now {new}."
    )
    return _SettledInput(copy, new, digest, [note])


def _find_input(wanted: _WantedInput) -> tuple[Path, str]:
    faults = []
    for place in dict.fromkeys(wanted.places):
        if not os.path.exists(place):
            faults.append(f"{place} does not exist")
        elif (digest := digest_input(Input(path=place, check=wanted.source.check))) in wanted.digests:
            return Path(place), digest
        else:
            faults.append(f"{place} holds something else, with the digest {digest[:12]}")
    raise BadInputError(
        f"The input {wanted.name} was not found: {'; '.join(faults)}. Bring {wanted.source.path} here, "
        "and say where it is with --map OLD=NEW. Nothing was adopted."
    )
