from simulation.safeguards import SAFEGUARDS
from simulation.story import ENDS, Story


def play(seed):
    story = Story(seed)
    try:
        state = story.play()
    except Exception as error:
        state = None
        story.world.violate(ENDS, f"{type(error).__name__}: {error}")
    return seed, state, story.faults, story.world.violations


def find_violation(safeguard, schedules):
    """The first seed that breaks the safeguard's own promise while it is off."""
    switch_off, promise = SAFEGUARDS[safeguard]
    with switch_off():
        return next((seed for seed in range(schedules) if promise in dict(play(seed)[-1])), None)
