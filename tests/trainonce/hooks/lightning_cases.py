"""The hook on a real Lightning Trainer, in this process, beside the same script run by itself.

test_in_process.py runs this file on each release of Lightning. Give its path to pytest to run one case.
"""

import csv
import importlib
import os
import random
from pathlib import Path

import numpy
import pytest
import torch
from support.bench import Bench
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainonce.errors import ContractError
from trainonce.hooks.lightning import position

L = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))
ModelCheckpoint = L.callbacks.ModelCheckpoint
STOPS = (1, 3, 4, 5, 6, 10, 11)  # an epoch has 5 updates


class Rows(Dataset):
    """With noise from each of the three generators, as augmentations add."""

    def __init__(self, count):
        self.rows = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * (torch.rand(3) + random.random() + numpy.random.rand())


class Stream(IterableDataset):
    def __iter__(self):
        rows = Rows(20)
        return (rows[index] for index in torch.randperm(20))


class Model(L.LightningModule):
    def __init__(self, schedule=None, scores=None, rate=0.05):
        super().__init__()
        layers = torch.nn.Linear(3, 128), torch.nn.BatchNorm1d(128), torch.nn.Dropout(0.3), torch.nn.Linear(128, 128)
        self.net, self.schedule, self.scores, self.rate = torch.nn.Sequential(*layers), schedule, scores, rate

    def loss(self, batch):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.net(rows).mean(1) - rows.sum(1)).square().mean()

    def training_step(self, batch, _):
        loss = self.loss(batch)
        self.log("train", loss, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, _):
        score = self.loss(batch) if self.scores is None else self.scores[self.current_epoch]
        self.log("val", score, batch_size=4)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer, kinds = torch.optim.AdamW(trained, lr=self.rate), torch.optim.lr_scheduler
        if self.schedule is None:
            return optimizer
        if self.schedule in ("step", "epoch"):
            config = {"scheduler": kinds.ExponentialLR(optimizer, 0.97), "interval": self.schedule}
        elif self.schedule == "warm-up":
            config = {"scheduler": kinds.LambdaLR(optimizer, lambda epoch: 3**epoch / 27)}
        else:
            plateau = kinds.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            config = {"scheduler": plateau, "monitor": self.schedule}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Manual(Model):
    """Two optimizers, as in a GAN."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, _):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[n].parameters(), lr=0.01) for n in (0, 3)]


class Steps(L.Callback):
    """Notes each update, and then does what `at` has for it."""

    def __init__(self, at=()):
        self.seen, self.at = [], dict(at)

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            self.seen.append(trainer.global_step)
            self.at.pop(trainer.global_step, lambda: None)()


def fit(output, *callbacks, kind=Model, model=(), loader=(), data=lambda: Rows(20), more=list, start=None, **options):
    L.seed_everything(0, workers=True)
    loader = {"batch_size": 4, "shuffle": True, **dict(loader)}
    if loader.pop("own_generator", False):
        loader["generator"] = torch.Generator().manual_seed(1)
    rows, module = data(), kind(**dict(model))
    loaders = [DataLoader(each, **loader) for each in rows] if isinstance(rows, list) else DataLoader(rows, **loader)
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_epochs": 3, "default_root_dir": output, "callbacks": [*callbacks, *more()]}
    trainer = L.Trainer(**quiet | usual | options)
    trainer.fit(module, loaders, DataLoader(Rows(8), batch_size=4), ckpt_path=start)
    return trainer


def outcome(trainer):
    weights = {name: each.tolist() for name, each in trainer.lightning_module.state_dict().items()}
    rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
    metrics = {name: float(each) for name, each in trainer.callback_metrics.items()}
    return trainer.global_step, trainer.current_epoch, rates, metrics, weights, torch.rand(1).item()


def files_in(folder):
    """The script's own checkpoints, each with its update."""
    paths = (path for path in Path(folder).rglob("*.ckpt") if path.name != "lightning.ckpt")
    return {str(path.relative_to(folder)): torch.load(path, weights_only=False)["global_step"] for path in paths}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, L.__name__)


@pytest.fixture
def plain(tmp_path):
    return tmp_path / "plain"


def stops(bench, *updates):
    return Steps({update: lambda: bench.stop("time_limit") for update in updates})


