"""The hook on a real Trainer, in this process, beside the same script run by itself.

test_in_process.py runs this file on each version of transformers. Give its path to pytest to run one case.
"""

import pytest
import torch
import transformers
from support.bench import Bench
from support.hf_trainers import Model, Scored, Steps, build

from trainonce.errors import ContractError

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": True}
EVERY_2 = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


def weights(trainer):
    return [each.tolist() for each in trainer.model.parameters()]


def trained(output, *callbacks, **options):
    trainer = build(output, *callbacks, **options)
    trainer.train()
    return trainer.state.global_step, weights(trainer)


def updates_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def plain(tmp_path):
    return tmp_path / "plain"


def stops(bench, *updates, cause="time_limit"):
    return Steps({update: lambda: bench.stop(cause) for update in updates})


@pytest.mark.parametrize(
    "options",
    [
        {"save_steps": 2},
        {"save_steps": 2, "save_total_limit": 2},
        {**EVERY_2, **BEST, "save_total_limit": 3, "peaks": [2]},
        {**EVERY_2, **BEST, "save_total_limit": 2, "peaks": [2, 8]},
        {**EVERY_2, **BEST, "save_total_limit": 2, "peaks": [2, 18]},
        {**EVERY_2, **BEST, "save_total_limit": 1, "peaks": [4]},
        # The best evaluation falls on a save of ours, which the script by itself would not have had to load.
        {**EVERY_2, **BEST, "save_steps": 4, "save_total_limit": 2, "peaks": [4, 10]},
        {"save_strategy": "epoch", "eval_strategy": "epoch"},
        {"save_strategy": "epoch", "eval_strategy": "epoch", **BEST, "save_total_limit": 2, "peaks": [6]},
        {"save_steps": 3, "eval_strategy": "epoch", "save_total_limit": 3},
        {**EVERY_2, **BEST, "save_strategy": "best", "peaks": [4, 8]},
        {"save_strategy": "no"},
    ],
    ids=str,
)
def test_the_script_keeps_the_saves_that_it_would_have_and_ours_go_behind_the_two_newest(bench, plain, options):
    options = {"max_steps": 18, **options}

    result = bench.to_the_end(lambda output: trained(output, stops(bench, 6, 7, 11), **options), every=5)

    assert result == trained(plain, **options)
    seals = bench.seals()
    own = {update for update, seal in seals.items() if not seal.asked}
    assert own - {18} == set(updates_in(plain)) - {18}  # the last is always kept
    assert (18 in seals, set(seals) - own <= {15, 18}) == (True, True)


def test_a_number_applies_to_every_save_and_spares_the_best(bench, plain):
    options = {**EVERY_2, **BEST, "peaks": [4]}
    result = bench.to_the_end(lambda output: trained(output, stops(bench, 7), **options), keep=2, every=11)
    assert (result, list(bench.seals())) == (trained(plain, **options), [4, 11, 12])


class Patient(transformers.EarlyStoppingCallback):
    def __init__(self, patience):
        super().__init__(early_stopping_patience=patience)


class Forgetful(Patient):
    def on_train_begin(self, *arguments, **keywords):
        self.early_stopping_patience_counter = 0


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        ([Patient], {}),
        ([Forgetful], {}),
        ([Patient, Patient], {}),
        ([Patient], {"restore_callback_states_from_checkpoint": True}),
    ],
)
def test_the_scripts_own_callback_objects_get_their_state_back(bench, plain, kinds, options):
    def script(output, *more):
        mine = [kind(3 + number) for number, kind in enumerate(kinds)]
        result = trained(output, *mine, *more, **EVERY_2, **BEST, peaks=[2], **options)
        return result, [each.early_stopping_patience_counter for each in mine]

    result = bench.to_the_end(lambda output: script(output, stops(bench, 5, 7)))

    assert (result, result[0][0]) == (script(plain), 8)


class EndsItsEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 4 == 0


class Stream(torch.utils.data.IterableDataset):
    """It can be read once, and has 5 batches."""

    def __init__(self):
        self.rows = ({"x": x, "labels": x.sum()} for x in torch.arange(60.0).reshape(20, 3) / 60)

    def __iter__(self):
        return self.rows


