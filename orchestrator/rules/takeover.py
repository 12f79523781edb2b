"""What a newcomer does about the newest claim on the lease."""

from enum import Enum, auto

from orchestrator.model.observation import Claim, JobStatus, Phase


class Move(Enum):
    CLAIM = auto()
    CLAIM_AND_WAIT = auto()  # the holder's ranks may still be running: a TTL must pass after the claim
    LEAVE = auto()
    ASK_AGAIN = auto()


def next_move(
    claim: Claim | None,
    attempt: int,
    *,
    job: JobStatus | None,
    outcome_visible: bool,
    work_visible: bool,
    still_for: float,
    lifted: bool = False,
) -> Move:
    """`still_for` is how long the newcomer has seen the claim unchanged, on its own clock.

    `lifted` says that a tombstone does not bind the newcomer: the arm has come back, or this is that very hand-off.
    """
    if claim is None:
        return Move.CLAIM
    if claim.holder.tombstone and not lifted:
        return Move.LEAVE
    if claim.holder.tombstone and claim.release is None:
        return Move.CLAIM_AND_WAIT  # its maker may not have lived to outwait the ranks before it
    expired = still_for >= claim.holder.ttl
    if claim.release is not None:
        # Another node's writes can show late. What never shows is dealt with as a damaged checkpoint.
        return Move.CLAIM if (outcome_visible and work_visible) or expired else Move.ASK_AGAIN
    if job is not None and job.phase is Phase.RUNNING and not outcome_visible and claim.holder.attempt == attempt:
        return Move.LEAVE  # the holder of an earlier attempt is about to stop, so that one is waited for
    if (job is not None and job.over) or expired:
        return Move.CLAIM_AND_WAIT
    return Move.ASK_AGAIN