def crashes(*updates):
    def crash():
        raise SystemExit(1)

    return Steps(dict.fromkeys(updates, crash))


class Thawing(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer)


def averaging():
    return [L.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=2, device=None)]


EXACT = {
    "thawed after an epoch": {"more": lambda: [Thawing()], "model": {"rate": 0.002}},
    "averaged weights": {"more": averaging, "model": {"schedule": "epoch"}},
    "usual": {},
    "accumulation": {"accumulate_grad_batches": 2, "max_epochs": 4},
    "step schedule": {"model": {"schedule": "step"}, "max_steps": 13, "max_epochs": -1},
    "epoch schedule": {"model": {"schedule": "epoch"}},
    "warm-up by epochs": {"model": {"schedule": "warm-up"}},
    "plateau of validation": {"model": {"schedule": "val"}, "max_epochs": 4},
    "plateau of an epoch's mean": {"model": {"schedule": "train"}, "max_epochs": 4},
    "validation within epochs": {"val_check_interval": 2},
    "validation by steps": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "workers": {"loader": {"num_workers": 2}, "max_epochs": 2},
    "own generator": {"loader": {"own_generator": True}},
    "stream": {"data": Stream, "loader": {"shuffle": False}},
    "two loaders": {"data": lambda: [Rows(20), Rows(8)]},
    "fewer batches": {"limit_train_batches": 4},
    "reloaded": {"reload_dataloaders_every_n_epochs": 1},
    "two optimizers": {"kind": Manual, "max_epochs": 2},
    "half precision": {"model": {"rate": 0.01}, "precision": "bf16-mixed", "gradient_clip_val": 0.5},
}


@pytest.mark.parametrize("options", EXACT.values(), ids=EXACT)
def test_a_fit_that_is_stopped_anywhere_ends_as_an_unbroken_one(bench, plain, options):
    steps, unbroken = stops(bench, *STOPS), Steps()

    result = bench.to_the_end(lambda output: outcome(fit(output, steps, **options)))

    assert result == outcome(fit(plain, unbroken, **options))
    assert (steps.seen, bench.warnings) == (unbroken.seen, [])
    assert (files_in(bench.output), bench.jobs > 3) == (files_in(plain), True)
    assert (bench.account.finished, max(bench.seals())) == (True, result[0])


def best_two(folder):
    return [ModelCheckpoint(folder, monitor="val", save_top_k=2, save_last=True)]


@pytest.mark.parametrize("ending", ["stops", "crashes"])
def test_model_checkpoint_keeps_its_own_best(bench, plain, ending):
    options = {"model": {"scores": [0.5, 0.1, 0.9, 0.4, 0.8]}, "max_epochs": 5}
    steps = stops(bench, 7, 10, 16, 20) if ending == "stops" else crashes(7, 11, 18, 22)

    def script(output, *callbacks):
        trainer = fit(output, *callbacks, *best_two(output / "own"), **options)
        return Path(trainer.checkpoint_callback.best_model_path).relative_to(output), outcome(trainer)

    assert bench.to_the_end(lambda output: script(output, steps), every=8) == script(plain)
    assert files_in(bench.output) == files_in(plain)
    assert len(files_in(plain)) == 3


def test_saves_by_steps_are_neither_lost_nor_made_twice(bench, plain):
    def script(output, *callbacks):
        return outcome(fit(output, *callbacks, ModelCheckpoint(output, every_n_train_steps=3, save_top_k=-1)))

    steps = stops(bench, 3, 4, 9)
    assert bench.to_the_end(lambda output: script(output, steps)) == script(plain)
    assert files_in(bench.output) == files_in(plain)


def test_a_folder_with_a_version_keeps_the_best_and_the_table_of_all_jobs(bench, plain):
    def script(output, *callbacks):
        best, logger = ModelCheckpoint(monitor="val"), L.loggers.CSVLogger(output)
        fit(output, *callbacks, best, logger=logger, log_every_n_steps=1, model={"scores": [0.1, 0.5, 0.9]})
        (table,) = output.rglob("metrics.csv")
        return Path(best.best_model_path).relative_to(output), list(csv.DictReader(table.open()))

    steps = stops(bench, 3, 7)
    assert bench.to_the_end(lambda output: script(output, steps)) == script(plain)