ENDINGS = {
    "its total": (list, {}, 12),
    "until": (list, {"until": 5}, 5),
    "until, at an epoch's end": (list, {"until": 6}, 6),
    "early stopping": (lambda: [Patient(1)], {}, 4),
    "early stopping, at an epoch's end": (lambda: [Patient(2)], {}, 6),
    "its epochs": (lambda: [EndsItsEpochs()], {}, 8),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_that_follows_the_end_of_training_trains_nothing_and_has_the_same_weights(bench, ending):
    callbacks, cadence, last = ENDINGS[ending]
    steps = Steps()

    def script(output):
        return trained(output, steps, *callbacks(), **EVERY_2, **BEST, peaks=[2]), torch.rand(1).item()

    assert bench.job(script, **cadence) == bench.job(script, **cadence)
    assert (steps.seen, bench.account.finished, bench.account.sealed) == (list(range(1, last + 1)), True, last)


def test_a_run_whose_data_has_run_out_is_concluded_too(bench):
    steps = Steps()

    def script(output):
        trainer = build(output, steps, save_steps=5, accelerator_config={"dispatch_batches": False})
        trainer.train_dataset = Stream()
        trainer.train()
        return weights(trainer)

    assert bench.job(script) == bench.job(script)
    assert (steps.seen, bench.account.finished, bench.seals()[5].concluded) == ([1, 2, 3, 4, 5], True, True)


def test_a_concluded_run_goes_on_only_for_a_later_until_or_another_total(bench):
    def script(patience, **options):
        return lambda output: trained(output, Patient(patience), **EVERY_2, **BEST, peaks=[2], **options)[0]

    assert bench.job(script(1), until=4) == 4
    assert bench.job(script(9)) == 4  # it had stopped itself at that very update
    assert bench.job(script(2), until=9) == 4  # as after a job that died
    assert bench.job(script(2), until=9, overruled=True) == 6
    assert bench.job(script(9, max_steps=14), lengthened=True) == 14


@pytest.mark.parametrize("lengths", [[{"max_steps": n} for n in (8, 16)], [{"num_train_epochs": n} for n in (1, 3)]])
def test_a_lengthened_run_trains_on_to_its_new_total_on_the_new_schedule(bench, lengths):
    short, long = ({"max_steps": -1, **each} for each in lengths)
    end, _ = bench.job(lambda output: trained(output, **short))
    with pytest.raises(ContractError, match=f"max_steps was {end} and is now"):
        bench.job(lambda output: trained(output, **long))

    total, _ = bench.job(lambda output: trained(output, **long), lengthened=True)

    assert (total, bench.account.sealed, bench.account.finished) == (
        long.get("num_train_epochs", 0) * 6 or 16,
        total,
        True,
    )
    rates = [bench.curve[update].lr for update in range(end + 1, total + 1)]
    assert rates == pytest.approx([0.05 * (1 - done / total) for done in range(end, total)])


@pytest.mark.parametrize(
    ("expected", "options", "order"),
    [
        ("accumulation was 1 and is now 2", {"gradient_accumulation_steps": 2}, 1),
        ("data_order_seed was 42 and is now 1", {"data_seed": 1}, 1),
        ("data_rows was ", {}, -1),
        ("max_steps was 12 and is now 13", {"max_steps": 13}, 1),
    ],
)
def test_a_changed_term_is_refused_with_both_values_before_any_update(bench, expected, options, order):
    steps = Steps()
    bench.job(trained, until=3)
    before = bench.seals()

    def script(output):
        trainer = build(output, steps, **options)
        trainer.train_dataset = trainer.train_dataset[::order]
        trainer.train()

    with pytest.raises(ContractError, match=expected):
        bench.job(script)
    assert (steps.seen, bench.seals()) == ([], before)


def running_out(fits, at):
    class RunsOut(Scored):
        def training_step(self, model, inputs, *more):
            loss = super().training_step(model, inputs, *more)
            if len(inputs["x"]) > fits and self.state.global_step + 1 >= at:
                raise RuntimeError("CUDA out of memory.")
            return loss

    return {"kind": RunsOut, "auto_find_batch_size": True, "max_steps": -1, "num_train_epochs": 1}


@pytest.mark.parametrize("at", [1, 3])
def test_a_batch_that_settles_before_the_first_save_is_the_contract_and_is_resumed_with(bench, plain, at):
    result = bench.to_the_end(lambda output: trained(output, stops(bench, 5, 9), **running_out(2, at)), every=4)

    assert (result, result[0]) == (trained(plain, **running_out(2, at)), 12)
    assert [(seal.contract["batch"], seal.contract["max_steps"]) for seal in bench.seals().values()] == [(2, 12)] * 2
    assert len(bench.warnings) == (0 if at == 1 else 2)


def test_a_batch_that_runs_out_after_a_save_overwrites_nothing_and_resumes_on_a_larger_gpu(bench, plain):
    for _ in ("in the job that saved", "after a resume"):
        with pytest.raises(ContractError, match=r"batch of 4 ran out of memory after update 2 .* to 3 or less"):
            bench.job(lambda output: trained(output, **running_out(3, at=4)), every=2)
        assert list(bench.seals()) == [2]
    assert bench.job(lambda output: trained(output, **running_out(4, 1))) == trained(plain, **running_out(4, 1))


def test_a_search_is_refused_by_name_before_any_trial(bench):
    with pytest.raises(ContractError, match=r"hyperparameter_search\(\).*`hook: false`"):
        bench.job(lambda output: build(output).hyperparameter_search(n_trials=2))
    assert (bench.account.refusal is not None, list(bench.output.iterdir())) == (True, [])


def test_a_second_train_is_stopped_before_it_overwrites_and_runs_as_by_itself_in_another_folder(bench, plain):
    steps = Steps()

    def script(output, below="", *more, **later):
        trainer = build(output, *more, max_steps=4, save_steps=1, save_total_limit=2)
        trainer.train()
        trainer.args.output_dir = str(output / below)
        vars(trainer.args).update(later)
        trainer.train()
        return weights(trainer), updates_in(output / below)

    with pytest.raises(ContractError, match=r"a second time .* another output_dir"):
        bench.job(lambda output: script(output, "", steps))
    assert (steps.seen, list(bench.seals())) == ([1, 2, 3, 4], [3, 4])

    alone = script(plain, "stage-2")
    assert bench.job(lambda output: script(output, "stage-2", steps)) == alone
    assert (steps.seen, bench.hooked.later_updates) == ([1, 2, 3, 4] * 2, 4)
    assert bench.job(lambda output: script(output, save_strategy="no")) == alone

    class Saves(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = True

    with pytest.raises(ContractError, match="a second time"):
        bench.job(lambda output: script(output, "", Saves(), save_strategy="no"))
    assert list(bench.seals()) == [3, 4]


class Repeating(torch.utils.data.Sampler):
    """Like TRL's, it shuffles by a generator of its own, and is not told the epoch."""

    repeat_count = 1

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return 24

    def __iter__(self):
        yield from torch.randperm(24, generator=self.generator).tolist()


class Generating(Scored):
    """Stands in for TRL's GRPO and RLOO, with their attributes: it draws targets once for every 6 batches."""

    num_iterations, _step, _buffered_inputs = 3, 0, None

    def __init__(self, model, arguments, **more):
        arguments.steps_per_generation = 2
        super().__init__(model, arguments, **more)

    def _get_train_sampler(self, *_):
        return Repeating()

    def training_step(self, model, inputs, *more):
        if self._buffered_inputs is None:
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        if self._step % 6 == 0 or self._buffered_inputs is None:
            self._buffered_inputs = [{"x": inputs["x"], "labels": torch.randn(4)} for _ in range(2)]
        self._step += 1
        return super().training_step(model, dict(self._buffered_inputs[self._step % 2]), *more)


def test_stops_and_our_saves_wait_for_the_end_of_a_generation_block_and_any_other_is_exact_too(bench, plain):
    options = {"kind": Generating, "gradient_accumulation_steps": 2, "max_steps": 18, "save_steps": 4}

    def ends_at(*callbacks, **cadence):
        bench.job(lambda output: trained(output, *callbacks, **options), keep="all", **cadence)
        return bench.account.sealed

    assert ends_at(stops(bench, 4), every=2) == 6  # not at the script's own save of update 4
    assert ends_at(until=7) == 7
    assert ends_at(stops(bench, 8, cause="cancelled")) == 9
    assert ends_at(stops(bench, 10, cause="preempted")) == 10
    assert bench.job(lambda output: trained(output, **options), keep="all") == trained(plain, **options)
    assert [update for update, seal in bench.seals().items() if seal.asked] == [3, 6, 7, 9, 10]


class Wide(Model):
    """Large enough for its files to be worth writing in the background."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 8192)


@pytest.fixture
def wide(monkeypatch):
    monkeypatch.setattr("support.hf_trainers.Model", Wide)


def test_saves_in_the_background_have_the_scripts_own_bytes_and_its_best_is_loaded(bench, plain, wide):
    options = {**EVERY_2, **BEST, "peaks": [10]}

    with bench.slow_writes() as threads:
        result = bench.job(lambda output: trained(output, **options))

    assert (result, threads) == (trained(plain, **options), {"trainonce-save": 5, "MainThread": 1})
    for name in ("checkpoint-4/model.safetensors", "checkpoint-4/optimizer.pt"):
        assert (bench.output / name).read_bytes() == (plain / name).read_bytes()
    assert list(bench.seals()) == [2, 4, 6, 8, 10, 12]


class Reader(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        torch.load(f"{args.output_dir}/checkpoint-{state.global_step}/optimizer.pt")


class Uploading(Scored):
    def _save_checkpoint(self, *arguments, **keywords):
        super()._save_checkpoint(*arguments, **keywords)
        Reader().on_save(self.args, self.state, None)


@pytest.mark.parametrize(("callbacks", "kind", "named"), [([Reader()], Scored, "Reader"), ([], Uploading, "Uploading")])
def test_training_waits_for_a_save_that_the_script_may_read(bench, wide, callbacks, kind, named):
    with bench.slow_writes() as threads:
        bench.job(lambda output: trained(output, *callbacks, kind=kind, save_steps=4))
    assert threads == {"MainThread": 3}
    assert bench.remarks == [f"Training waits for each save, since {named} may read the files."]


def test_a_save_that_fails_in_the_background_stops_the_training(bench, wide, monkeypatch):
    save = torch.save

    def fill_the_disk(state, *arguments, **options):
        if isinstance(state, dict) and "param_groups" in state:
            raise RuntimeError("No space left on device")
        save(state, *arguments, **options)

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(RuntimeError, match="No space left"):
        bench.job(lambda output: trained(output, save_steps=4))
    assert (bench.account.sealed, bench.account.update <= 8) == (None, True)
