"""The scripts that simulated jobs run: ranks that attach, and a script that only logs and saves."""

from simulation.world import Bell, Process
from trainonce import TrainonceError, protocol
from trainonce.chunk import events as ev

UPDATES, UPDATE_TIME = 6, 2.5


class Script:
    """It is one process, which the agent suspends while the lease is not confirmed."""

    def __init__(self, job, chunk, choice):
        self.process = Process(chunk.world, f"ranks of job {job.id}", chunk.process.host)
        self.process.mortal = False
        self.succeeded, self.failure = False, None
        self._job = job
        self._chunk = chunk
        self._disk = chunk.disk
        self._checkpoints = chunk.checkpoints
        self._post = chunk.post
        self._start, self._origin = choice.update, choice.found
        self._log, self._unread = [], []
        self._flaw = self._disk.flaws.get(choice.path)
        if self._flaw == "disowned":  # its job died before it could say so, and no harm shows
            self._flaw = self._disk.flaws.pop(choice.path) and None

    def _train(self, update):
        """Return the metrics, or None if the script has crashed."""
        self.process.sleep(UPDATE_TIME)
        while self._chunk.suspended:
            self.process.sleep(1.0)
        loss, fault = "NaN" if self._flaw == "diverged" else 1.0, self._job.fault
        if fault == "rank_fails":
            return self._fail("A rank failed.")
        if fault == "diverges" and update < UPDATES:
            self._flaw = self._flaw or "diverged"
        if fault == "complains" and not self._flaw:
            self._flaw, self._checkpoints.disowned_from = "disowned", update
            self._job.fault = "complaining"
        if self._flaw == "diverged":
            self._chunk.harm()
        return {"loss": loss}

    def _write(self, folder, update):
        self._disk.flaws.pop(path := self._checkpoints.place(update).path, None)
        self._disk.flaws.update({path: self._flaw} if self._flaw else {})
        self._disk.make_folder(folder, self.process.host)
        if self._job.fault == "complaining":  # in the middle of the save
            self._job.fault = None
            self._log.append(line := ev.LoggedFailure("the optimizer was lost"))
            self._unread.append(line)
            self._chunk.world.after(1.0, self.hear_the_logs)

    def hear_the_logs(self):
        while self._unread:
            self._post(self._unread.pop())

    def sweep(self):
        self._post(ev.Swept())

    def _fail(self, why):
        self.failure = self.failure or why
        self._post(ev.CommandEnded())

    def _succeed(self):
        self.succeeded = True
        self._post(ev.CommandEnded())


class Caller:
    def __init__(self, process, post):
        self._bell, self._post, self._replies = Bell(process), post, []

    def answer(self, reply):
        self._replies.append(reply)
        self._bell.ring()

    def ask(self, event):
        self._post(event)
        while not self._replies:
            self._bell.wait()
        if isinstance(reply := self._replies.pop(), Exception):
            raise reply
        return reply

    def call(self, call):
        return self.ask(ev.Called(self, call))


class Ranks(Script):
    def start(self, size, *, background):
        self._size, self._background, self._left = size, background, size
        for rank in range(size):
            self.process.start(lambda rank=rank: self._guarded(self._run, rank), last=False)

    def _guarded(self, work, *arguments):
        try:
            work(*arguments)
        except (OSError, TrainonceError) as error:
            self._fail(f"A rank was told: {error}")

    def _run(self, rank):
        link, flights = Caller(self.process, self._post), []
        update = link.call(protocol.Attach(rank, self._size, 0, {})).update
        last = link.call(protocol.Begin(rank, None, 1, {})).last
        while not last:
            update += 1
            if (metrics := self._train(update)) is None:
                return
            verdict = link.call(protocol.Decide(rank, update, metrics))
            while flights:
                self.process.sleep(0.5)
            last = verdict.last or (verdict.save and self._save(link, rank, update, flights))
            if verdict.last:
                self._save(link, rank, update, flights)
        self._post(ev.HungUp(link))
        self._left -= 1
        if not self._left:
            self._succeed()

    def _save(self, link, rank, update, flights):
        """Return whether it ends the chunk."""
        staged = link.call(protocol.StageSave(rank, update, self._background))

        def commit(caller, stall):
            caller.call(protocol.FilesWritten(rank, update, 0))
            reply = caller.call(protocol.FilesSynced(rank, update, ["weights"], {}, 0.0, stall, None, True))
            flights.clear()
            return reply.exit

        self._write(staged.folder, update)
        if not staged.background:
            return commit(link, None)
        flights.append(update)
        self.process.start(lambda: self._guarded(commit, Caller(self.process, self._post), 0.0), last=False)
        return False


class PlainScript(Script):
    """With it comes the supervisor's monitor of its folders."""

    def start(self):
        self._unsealed, self._news, self._sweeping = [], Bell(self._chunk.process), False
        self._disk.logs[self._checkpoints.output] = self._origin, self._log
        self.process.start(self._run, last=False)
        self._chunk.once("saves", self._watch, vital=True)

    def sweep(self):
        self._sweeping = True
        self._news.ring()

    def _run(self):
        for update in range(self._start + 1, UPDATES + 1):
            if (metrics := self._train(update)) is None:
                return
            self._log.append(line := ev.LoggedUpdate(update, metrics, self._chunk.process.monotonic()))
            self._post(line)
            found = self._checkpoints.place(update)
            self._write(found.path, update)
            self._unsealed.append(found)
            self._news.ring()
        self._succeed()

    def _watch(self):
        process = self._chunk.process
        while self._unsealed or not self._sweeping:
            if not self._unsealed:
                self._news.wait()
                continue
            self._post(ev.Unsealed(frozenset(self._unsealed)))
            found, began, me = self._unsealed.pop(0), process.monotonic(), Caller(process, self._post)
            process.sleep(0.2)
            self.hear_the_logs()
            try:
                me.ask(ev.Settled(me, found, {}, began, began))
            except (OSError, TrainonceError) as error:
                process.world.say(f"{found.name} is not sealed: {error}")
        self._post(ev.Swept())
