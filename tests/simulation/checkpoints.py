"""The real line of checkpoints, on the simulated disk, and the promises about sealing and pruning."""

from dataclasses import asdict

from trainonce.saving.checkpoints import Checkpoints, Choice
from trainonce.saving.seal import SEAL_NAME, Seal

KEPT = "a checkpoint is pruned only for a newer good one"
SOUND = "no arm completes with weights that its log has shown to be bad"
DISOWNED = "nothing that is saved after a failed check is sealed"


class SimulatedCheckpoints(Checkpoints):
    """A checkpoint is a folder with a seal in it. `disk.flaws` knows which of them hold bad weights."""

    def __init__(self, paths, lease, mount, disk, holds=tuple):
        super().__init__(paths.output, paths.staging, paths.quarantine, lease, storage=mount, holds=holds)
        self.disowned_from = None  # the first update that the script saved after its log said so
        self._disk = disk

    def choose(self, doubt, *, hooked):
        """A script with no hook makes its folders whole, so those are valid with no seal."""
        rejected = {}
        for found in self.find():
            if doubt and found.update > doubt.after:
                rejected[found] = [doubt.problem]
            elif self._is_whole(found):
                return Choice(found, self._read_seal(found.path), rejected)
            elif not hooked:
                return Choice(found, Seal(found.update, {}, {}), rejected, unsealed=True)
        return Choice(rejected=rejected)

    def sealed_after(self, start):
        return [
            found for found in self.find() if found.update > (start.update if start else 0) and self._is_whole(found)
        ]

    def find(self):
        updates = [int(name.rpartition("-")[2]) for name in self.storage.names(self.output)]
        return [self.place(update) for update in sorted(updates, reverse=True)]

    def measure(self, checkpoint, names, known=None):
        self.storage.write_text(checkpoint, "")  # it takes time
        return {}

    def publish(self, staged, found, seal):
        super().publish(staged, found, seal)
        self._check_sealed(seal)

    def seal_in_place(self, checkpoint, seal):
        super().seal_in_place(checkpoint, seal)
        self._check_sealed(seal)

    def take_out(self, found):
        later = (self.place(update).path for update in range(found.update + 1, found.update + 10))
        spare = any(f"{path}/{SEAL_NAME}" in self._disk.entries and path not in self._disk.flaws for path in later)
        parts = super().take_out(found)
        self._disk.world.faults["pruned"] += 1
        if not spare:
            self._disk.world.violate(KEPT, f"{found.name} is deleted")
        return parts

    def _check_sealed(self, seal):
        if self.disowned_from and seal.update >= self.disowned_from:
            self._disk.world.violate(DISOWNED, f"update {seal.update} is sealed")

    def _marked_best(self, candidates, witnesses):
        return ()

    def _is_whole(self, found):
        return self.storage.exists(self._seal_path(found.path))

    def _seal_path(self, checkpoint):
        return checkpoint / SEAL_NAME

    def _read_seal(self, checkpoint):
        record = self.storage.read(self._seal_path(checkpoint))
        if record is None:
            raise FileNotFoundError(checkpoint)
        return Seal(**record)

    def _write_seal(self, checkpoint, seal, at):
        self.storage.replace(at, asdict(seal))


def copy_checkpoint(storage, source, target):
    """It shows whole or not at all."""
    draft = target.parent.with_name(f".draft-{target.name}")
    storage.remove(draft)
    storage.make_folder(draft)
    storage.make_folder(target.parent)
    if seal := storage.read(source / SEAL_NAME):
        storage.replace(draft / SEAL_NAME, seal)
    storage.remove(target)
    storage.move(draft, target)
