from simulation.family import Family
from simulation.journey import Journey
from simulation.rush import Rush
from simulation.safeguards import KNOWN_SEEDS, OF_A_MOVE, SAFEGUARDS
from simulation.story import ENDS, Story
from simulation.voyage import Voyage


def schedule(seed, verbose=False):
    """One in four moves the arm, one in four races and queues ahead, and one in eight has a branch and evaluations.

    Those of `move` have the negative seeds.
    """
    if seed < 0:
        return Voyage(seed, verbose)
    return (Journey if seed % 4 == 3 else Rush if seed % 4 == 2 else Family if seed % 8 == 5 else Story)(seed, verbose)


def seeds_from(first, count):
    """With one of `move` for every ten others."""
    others = range(first, first + count)
    return [*others, *(-1 - seed // 10 for seed in others if seed % 10 == 0)]


def play(seed):
    story = schedule(seed)
    try:
        state = story.play()
    except Exception as error:
        state = None
        story.world.violate(ENDS, f"{type(error).__name__}: {error}")
    return seed, state, story.faults, story.world.violations


def find_violation(safeguard, schedules):
    """From its known seed on and round again, the first seed that breaks its promise while the safeguard is off."""
    switch_off, promise = SAFEGUARDS[safeguard]
    first = abs(KNOWN_SEEDS.get(safeguard, 0))
    numbers = (*range(first, max(schedules, first + 1)), *range(min(first, schedules)))
    seeds = (-number for number in numbers if number) if safeguard in OF_A_MOVE else numbers
    with switch_off():
        return next((seed for seed in seeds if promise in dict(play(seed)[-1])), None)
