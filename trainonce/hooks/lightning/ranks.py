"""A `fit` on another number of ranks than the arm began with. It makes the updates that those would have made."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainonce.hooks import randomness
from trainonce.hooks.lightning import needs, sameness, terms
from trainonce.hooks.lightning.dealing import Deal, Dealer, Layout
from trainonce.hooks.lightning.sameness import DDP, SINGLE
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.session import LIGHTNING_NAME, Session
from trainonce.hooks.wrapping import Call, wrapped

SEED = "PL_GLOBAL_SEED"
_CHOSEN = "_trainonce_chose_the_strategy"
_COUNTS = ("ready", "started", "processed", "completed")


def is_a_change(session: Session, saved: dict[str, Any]) -> bool:
    others = {session.saved_by, session.written_for} != {session.world_size}
    return (session.may_change and others) or bool(saved.get("first"))


def note_the_choice(call: functools.partial[Any]) -> Any:
    """Left to itself, Lightning chooses by the number of devices. Later it cannot tell that the script did not."""
    setattr(call.args[0], _CHOSEN, True)
    return call()


class OtherRanks:
    def __init__(self, trainer: Any, session: Session, saved: dict[str, Any]) -> None:
        self._trainer, self._session = trainer, session
        self._loop, self._epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._first = Layout(*saved["first"]) if saved.get("first") else None
        self._inside_an_epoch = saved.get("inside_an_epoch")
        self._accumulation = self._accumulation_before = trainer.accumulate_grad_batches  # the script's own
        self._is_distributed = type(trainer.strategy).__name__ == DDP
        self._strategy_before = session.sealed_term("strategy")
        self._seeds = saved.get("seeds", set())
        self._limit, self._interval = trainer.limit_train_batches, trainer.val_check_interval
        self._loader: Any = None
        self._deal: Deal | None = None  # stays None if the ranks are the first ones again
        self._validate_every: int | None = None  # of the first ranks' batches
        self._shuffles_by_chance = False
        if lacking := needs.missing_for_other_ranks(trainer):
            session.refuse_change(f"this release of Lightning has no {lacking}")
        self._refuse(sameness.of_the_trainer(trainer))
        if session.checkpoint and not saved:
            self._refuse_a_start_from_elsewhere()

    @property
    def first(self) -> tuple[Any, ...] | None:
        """For the checkpoint."""
        return tuple(self._deal.first) if self._deal else None

    def seed_as_the_first(self, before_the_set_up: Randomness) -> None:
        """For a start from zero. DDP seeds its generators again when it sets up, and a single device does not."""
        if self._session.checkpoint:
            return
        began_distributed = self._would_be_distributed(self._session.written_for)
        if self._is_distributed and not began_distributed:
            randomness.restore(before_the_set_up.plain())
        elif began_distributed and not self._is_distributed:
            sys.modules[type(self._trainer.strategy).__module__.rpartition(".")[0] + ".ddp"].reset_seed()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(wrapped(self._loop, "setup_data", self._set_up_data))
            stack.enter_context(wrapped(self._trainer._data_connector, "_prepare_dataloader", self._prepare))
            stack.enter_context(wrapped(self._epochs, "_should_check_val_fx", self._should_validate))
            stack.enter_context(wrapped(self._epochs, "advance", self._advance))
            try:
                yield
            finally:
                self._trainer.accumulate_grad_batches = self._accumulation

    def check(self) -> None:
        """Once all is loaded, and before the first update."""
        trainer, session, deal = self._trainer, self._session, self._deal
        if session.checkpoint is None and trainer.global_step:
            self._refuse_a_start_from_elsewhere()
        if deal:
            self._refuse(sameness.of_the_steps(trainer, deal.first, deal.now))
            self._refuse(sameness.of_the_loss(trainer, self._loader, deal.first, deal.now))
            if deal.first.micro != deal.now.micro:
                session.compared("the loss of a batch with the mean of its parts")
        if session.checkpoint:
            self._count_anew()
            self._refuse(sameness.of_the_state(trainer, session.checkpoint / LIGHTNING_NAME))
            trainer.strategy.barrier()  # every rank has compared its copy
            strategy = {"strategy": self._strategy_before} if self._strategy_before in (DDP, SINGLE) else {}
            session.compared("every parameter and moment on every rank with the checkpoint's", strategy)
        if session.rank == 0:
            session.declare(terms.of_arguments(trainer))

    def weigh(self, loss: Any) -> Any:
        weight = self._deal.weight(self._session.rank, self._epochs.batch_idx) if self._deal else 1.0
        return loss if weight == 1 else loss * weight

    # The batches

    def _set_up_data(self, call: Call) -> None:
        trainer = self._trainer
        if self._loop._combined_loader is not None:
            call()
            return
        self._limit, self._interval = trainer.limit_train_batches, trainer.val_check_interval
        try:
            call()
        finally:
            trainer.limit_train_batches, trainer.val_check_interval = self._limit, self._interval

    def _prepare(self, call: functools.partial[Any]) -> Any:
        trainer, loader = self._trainer, call.args[0]
        if call.keywords.get("mode") != "train":
            return call()
        if self._loader is not None:
            self._refuse("there are several training loaders")
        self._loader = loader
        self._refuse(sameness.of_the_loader(loader))
        first, now = self._layouts(loader.batch_sampler.batch_size)
        trainer.accumulate_grad_batches = now.accumulation
        if first == now:
            return call()
        self._deal = deal = Deal(first, now, len(loader.dataset), self._batches(first, loader))
        if not deal.fits:
            self._refuse(f"an epoch's last update cannot be cut into micro-batches of {now.micro} that weigh the same")
        if getattr(trainer, "_val_check_time_interval", None) is None:
            by_count = isinstance(self._interval, int)
            self._validate_every = self._interval if by_count else max(1, int(deal.batches * self._interval))
        trainer.limit_train_batches = trainer.val_check_interval = 1.0  # both count the first ranks' batches
        sampler, dealt = self._sampler(first, loader), copy.copy(loader)
        dealer = Dealer(deal, self._session.rank, sampler, self._agree_on_the_order)
        vars(dealt).update(sampler=sampler, batch_sampler=dealer, batch_size=now.micro, _iterator=None)
        return dealt

    def _layouts(self, micro: int) -> tuple[Layout, Layout]:
        session = self._session
        fit = session.fit(micro, self._accumulation)
        ranks, self._accumulation_before = fit.global_batch // (micro * self._accumulation), fit.accumulation_before
        known = [self._first] if self._first else []
        if session.checkpoint:
            self._accumulation_before = session.sealed_term("accumulation") or fit.accumulation_before
            before = fit.ranks_before, fit.micro_before, fit.accumulation_before
            known.append(Layout(*before, self._strategy_before == DDP or fit.ranks_before > 1))
        known.append(Layout(ranks, micro, self._accumulation, self._would_be_distributed(ranks)))
        first = next(each for each in known if each.global_batch == fit.global_batch)
        return first, Layout(session.world_size, fit.micro, fit.accumulation, self._is_distributed)

    def _would_be_distributed(self, ranks: int) -> bool:
        return ranks > 1 or (self._is_distributed and not hasattr(self._trainer._accelerator_connector, _CHOSEN))

    def _batches(self, first: Layout, loader: Any) -> int:
        share, limit = -(-len(loader.dataset) // first.ranks), self._limit
        batches = share // first.micro if loader.batch_sampler.drop_last else -(-share // first.micro)
        if first.accumulation != self._accumulation and int in map(type, (limit, self._interval)):
            self._refuse(
                "the script's accumulation is another, so limit_train_batches or val_check_interval is unclear"
            )
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if not batches:
            self._refuse(f"with {first.ranks}, an epoch has no batch")
        return batches

    def _sampler(self, first: Layout, loader: Any) -> Any:
        """It gives the whole epoch, in the order of the first ranks."""
        data, own = sys.modules["torch"].utils.data, loader.batch_sampler.sampler
        if first.distributed:  # which shuffles whatever the loader says
            seed = os.environ.get(SEED)
            if len({seed, self._trainer.strategy.broadcast(seed), *self._seeds} - {None}) > 1:
                self._refuse("the ranks give seed_everything different seeds, so each shuffles the data in its own way")
            return data.DistributedSampler(loader.dataset, 1, 0, seed=int(seed or 0))
        self._shuffles_by_chance = isinstance(own, data.RandomSampler)
        if self._shuffles_by_chance and own.generator is not None:
            self._refuse("on one device the loader's own generator shuffles, and its draws follow the batches")
        return own

    def _agree_on_the_order(self) -> None:
        if self._shuffles_by_chance:
            torch = sys.modules["torch"]
            torch.set_rng_state(self._trainer.strategy.broadcast(torch.get_rng_state()))

    def _advance(self, call: Call) -> None:
        """One device draws each epoch's order from torch's own generator, which must get there by the same draws."""
        trainer, torch = self._trainer, sys.modules["torch"]
        if not (self._deal and self._shuffles_by_chance and self._epochs.batch_progress.current.ready):
            call()
            return
        state = torch.get_rng_state()
        call()
        last_epoch = (terms.total(trainer) or sys.maxsize) <= (trainer.current_epoch + 1) * self._deal.updates
        if not (last_epoch or torch.equal(state, torch.get_rng_state())):
            self._refuse(
                "on one device the shuffle comes from torch's generator on the CPU, and each batch draws from that "
                "too, so later epochs would get another order. An arm that begins with strategy='ddp' can change"
            )

    # Lightning's counts of batches

    def _should_validate(self, call: Call) -> Any:
        """After each update in which the first ranks would have."""
        trainer, deal, done = self._trainer, self._deal, self._epochs.batch_progress.current.ready
        if deal and self._validate_every:
            update, rest = divmod(done - 1, deal.now.accumulation)
            earlier = trainer.current_epoch * deal.batches if trainer.check_val_every_n_epoch is None else 0
            due = any((earlier + batch + 1) % self._validate_every == 0 for batch in deal.batches_of(update))
            ends = rest + 1 == deal.now.accumulation or done == deal.length
            trainer.val_check_batch = 1 if due and ends else sys.maxsize
        return call()

    def _count_anew(self) -> None:
        """The checkpoint counts the batches of the ranks that saved it."""
        trainer, progress, length = self._trainer, self._epochs.batch_progress, self._loop.max_batches
        inside = progress.current.completed // self._accumulation_before * trainer.accumulate_grad_batches
        current, earlier = (
            (inside, trainer.current_epoch) if self._inside_an_epoch else (length, trainer.current_epoch - 1)
        )
        vars(progress.current).update(dict.fromkeys(_COUNTS, current))
        vars(progress.total).update(dict.fromkeys(_COUNTS, earlier * length + current))

    def _refuse_a_start_from_elsewhere(self) -> None:
        why = "the checkpoint is from a run without the hook, and does not say how its batches were made up"
        self._session.refuse_change(why, "A job with the first number must train and save first")

    def _refuse(self, why: str | None) -> None:
        if why:
            self._session.refuse_change(why)
