"""The names that the hook uses, and that Lightning does not promise to keep."""

from __future__ import annotations

import sys
from typing import Any

from trainonce.hooks.fallback import missing_from
from trainonce.hooks.wrapping import names_in

_OF_A_TRAINER = {
    "": "_run _run_stage _run_sanity_check",
    "_checkpoint_connector.": "_restore_modules_and_callbacks _loaded_checkpoint restore_training_state restore_model "
    "restore_datamodule restore_lr_schedulers",
    "_logger_connector.": "_callback_metrics _first_loop_iter log_metrics",
    "fit_loop.": "_can_stop_early _combined_loader _last_train_dl_reload_epoch _restarting run reset setup_data "
    "max_batches on_run_start on_advance_start on_advance_end on_run_end epoch_progress.current.processed "
    "epoch_progress.total.ready epoch_progress.total.started",
    "fit_loop.epoch_loop.": "_results.update_metrics _results.reset advance reset on_run_start on_advance_end "
    "batch_progress.current.completed val_loop._combined_loader val_loop.setup_data",
}
# No object has these before training begins, so they are looked for in their classes' code.
_OF_CLASSES = {
    "loops.training_epoch_loop._TrainingEpochLoop": "done",
    "loops.fetchers._DataFetcher": "length fetched",
    "utilities.combined_loader.CombinedLoader": "_iterator flattened",
    "utilities.combined_loader._ModeIterator": "iterators",
    "trainer.connectors.logger_connector.result._ResultMetric": "is_tensor has_reset value cumulated_batch_size",
    "callbacks.model_checkpoint.ModelCheckpoint": "_save_checkpoint _remove_checkpoint _last_global_step_saved "
    "file_exists",
}


_FOR_OTHER_RANKS = (
    "_data_connector._prepare_dataloader _accelerator_connector._choose_strategy _accelerator_connector._layer_sync "
    "_accelerator_connector.use_distributed_sampler fit_loop.epoch_loop._should_check_val_fx "
    "fit_loop.epoch_loop._build_kwargs lightning_module._on_before_batch_transfer"
)


def missing_for_other_ranks(trainer: Any) -> str | None:
    return missing_from(trainer, _FOR_OTHER_RANKS.split())


def missing(trainer: Any, package: str) -> str | None:
    """The first that this release lacks."""
    if name := missing_from(
        trainer, (start + each for start, names in _OF_A_TRAINER.items() for each in names.split())
    ):
        return f"Trainer.{name}"
    if missing_from(sys.modules.get(f"{package}.trainer.call"), ["_interrupt"]):
        return "trainer.call._interrupt"
    for path, names in _OF_CLASSES.items():
        module, _, kind = path.rpartition(".")
        found = getattr(sys.modules.get(f"{package}.{module}"), kind, object)
        if lacking := set(names.split()).difference(*map(names_in, found.__mro__)):
            return f"{kind}.{min(lacking)}"
    return None
