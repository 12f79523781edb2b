"""Whether a run that was stopped and resumed is the same as an unbroken one, and if not, what it has lost."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["exact", "inexact", "not_deterministic", "unknown"]


@dataclass
class Trace:
    metrics: dict[int, dict[str, Any]] = field(default_factory=dict)  # by update
    randomness: dict[tuple[int, int, str], str] = field(default_factory=dict)  # by update, rank and generator
    weights: str | None = None  # the digest of the last ones, if they can be read
    files: Mapping[str, str] = field(default_factory=dict)  # of the last checkpoint, if both runs saved that update


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    summary: str
    missing: list[str]
    notes: list[str]
    files_differ: bool = False  # though the training was exact


def compare(unbroken: Trace, resumed: Trace, stop: int, differing: Sequence[str] = ()) -> Comparison:
    """`differing` names the state that is not the same in the two last checkpoints."""
    losses, rates = _pairs(unbroken, resumed, "loss"), _pairs(unbroken, resumed, "lr")
    early, late = _first_difference(losses, 0, stop), _first_difference(losses, stop, None)
    rate = _first_difference(rates, stop, None)
    lost = _lost_generators(unbroken, resumed, stop)
    files = sorted(
        name for name in {*unbroken.files, *resumed.files} if unbroken.files.get(name) != resumed.files.get(name)
    )
    weights_differ = unbroken.weights != resumed.weights and None not in (unbroken.weights, resumed.weights)
    missing = (
        [
            f"The scheduler's state: update {rate} used the rate {rates[rate][1]:.6g}, "
            f"and {rates[rate][0]:.6g} when unbroken."
        ]
        if rate
        else []
    )
    missing += (
        [f"The state of {' and '.join(lost)} random generator, on every rank."]
        if lost and (early or late or weights_differ)
        else []
    )
    notes = list(_blind_spots(losses, rates, stop))
    if early and not rate:
        summary = f"Two runs differ at update {early}, before any stop, so no resume can be shown to be exact."
        return Comparison(
            "not_deterministic", summary, missing, ["Seed every generator, and use deterministic kernels.", *notes]
        )
    if late or rate or weights_differ:
        first = min(filter(None, (late, rate)), default=None)
        summary = (
            f"After the stop at update {stop}, {f'update {first} differs' if first else 'the weights differ'} from the "
            "unbroken run's."
        )
        return Comparison("inexact", summary, missing or [_guess(losses, late, stop)], notes)
    if differing:
        summary = f"After the stop at update {stop} the training looks the same, but the last checkpoint does not."
        return Comparison("inexact", summary, [f"What it saves and does not restore: {'; '.join(differing)}."], notes)
    if lost:
        notes.append(
            f"The state of {' and '.join(lost)} random generator is not restored, "
            "which made no difference in these updates."
        )
    same = ["losses"] * any(update > stop for update in losses) + ["weights"] * bool(
        unbroken.weights and resumed.weights
    )
    same += ["files of the last checkpoint"] * bool(unbroken.files and not files)
    notes += [f"Some files differ, though in no tensor that can be read: {', '.join(files[:10])}."] if files else []
    if not same:
        return Comparison("unknown", "There was nothing to compare: report the loss, or set watch.update.", [], notes)
    summary = f"Stopped at update {stop} and resumed, it has the {' and the '.join(same)} of an unbroken run."
    return Comparison("exact", summary, [], notes, files_differ=bool(files))


def _pairs(one: Trace, other: Trace, name: str) -> dict[int, tuple[Any, Any]]:
    pairs = {
        update: (one.metrics[update].get(name), other.metrics[update].get(name))
        for update in sorted(one.metrics.keys() & other.metrics.keys())
    }
    return {update: pair for update, pair in pairs.items() if all(isinstance(value, int | float) for value in pair)}


def _first_difference(pairs: Mapping[int, tuple[Any, Any]], after: int, until: int | None) -> int | None:
    return next((update for update, (a, b) in pairs.items() if after < update <= (until or update) and a != b), None)


def _lost_generators(unbroken: Trace, resumed: Trace, stop: int) -> list[str]:
    """Those that were the same in both runs until the stop, and so were seeded, and are not after it."""
    lost = (
        name
        for (update, rank, name), state in resumed.randomness.items()
        if update == stop + 1
        and unbroken.randomness.get((update, rank, name), state) != state
        and unbroken.randomness.get((stop, rank, name)) == resumed.randomness.get((stop, rank, name))
    )
    return list(dict.fromkeys(lost))


def _guess(losses: Mapping[int, tuple[Any, Any]], late: int | None, stop: int) -> str:
    if late is None:
        return "The optimizer's, the scheduler's or the random state: only the weights could be told apart."
    seen = f"the loss at update {late} is {losses[late][1]:.9g}, and {losses[late][0]:.9g} when unbroken"
    if late > stop + 1 and stop + 1 in losses:
        return (
            f"The optimizer's state{'' if late == stop + 2 else ', or a random state'}: "
            f"update {stop + 1} is right, but {seen}."
        )
    return f"A random state, the position in the data, or a part of the model: {seen}."


def _blind_spots(
    losses: Mapping[int, tuple[Any, Any]], rates: Mapping[int, tuple[Any, Any]], stop: int
) -> Iterator[str]:
    if not any(update <= stop for update in losses):
        yield "No loss was reported before the stop, so a script that is not deterministic would look inexact."
    if len({rate for rate, _ in rates.values()}) < 2:
        yield (
            f"The learning rate {'did not change' if rates else 'was not reported'} in these updates, "
            "so a lost schedule may not show."
        )
