"""Counts a loop's updates, tells the chunk of them, and hands it this rank's part of each save.

An update is a step of an optimizer that follows a backward pass. So ZeRO's steps for each group count once.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainonce import link, protocol, versions
from trainonce.channel import Channel
from trainonce.errors import ContractError, TrainonceError
from trainonce.hooks import briefing
from trainonce.hooks.briefing import Briefing, place, program, tell
from trainonce.hooks.observer.files import Holds, SeenSave, Spell, is_data, key_of
from trainonce.hooks.observer.flags import FLAG_VARIABLE
from trainonce.hooks.observer.resuming import LoaderPass, Resumption, batch_of, fingerprint, this_job
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.session import Losses
from trainonce.patches import stacks
from trainonce.saving import kept

_WARM_UP = 30  # updates that a script may make before it loads its checkpoint
_IDLE_LEADER = 20  # updates by others, after which an optimizer's rate is no longer the one that is reported
_LOOK_FOR_LIFE = 10.0


class Observer:
    def __init__(self, brief: Briefing) -> None:
        self.brief = brief
        self.update = 0
        self.spell = Spell(0)
        self.resumption = Resumption(brief)
        self.optimizers: list[weakref.ref[Any]] = []
        self.standing_in = False  # for a hook
        self.muted = False  # by a hook, or for good
        self.can_save = False  # at any update, through a framework
        self.save_wanted = self.at_its_end = False
        self.updates_begun = 0
        self.last_pass: LoaderPass | None = None
        self._channel: Channel | None = None
        self._staging: Path | None = None
        self._rank, self._size = 0, 1
        self._lock = threading.RLock()
        self._spells: deque[Spell] = deque(maxlen=8)
        self._handed_in: deque[int] = deque(maxlen=8)
        self._announced = -1
        self._saves_in_full = bool(brief.note and brief.note.full)
        self._training_pass: LoaderPass | None = None
        self._passed: LoaderPass | None = None  # since the last update
        self._backwards = self._unfollowed = self._offset = 0
        self._state_taken_at = 0
        self._has_stepped = self._new_pass = False
        self._loss: Any = None
        self._losses = Losses()
        self._in_flight: deque[tuple[int, Any, Any]] = deque()
        self._leader: tuple[int, int] = (0, -_IDLE_LEADER)  # an optimizer's id, and its last update

    @property
    def active(self) -> bool:
        hooked = self.brief.hooked and not self.standing_in
        return not (self.muted or hooked or link.is_connected() or "trainonce.run" in sys.modules)

    @property
    def follows(self) -> bool:
        return self._staging is not None and self.active

    @property
    def resumes(self) -> bool:
        return self.brief.told or self.standing_in or FLAG_VARIABLE in os.environ

    @property
    def between_updates(self) -> bool:
        return not self._backwards

    # Updates

    def before_backward(self, loss: Any, value: Any) -> None:
        """`value` is the loss as the script knows it, before any scaling."""
        if self._channel is None:
            self._join()
        if self.follows:
            self._close_spell(loss)
            if not self._backwards and self.resumption.wants_batches and self._rank == 0:
                self.resumption.see_batch(loss)
        self.updates_begun += not self._backwards
        self._backwards += 1
        if self._rank == 0 and value is not None:
            self._loss = value if self._loss is None else self._loss.float() + value.to(self._loss.device)

    def after_step(self, optimizer: Any) -> None:
        """With None, for an update that a gradient scaler has skipped."""
        if not self._backwards:
            return
        loss, self._loss, self._backwards = self._loss, None, 0
        if not self.follows:
            self._unfollowed += 1
            return
        self._close_spell(None)
        self.update += 1
        link.progress.update = self.update + self._offset
        if not self.spell.busy:
            self._spells.append(self.spell)
            self.spell = Spell(self.update)
            if self._size > 1:  # another rank may save, which this one learns an update later
                self.spell.facts["randomness"] = Randomness()
        metrics = self._metrics(optimizer, loss) if self._rank == 0 and self.brief.follows else {}
        planned = self._is_planned(metrics.get("lr"))
        reply = self._ask(protocol.Stepped(self._rank, self.update, metrics, self.can_save, self.spell.update, planned))
        wanted = protocol.Wanted(**reply)
        self.save_wanted, self.at_its_end = self.save_wanted or wanted.save, wanted.last
        if wanted.part_of is not None:
            spell = next((each for each in self._spells if each.update == wanted.part_of), Spell(wanted.part_of))
            self._hand_in(spell, self._examine(spell))

    def before_pass(self, loader: Any) -> None:
        self.resumption.before_pass(loader)
        self.last_pass = LoaderPass(loader)
        if self._training_pass is None or self._training_pass.data == self.last_pass.data:
            self._passed = self.last_pass

    def _metrics(self, optimizer: Any, loss: Any) -> protocol.Metrics:
        """Of the first optimizer alone, where several take turns. Nothing waits for a GPU."""
        self._report_losses(wait=False)
        leader, last = self._leader
        if optimizer is not None and id(optimizer) != leader and self.update - last < _IDLE_LEADER:
            return {}
        rate: Any = None
        if optimizer is not None:
            self._leader, rate = (id(optimizer), self.update), optimizer.param_groups[0].get("lr")
        metrics = {"lr": float(rate)} if _is_at_hand(rate) else {}
        if loss is not None and loss.is_cuda:
            copy, copied = loss.to("cpu", non_blocking=True), sys.modules["torch"].cuda.Event()
            copied.record(sys.modules["torch"].cuda.current_stream(loss.device))
            self._in_flight.append((self.update, copy, copied))
        elif loss is not None and loss.is_cpu:
            metrics["loss"] = float(loss)
        return self._losses.on_the_wire(metrics)

    def _is_planned(self, rate: Any) -> bool:
        """Schedules jump between epochs. Across a resume, only what the job before was about to use is known to be."""
        first, new_pass, self._has_stepped, self._new_pass = not self._has_stepped, self._new_pass, True, False
        return rate in self.resumption.facts.get("rates", ()) if first else new_pass

    def _rates(self) -> list[float]:
        rates = (group.get("lr") for optimizer in self._live_optimizers() for group in optimizer.param_groups[:1])
        return [float(rate) for rate in rates if _is_at_hand(rate)]

    def _report_losses(self, *, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0][2].query()):
            update, loss, copied = self._in_flight.popleft()
            copied.synchronize()
            self._ask(protocol.ReportMetrics(0, update, self._losses.on_the_wire({"loss": float(loss)})))

    def _join(self, *, at_last: bool = False) -> None:
        brief, note, optimizers = self.brief, self.brief.note, self._live_optimizers()
        self._rank, self._size = place()
        resumed = not (brief.checkpoint and brief.follows) or self.resumption.has_happened(optimizers)
        if not optimizers or not (resumed or at_last or self._unfollowed >= _WARM_UP or self._rank):
            return
        self._channel, self.resumption.over = briefing.connect(), True
        stacks.offer()
        threading.Thread(target=self._show_life, name="trainonce-life", daemon=True).start()
        expected = note is None or (note.stage == 1 and note.program in ("", program()))
        stage = note.stage if note and resumed else 0
        call = protocol.Observe(self._rank, self._size, resumed, expected, stage, self.resumes, versions.loaded())
        reply = protocol.Observing(**self._ask(call) or {"staging": None, "update": 0})
        self._staging = Path(reply.staging) if reply.staging else None
        self.update = reply.update if brief.follows else 0
        self._offset = 0 if brief.follows else self.resumption.facts.get("count", 0)
        if self.follows and (brief.follows or self._offset or not brief.checkpoint):
            link.progress.resumed_from = link.progress.update = self.update + self._offset
        self.spell = Spell(self.update)

    def _live_optimizers(self) -> list[Any]:
        return [optimizer for each in self.optimizers if (optimizer := each()) is not None]

    def _show_life(self) -> None:
        """A long evaluation is no hang. Its code moves on, while one that waits for a lost rank stays where it is."""
        before, main = None, threading.main_thread().ident or 0
        while self.active:
            update = self.update
            time.sleep(_LOOK_FOR_LIFE)
            frame, now = sys._current_frames().get(main), []
            while frame is not None:
                now.append((frame.f_code, frame.f_lasti))
                frame = frame.f_back
            if now != before and update == self.update:
                briefing.ask(protocol.LaterUpdate(self._rank))
            before = now

    # Saves

    def note_state_taken(self) -> None:
        self.spell.state_taken, self._state_taken_at = True, self.update

    def before_write(self, path: Any, kind: Holds) -> None:
        spell = self.spell
        if self._channel is None and Holds.OPTIMIZER in kind and self._unfollowed:
            self._join(at_last=True)  # before it writes over the checkpoint that it did not load
        if threading.current_thread() is not threading.main_thread():
            spell.update = spell.update if spell.busy or not kind & Holds.OPTIMIZER else self._state_taken_at
        elif self.follows and kind != Holds.TENSORS:
            spell.facts.update(randomness=Randomness(), saver=True)
        if self.follows and Holds.OPTIMIZER in kind:
            self.announce(spell, path)
        elif self.follows:
            self.before_open(path)

    def announce(self, spell: Spell, path: Any) -> None:
        """A save begins."""
        fresh, self._announced = spell.update != self._announced, spell.update
        self.before_open(path)
        if fresh:
            self._ask(protocol.Writing(self._rank, spell.update))

    def before_open(self, path: Any) -> None:
        """With no earlier copy to compare, only this note tells the next job which files may be cut off."""
        brief, spell = self.brief, self.spell
        if path is None or spell.update != self._announced or self._handed_in or brief.checkpoint or not brief.follows:
            return
        names = [brief.places.name_of(each) for each in (*spell.paths, os.fsdecode(path))]
        spell.first_names.update(name for name in names if is_data(name) or name == names[-1])
        kept.note_first_save(Path(brief.output), self._rank, spell.first_names)

    def after_write(self) -> None:
        """An evaluation may follow, and the job may end in it."""
        spell = self.spell
        if (
            self.follows
            and self.brief.follows
            and spell.by_size
            and threading.current_thread() is threading.main_thread()
        ):
            with self._lock:
                if (save := self._examine(spell)).whole:
                    self._hand_in(spell, save, final=False)

    def close_spell(self) -> None:
        """For a framework's save, after which nothing more is written."""
        self._close_spell(None)

    def leave(self) -> None:
        """At the end of the process. After an error, a save of several files may lack some."""
        failed = hasattr(sys, "last_value")
        if self.active and self._channel is None and self._unfollowed and not failed:
            self._join(at_last=True)
        if self.follows and not failed:
            self._report_losses(wait=True)
            self._note_what_follows(self.spell, None)
            self._hand_in(self.spell, self._examine(self.spell), leaving=True)

    def _close_spell(self, loss: Any) -> None:
        spell, passed = self.spell, self._passed
        written = bool(spell.paths) and not spell.busy and spell.update not in self._handed_in
        if written or (self._size > 1 and not self._backwards):
            self._note_what_follows(spell, passed)
        if passed:
            self._training_pass, self._passed, self._new_pass = passed, None, True
        if written and (save := self._examine(spell)).primary:
            if loss is not None and self._rank == 0 and (first := self.resumption.first_batch):
                spell.facts["next_is_first"] = not batch_of(loss).isdisjoint(first)
            self._report_losses(wait=True)
            self._hand_in(spell, save)

    def _note_what_follows(self, spell: Spell, passed: LoaderPass | None) -> None:
        loader = self._training_pass.loader() if self._training_pass else None
        if passed:
            spell.facts.update({"pass": passed, "passed": True})
            if not spell.facts.get("saver"):
                spell.facts["randomness"] = passed.randomness
        elif loader is not None and "pass" not in spell.facts:
            spell.facts["pass"] = LoaderPass(loader)

    def _examine(self, spell: Spell) -> SeenSave:
        return spell.examine(self.brief, saves_in_full=self._saves_in_full)

    def _hand_in(self, spell: Spell, save: SeenSave, *, final: bool = True, leaving: bool = False) -> None:
        if spell.update in self._handed_in or self._staging is None:
            return
        if final:
            self._handed_in.append(spell.update)
        note, keys, names = None, [], []
        if save.primary:
            self.announce(spell, None)
            self._saves_in_full |= save.full
            note = asdict(kept.SaveNote(save.primary, save.full, spell.asked, program()))
            self._notice_a_job_id(save.primary)
        if not self.brief.follows:
            keys = [key_of(path) for path, kind in save.files.values() if kind]
        elif save.primary or self._size > 1:
            try:
                spell.stage(save, self._staging / f"update-{spell.update}")
            except OSError as error:
                tell(f"The save after update {spell.update} could not be kept: {error}.")
                return
            names = sorted(save.files)
        age = time.monotonic() - spell.written_at if spell.paths else 1e9
        facts = self._facts(spell, save) if save.primary or self._size > 1 else {}
        self._ask(protocol.Wrote(self._rank, spell.update, names, note, keys, facts, age, final, save.whole, leaving))

    def _facts(self, spell: Spell, save: SeenSave) -> dict[str, Any]:
        facts = {"randomness": Randomness(), **spell.facts}
        return {
            **{name: fact.plain() if hasattr(fact, "plain") else fact for name, fact in facts.items()},
            "program": program(),
            "job": this_job(),
            "count": spell.update + self._offset,
            "has_its_own": any(Holds.RANDOMNESS in kind for _, kind in save.files.values()),
            "weights": fingerprint(self._live_optimizers()) if spell.update == self.update else None,
            "rates": self._rates() if spell.update == self.update else [],
            "first_batch": self.resumption.first_batch,
        }

    def _notice_a_job_id(self, name: str) -> None:
        job = os.environ.get("SLURM_JOB_ID", "")
        if len(job) > 3 and job in name and not self.resumes:
            tell(
                f"The script saves in {name.partition('/')[2]}, which has the job's id in it, so the next job will "
                "look elsewhere. Use $TRAINONCE_RUN_ID there, or pass it {{checkpoint}} in `resume_args`."
            )

    def _ask(self, call: protocol.RankCall | protocol.ObserverCall) -> dict[str, Any]:
        """Whatever makes the chunk refuse also makes it end this process."""
        assert self._channel is not None
        with self._lock:
            try:
                return protocol.call(self._channel, call)
            except ContractError as error:
                sys.exit(f"trainonce: {error}")
            except TrainonceError:
                self.muted = True
                return {}

    def forget_in_a_fork(self) -> None:
        if self._channel is not None:
            self.muted = True

    def give_up(self) -> None:
        """The chunk then expects no more of this process."""
        self.muted = True
        if self._channel is not None:
            self._channel.close()


def _is_at_hand(rate: Any) -> bool:
    """Reading one that lies on a GPU would wait for it."""
    return isinstance(rate, (int, float)) or bool(getattr(rate, "is_cpu", False))
