"""What the Trainer hook refuses with one rank, in an arm that is written for more. test_in_process.py runs it."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers
from support.bench import Bench
from support.hf_trainers import Model, Scored, Steps, build
from torch.utils.data import DataLoader, IterableDataset

from trainonce.errors import ContractError
from trainonce.hooks.hf import sameness
from trainonce.hooks.hf.sameness import Sharding


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": x, "labels": x.sum()} for x in torch.randn(100, 3))


class OwnOrder(Scored):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SubsetRandomSampler(range(24))


class OwnLoader(Scored):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)


class OwnStep(Scored):
    def training_step(self, *arguments):
        return super().training_step(*arguments)


class OwnLoss(Scored):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"]


class Generating(Scored):
    _buffered_inputs, _step = None, 0


class Contrastive(Model):
    def forward(self, x, labels):
        return torch.distributed.all_gather([x], x)


def job(tmp_path, options=(), attributes=(), written_for=2):
    def script(output):
        trainer = build(output, steps, **dict(options))
        vars(trainer).update(attributes)
        trainer.train()
        return trainer

    steps = Steps()
    try:
        return Bench(tmp_path).job(script, written_for=written_for)
    except ContractError as error:
        assert steps.seen == []
        return str(error)


COUNTS_TOKENS = {"model_accepts_loss_kwargs": True}


@pytest.mark.parametrize(
    ("options", "attributes", "why"),
    [
        ({}, {"train_dataset": Stream()}, "an iterable dataset"),
        ({"kind": OwnOrder}, {}, "the order of SubsetRandomSampler"),
        ({"kind": OwnLoader}, {}, "makes its batches by itself"),
        ({"accelerator_config": {"split_batches": True}}, {}, "accelerator_config"),
        ({"kind": OwnStep}, {}, "OwnStep has a training_step"),
        ({"kind": OwnLoss}, COUNTS_TOKENS, "OwnLoss has a compute_loss"),
        ({"average_tokens_across_devices": False}, COUNTS_TOKENS, "average_tokens_across_devices"),
        ({}, {"model": Contrastive()}, "Contrastive gathers"),
        ({"kind": Generating}, {}, "generates its own samples"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({}, {"is_fsdp_enabled": True}, "FSDP"),
        ({"per_device_train_batch_size": 5}, {}, "24 samples leave 4"),
        ({"per_device_train_batch_size": 7, "dataloader_drop_last": True}, {}, "an update of 0 with 2 and of 7 with 1"),
    ],
)
def test_what_would_not_train_alike_is_refused_before_any_update(tmp_path, options, attributes, why):
    refusal = job(tmp_path, options, attributes)
    assert refusal.startswith("The number of ranks cannot change from 2 to 1: ")
    assert why in refusal


def test_none_of_that_matters_with_the_written_number(tmp_path):
    assert job(tmp_path, {"kind": OwnOrder, "per_device_train_batch_size": 5}, written_for=1).state.global_step == 12


def test_a_loss_that_the_trainer_averages_may_be_the_scripts_own_and_its_ending_has_its_own_settings(tmp_path):
    trainer = job(tmp_path, {"kind": OwnLoss})
    assert (trainer.state.epoch, trainer.args.gradient_accumulation_steps) == (4, 1)


def test_the_end_of_an_epoch_does_not_matter_to_a_run_that_ends_before_it(tmp_path):
    assert job(tmp_path, {"per_device_train_batch_size": 5, "max_steps": 2}).state.global_step == 2


def test_a_smaller_micro_batch_is_refused_for_a_mean_of_means(tmp_path):
    trainer = build(tmp_path)
    trainer.callback_handler.train_dataloader, trainer.state.max_steps = trainer.get_train_dataloader(), 12
    assert "4 samples in place of 8" in sameness.difference(trainer, Sharding(1, 8, 1), Sharding(2, 4, 1))


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_verdict_on_an_epoch_is_that_of_going_through_all_of_it(monkeypatch, drop_last):
    from accelerate.data_loader import prepare_data_loader

    def epoch(samples, layout):
        whole = DataLoader(range(samples), layout.micro, drop_last=drop_last)
        loaders = [prepare_data_loader(whole, None, layout.ranks, rank) for rank in range(layout.ranks)]
        steps = [sorted(itertools.chain(*each)) for each in zip(*(one.batch_sampler for one in loaders), strict=True)]
        starts = range(0, len(steps), layout.accumulation)
        return loaders[0], [sorted(itertools.chain(*steps[at : at + layout.accumulation])) for at in starts]

    for check in ("_of_the_loader", "_of_the_loss"):
        monkeypatch.setattr(sameness, check, lambda *_: None)
    monkeypatch.setattr(sameness, "_is_a_mean_over_all_tokens", lambda *_: True)
    transformers.TrainingArguments("unused", use_cpu=True, report_to="none")  # it sets up Accelerate's state
    layouts, verdicts = (
        [Sharding(1, 2, 6), Sharding(2, 2, 3), Sharding(3, 2, 2), Sharding(4, 1, 3), Sharding(2, 3, 2)],
        set(),
    )
    for samples, (one, other) in itertools.product([*range(7, 12), *range(36, 49)], itertools.combinations(layouts, 2)):
        (_, then), (loader, now) = epoch(samples, one), epoch(samples, other)
        trainer = SimpleNamespace(callback_handler=SimpleNamespace(train_dataloader=loader))
        trainer.state = SimpleNamespace(max_steps=100)
        assert (sameness.difference(trainer, one, other) is None) == (then == now), (samples, one, other)
        verdicts.add(then == now)
    assert verdicts == {False, True}
