"""Run many schedules, replay one, or show that each safeguard is needed. See `make simulate`."""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter

from simulation.run import find_violation, play, schedule, seeds_from
from simulation.safeguards import SAFEGUARDS


def main():
    parser = argparse.ArgumentParser(prog="simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--moves", action="store_true", help="only those of `move`, whose seeds are negative")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print every step of one schedule")
    parser.add_argument("--safeguards", action="store_true", help="switch each off in turn")
    options = parser.parse_args()
    if options.replay is not None:
        story = schedule(options.replay, verbose=True)
        print(story.play())
        return bool(story.world.violations)
    if options.safeguards:
        missed = 0
        for name, (_, promise) in SAFEGUARDS.items():
            seed = find_violation(name, options.schedules)
            missed += seed is None
            found = "NOTHING broke" if seed is None else f"seed {seed} breaks"
            print(f"without {name}: {found} `{promise}`", flush=True)
        return bool(missed)

    gc.freeze()  # or each collection walks through all that was imported
    gc.set_threshold(100_000)
    began, states, faults, failures = time.monotonic(), Counter(), Counter(), 0
    with multiprocessing.Pool() as pool:
        seeds = seeds_from(options.first, options.schedules)
        if options.moves:
            seeds = range(-1 - options.first, -1 - options.first - options.schedules, -1)
        for seed, state, struck, violations in pool.imap_unordered(play, seeds, chunksize=100):
            states[str(state)] += 1
            faults += struck
            failures += bool(violations)
            for promise, detail in violations:
                print(f"seed {seed} breaks `{promise}`: {detail}", flush=True)
    print(f"{len(seeds)} schedules in {time.monotonic() - began:.0f} s: {failures} with a violation")
    print(f"arms ended as: {dict(states.most_common())}\nfaults: {dict(faults.most_common())}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