def test_early_stopping_counts_across_jobs_and_ends_the_arm_for_good(bench, plain):
    def script(output, *callbacks):
        patient = L.callbacks.EarlyStopping("val", patience=2)
        return outcome(fit(output, *callbacks, patient, max_epochs=9, model={"scores": [0.5, 0.4] + [0.6] * 7}))

    steps = stops(bench, 8, 15, 17)
    result = bench.to_the_end(lambda output: script(output, steps))

    assert (result, result[0], bench.account.finished) == (script(plain), 20, True)
    assert bench.job(lambda output: script(output, steps)) == result
    assert steps.seen == list(range(1, 21))


def test_until_ends_the_fit_in_mid_epoch_and_a_later_one_goes_on_exactly(bench, plain):
    assert bench.job(lambda output: fit(output).global_step, until=7) == 7
    assert bench.job(lambda output: outcome(fit(output))) == outcome(fit(plain))


def test_each_update_has_its_loss_its_rate_and_what_was_logged(bench):
    bench.job(lambda output: fit(output, model={"schedule": "step"}, logger=L.loggers.CSVLogger(output)))
    assert [each.lr for each in bench.curve.values()] == pytest.approx([0.05 * 0.97**n for n in range(15)])
    assert all(each.loss > 0 for each in bench.curve.values())
    assert [update for update, metrics in bench.metrics.items() if "val" in metrics] == [5, 10, 15]


def test_validation_is_reported_with_no_logger_too(bench):
    bench.job(lambda output: fit(output, model={"scores": [0.5, 0.25, 1.0]}))
    assert {update: each["val"] for update, each in bench.metrics.items() if "val" in each} == {5: 0.5, 10: 0.25, 15: 1}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"accumulate_grad_batches": 2}, "accumulation was 1 and is now 2"),
        ({"loader": {"batch_size": 2}}, "batch was"),
        ({"data": lambda: Rows(24)}, "data_length was"),
        ({"model": {"rate": 0.01}}, "learning_rate was"),
        ({"precision": "bf16-mixed"}, "precision was"),
    ],
)
def test_a_change_of_the_contract_is_refused_before_any_update(bench, change, named):
    bench.job(lambda output: fit(output, stops(bench, 3)))
    with pytest.raises(ContractError, match=named):
        bench.job(lambda output: fit(output, **change))
    assert (bench.account.update, list(bench.seals())) == (3, [3])


def test_a_script_that_resumes_from_its_last_gets_our_checkpoint(bench, plain):
    def script(output, *callbacks):
        return outcome(fit(output, *callbacks, ModelCheckpoint(output, save_last=True), start="last"))

    steps = stops(bench, 7)
    assert bench.to_the_end(lambda output: script(output, steps)) == script(plain)


def test_a_start_from_a_checkpoint_of_elsewhere_is_kept_and_counted_from(bench, plain, tmp_path):
    start = fit(tmp_path / "earlier", max_epochs=1).checkpoint_callback.best_model_path
    steps = stops(bench, 7)

    result = bench.to_the_end(lambda output: outcome(fit(output, steps, start=start)))

    assert (result, max(bench.seals())) == (outcome(fit(plain, start=start)), 10)


def test_a_long_replay_gives_way_to_skipping_and_keeps_the_order(bench, plain, monkeypatch):
    monkeypatch.setattr(position, "LONGEST_REPLAY", 0.0)
    steps, options = stops(bench, 3, 4, 9), {"data": lambda: torch.randn(20, 3)}
    assert bench.to_the_end(lambda output: outcome(fit(output, steps, **options))) == outcome(fit(plain, **options))
    assert "are skipped" in bench.warnings[0]


def test_saves_are_written_in_the_background_unless_a_callback_reads_them(bench):
    class Reader(L.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch:
                torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)

    with bench.slow_writes() as threads:
        bench.job(lambda output: files_in(fit(output).default_root_dir), until=7, every=2)
    assert threads == {"trainonce-save": 4, "MainThread": 1}  # the last has no training to hide behind

    with bench.slow_writes() as threads:
        assert bench.job(lambda output: fit(output, Reader()).global_step) == 15
    assert "since Reader may read the files" in bench.remarks[-1]
