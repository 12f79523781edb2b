"""The `Station` that works straight on this host's database. What only some calls need is imported by those."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from orchestrator.model.records import State
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import CampaignBody, CleanBody, ExportBody
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.station import Sight
from orchestrator.schemas.transfers import (
    Aspirant,
    Elsewhere,
    FilePart,
    Grounds,
    Shipment,
    ShippedFile,
    Sources,
)
from orchestrator.schemas.views import Exported, Freed
from orchestrator.sdk.fleet.mirror import Mirror, ThisMachine
from orchestrator.sdk.ssh.wire import ACTOR
from orchestrator.service.context import Context, open_context
from orchestrator.service.reports import sight
from orchestrator.service.reports.viewer import LocalViewer
from orchestrator.service.settings import InstallationSettings
from trainonce.errors import TrainonceError
from trainonce.hashing import files_under, hash_files
from trainonce.storage import Storage

PICKUP = "pickup"  # below a root's own folder: exports that wait to be fetched
_OF_A_MOVE = (
    *("whereabouts", "waiting", "prospectus", "foresee", "pack_ahead", "depart", "arrive"),
    *("turn_away", "take_back", "note_arrival"),
)
_OF_A_VIEW = (
    *("overview_share", "statistics_share", "lineup_share", "figures", "summaries", "tracings", "news", "likeness"),
)


class LocalStation(ThisMachine):
    def __init__(
        self, settings: InstallationSettings, actor: str, ask_elsewhere: Callable[[list[Aspirant]], Elsewhere]
    ) -> None:
        self._settings, self._actor, self._ask_elsewhere = settings, actor, ask_elsewhere
        self._opened: Context | None = None
        self._opening = threading.Lock()

    def __getattr__(self, method: str) -> Any:
        """The methods of a `Service`, and the use cases of a move."""
        if method in _OF_A_MOVE:
            from orchestrator.service import transit

            return partial(getattr(transit, method), self._context)
        if method in _OF_A_VIEW:
            from orchestrator.service.reports import shares

            return partial(getattr(shares, method), self._context)
        if hasattr(LocalViewer, method):
            return getattr(LocalViewer(self._context), method)
        from orchestrator.service.service import Service

        return getattr(Service(self._context), method)

    @property
    def _context(self) -> Context:
        with self._opening:
            if self._opened is None:
                self._opened = replace(open_context(self._settings, self._actor), ask_elsewhere=self._ask_elsewhere)
            return replace(self._opened, actor=actor) if (actor := ACTOR.get()) else self._opened

    def close(self) -> None:
        if self._opened:
            self._opened.database.close()

    def look(self, names: Sequence[str], which: Selection, results_up_to: int) -> Sight:
        seen = sight.look(self._context, names, which, results_up_to)
        for arm in (each for each in seen.arms if each.state is State.HANDED_OFF and not each.archived):
            with suppress(TrainonceError, OSError):  # its reason says so
                arm.moving_to = (found := self.whereabouts(arm.campaign, arm.name)) and found.to
        return seen

    def twins(self, aspirants: Sequence[Aspirant]) -> dict[str, str]:
        from orchestrator.service.submit.elsewhere import twins

        return twins(self._context, aspirants)

    def grounds(self, root: str, caller: str, paths: dict[str, str]) -> Grounds:
        from orchestrator.service.sent_files import grounds

        return grounds(self._context, root, caller, paths)

    def clean_abandoned(self, root: str, body: CleanBody) -> list[Freed]:
        from orchestrator.service.sent_files import clean_abandoned

        return clean_abandoned(self._context, root, body)

    def sources(self, campaign: str, arm: str) -> Sources:
        from orchestrator.service.sent_files import sources

        return sources(self._context, campaign, arm)

    def lacking_files(self, folder: str, shipment: Shipment) -> list[FilePart]:
        from orchestrator.service.sent_files import require_unused

        if replaced := Mirror(Path(folder)).replaced_inputs(shipment):
            self.tick()
            require_unused(self._context, replaced)
        return super().lacking_files(folder, shipment)

    def settle_files(self, folder: str, shipment: Shipment) -> None:
        Mirror(Path(folder)).settle(shipment)

    def export_for_pickup(self, body: ExportBody, homes: dict[str, str]) -> list[tuple[Exported, Shipment]]:
        from orchestrator.service.artifacts import export

        self.remove_pickup(body.out)
        Path(body.out).mkdir(mode=0o700, parents=True)
        exported = export(self._context, body, homes)
        return [(each, _all_in(Path(body.out, each.campaign, each.name), each.files)) for each in exported]

    def remove_pickup(self, folder: str) -> None:
        assert Path(folder).parent.name == PICKUP
        Storage().remove(Path(folder))

    def inbox(self, arm_id: str, root: str) -> str:
        from orchestrator.service.transit import inbox

        return str(inbox(root, arm_id))

    def clear_inbox(self, arm_id: str, root: str) -> None:
        from orchestrator.handoff.receive.arrival import RECEIPT

        Mirror(Path(self.inbox(arm_id, root))).remove(spare=RECEIPT)

    def examine(
        self, body: CampaignBody, probe_within: float | None, progress: Progress = unwatched
    ) -> list[dict[str, Any]]:
        from orchestrator.doctor.examination import examine

        file, folder = Path(body.file) if body.spec else None, Path(body.set_dir or body.base_dir)
        found = examine(self._settings, file, body.set, probe_within, progress, folder, body.arms, body.cluster)
        return [each.model_dump(mode="json") for each in found]

    def run(self, arguments: Sequence[str], progress: Progress = unwatched) -> int:
        """A verb of the command line. Each line that it prints is a step, after the number of its stream.

        When the caller has gone, the verb is told so as by a terminal that closes.
        """
        command, pipe = [sys.executable, "-P", "-u", "-m", "orchestrator.cli", *arguments], subprocess.PIPE
        lines: SimpleQueue[str | None] = SimpleQueue()

        def pass_on(number: int, stream: Iterable[bytes]) -> None:
            for line in stream:
                lines.put(f"{number}{line.decode(errors='replace')}")
            lines.put(None)

        with subprocess.Popen(
            command, stdout=pipe, stderr=pipe, env={**os.environ, "TRAINONCE_CLUSTER": "local"}
        ) as verb:
            try:
                for number, stream in enumerate((verb.stdout, verb.stderr), 1):
                    threading.Thread(target=pass_on, args=(number, stream), daemon=True).start()
                open_streams = 2
                while open_streams:
                    try:
                        line = lines.get(timeout=1)
                    except Empty:
                        line = "1"  # nothing, to learn whether the caller is still there
                    open_streams -= line is None
                    progress(line or "1", 0, 0)
            except BaseException:
                verb.send_signal(signal.SIGHUP)
                verb.wait()
                raise
        return verb.returncode


def _all_in(folder: Path, known: dict[str, str]) -> Shipment:
    others = [name for name in files_under(folder) if name not in known]
    digests = {**known, **dict(zip(others, hash_files([folder / name for name in others]), strict=True))}
    files = {name: ShippedFile(digest=digest, size=(folder / name).stat().st_size) for name, digest in digests.items()}
    return Shipment(folder=str(folder), files=files)
