"""A schedule on a busy cluster: the arm's shapes race, its standbys wait ahead of time, and its command crashes.

Half of these have all of a story's faults too. In the others nothing else goes wrong, so more is promised.
"""

from dataclasses import replace
from functools import partial

from orchestrator.job.monitors.standby import StandbyMonitor, coming_stop
from orchestrator.model.observation import Phase
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Outcome, State
from orchestrator.model.resources import Resources
from simulation.job import Work
from simulation.scripts import UPDATE_TIME
from simulation.story import RUNTIME, SPEC, Story
from simulation.world import TTL

IN_ORDER = "allocations train in the order of their numbers"
GETS_THERE = "a spare job's scancel, a small shape or a bad node does not end the arm"
LOSERS_GO = "the losers of a race are withdrawn, and claim nothing"
RELIEF = "a job makes way for a ready successor within an update, and none is redone"
NO_CUT = "an arm does not queue ahead on a quiet cluster, or past a limit that holds its user's other jobs"
ONE_VAIN_START = "no second standby starts early after one has failed to get ready"


class RushWork(Work):
    per_chunk = 5
    read_every = 0.5

    def prepare(self, wanted):
        story = self._story
        story.starts_early(self._job)
        for _ in range(self.world.random.choice((0, 0, 2, 20))):
            if not wanted():
                return None
            self.process.sleep(0.5)
        if story.bad_set_up:
            return "The set-up failed."
        story.ready_at[self._job] = self.world.now
        return None

    def hold(self, lease):
        self._story.claims(self._job)
        super().hold(lease)

    def train(self, lease):
        story, monitor = self._story, self._this.monitor
        story.begins(self._job, self._this)
        if self._job.request.resources.partition == story.small:
            self._job.fault = "rank_fails"
        elif self.process.host == story.bad_node:
            self._job.fault = "rank_fails"
            self.harm()
        monitor.born = self.process.monotonic()
        self._standby, self._training = StandbyMonitor(self._this, self.process), True
        self.process.start(self._look_after_the_standby, last=False)
        try:
            result = super().train(lease)
        finally:
            self._training = False
        if self._job.request.resources.partition == story.small and result.ending.outcome is Outcome.CRASHED:
            too_small = {"outcome": Outcome.OUT_OF_MEMORY, "code": Reason.GPU_MEMORY, "fatal": True}
            return replace(result, ending=result.ending.model_copy(update=too_small))
        return result

    def _turn(self):
        super()._turn()
        self._standby.stop = coming_stop(self._state, self._outset, self.process.monotonic())

    def _look_after_the_standby(self):
        while self._training:
            self._standby.look()
            self.process.sleep(0.5)


class Rush(Story):
    work = RushWork

    def __init__(self, seed, verbose=False):
        super().__init__(seed, verbose)
        world, cluster, pick = self.world, self.cluster, self._pick
        others = [{"partition": name} for name in pick(("", "b", "bc"))]
        resources = Resources(partition="a", alternatives=others, queue_ahead=pick((None, "6s", "6s")))
        self.arm = self.arm.model_copy(
            update={"runtime": RUNTIME, "spec": SPEC.model_copy(update={"resources": resources})}
        )
        self.calm = world.chance(0.5)
        self.daemon |= self.calm
        trouble = pick(("small", "node", "set-up", "limit", "quiet", "scancel", "scancel", "crash", None))
        self.small = pick("ab") if trouble == "small" and others else ""
        self.bad_node = "n0" if trouble == "node" and cluster.nodes > 1 else None
        self.bad_set_up = trouble == "set-up"
        cluster.at_a_limit = {"another arm"} if trouble == "limit" else set()
        cluster.waits = pick(((0.1, 1), (0.1, 1, 1, 3 * TTL)))
        self._trouble = trouble
        self.ready_at = {}  # by job
        self._early, self._last = [], (0, 0)

    def _weather(self):
        if not self.calm:
            super()._weather()

    def _plan_faults(self):
        world, cluster = self.world, self.cluster
        if not self.calm:
            super()._plan_faults()
        elif self._trouble == "quiet":  # after a long first wait
            cluster.waits, cluster.crowded = (0.1, 1), True
            world.after(2 * TTL, lambda: setattr(cluster, "crowded", False) or cluster.schedule())
        elif self._trouble == "crash":
            world.after(world.random.uniform(0, 2 * TTL), partial(self._strike, "rank_fails"))
        elif self._trouble == "scancel":
            world.after(world.random.uniform(0, 1.2 * TTL) * self._pick((0.02, 1)), self._scancel_a_spare_job)
        if self._trouble == "limit" and not self.calm:
            world.after(world.random.uniform(0, 2 * TTL), cluster.at_a_limit.clear)

    def _scancel_a_spare_job(self):
        """A racer while another waits, or a successor that is getting ready."""
        waiting = [job for job in self.cluster.live(Phase.PENDING) if job.released]
        running = self.cluster.live(Phase.RUNNING)
        busy = [job for job in running[1:] if job in self._early and job not in self.ready_at]
        if spare := busy or waiting[1:]:
            self.world.say(f"fault: scancel of the spare job {spare[0].id}")
            self.faults["scancel of a spare job"] += 1
            self.cluster.stop(spare[0], Outcome.CANCELLED)
            self._command("tick")
        elif self.cluster.live():
            self.world.after(0.7, self._scancel_a_spare_job)

    # The promises

    def starts_early(self, job):
        self.faults["early start"] += 1
        before = [
            each for each in self._early if each.request.after[0] in job.request.after and each.phase is Phase.ENDED
        ]
        if self.calm and self.bad_set_up and any(each.ended_at < job.started_at - 0.2 for each in before):
            self.world.violate(ONE_VAIN_START, f"job {job.id} starts early")
        self._early.append(job)

    def claims(self, job):
        rivals = [each for each in self.cluster.live(Phase.PENDING) if job.id not in each.request.after]
        if self.calm and rivals:
            self.world.violate(LOSERS_GO, f"job {rivals[0].id} still waits as job {job.id} takes the lease")

    def begins(self, job, this):
        place = this.directory.attempt, this.number
        if self._generations[job.processes[0]] == self._claimed:
            if place < self._last:
                self.world.violate(IN_ORDER, f"allocation {place} trains after {self._last}")
            self._last = place

    def trains(self, job, attempt, generation, resumed_from):
        super().trains(job, attempt, generation, resumed_from)
        asking = (
            at for other, at in self.ready_at.items() if other.phase is Phase.RUNNING and job.id in other.request.after
        )
        stuck = any(each.name == "a stuck rank" for each in job.processes)
        if self.calm and not stuck and any(self.world.now > at + UPDATE_TIME + 1.5 for at in asking):
            self.world.violate(RELIEF, f"job {job.id} trains on")

    def _check_the_end(self):
        state, world, history = super()._check_the_end(), self.world, self._history()
        if not self.calm:
            return state
        if state is not State.COMPLETED:
            world.violate(GETS_THERE, f"it is {state}: {history.halt.reason}")
        relieved = [each.ending for each in history.allocations if each.ending.code is Reason.RELIEVED]
        self.faults["relieved"] += len(relieved)
        unsaved = any(each.ending.code is Reason.STOPPED_UNSAVED for each in history.allocations)
        if unsaved and self._trouble not in ("crash", "node", "small"):
            world.violate(RELIEF, "a job was stopped with no save")
        quiet = self._trouble == "quiet" and history.spec.resources.queue_ahead is None
        if (quiet or self._trouble == "limit") and self.faults["queued ahead"]:
            world.violate(NO_CUT, "it has")
        return state
