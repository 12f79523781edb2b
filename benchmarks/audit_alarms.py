"""Cuts the curves of real runs at every row, and counts what the boundary audit says of each cut.

    python benchmarks/audit_alarms.py TRAINER_STATE.json...

Nothing is wrong with those curves, so each stop and each warning is a false alarm. For comparison, each cut is also
continued with the rates from the start of the run, as after a scheduler that was not restored.
"""

import json
import sys
from pathlib import Path

from orchestrator.armdir.curve import thinned
from orchestrator.rules.audit import REPORTS, Audit
from trainonce.chunk.account import Reading


def severities(before: list[tuple[int, Reading]], after: list[tuple[int, Reading]]) -> set[str]:
    audit = Audit(before[-1][0], thinned(dict(before), before[-1][0]))
    return {finding.severity for update, row in after for finding in audit.check(update, row)}


def main() -> None:
    print(f"{'FILE':<32}{'CUTS':>6}{'STOPS':>7}{'WARNINGS':>10}{'RESETS CAUGHT':>15}")
    for path in map(Path, sys.argv[1:]):
        logged = json.loads(path.read_bytes())["log_history"]
        rows = [(row["step"], Reading(row["loss"], row.get("learning_rate"))) for row in logged if "loss" in row]
        cuts = range(1, len(rows))
        true = [severities(rows[:cut], rows[cut : cut + REPORTS]) for cut in cuts]
        reset = [
            severities(
                rows[:cut],
                [
                    (n, Reading(row.loss, early.lr))
                    for (n, row), (_, early) in zip(rows[cut : cut + REPORTS], rows, strict=False)
                ],
            )
            for cut in cuts
        ]
        stops, warnings, caught = (
            sum(kind in found for found in results)
            for kind, results in (("mismatch", true), ("warning", true), ("mismatch", reset))
        )
        print(f"{path.name:<32}{len(cuts):>6}{stops:>7}{warnings:>10}{caught:>15}")


if __name__ == "__main__":
    main()
