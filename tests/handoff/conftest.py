import hashlib
import time
from pathlib import Path

import pytest
from support.sites import Elsewhere

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.records import Ending, Intent, Start, Submission
from trainonce.saving.seal import Seal, contents, measure, write_seal


@pytest.fixture
def there(lab):
    other = Elsewhere(lab.folder / "there")
    other.notes = lab.notes
    yield other
    with other:
        other.clean_up()


@pytest.fixture
def bundle(lab):
    return lab.folder / "bundle"


@pytest.fixture
def finished(lab):
    """Submits `lab.tally`'s arm, and writes what a job that saved these updates would have left. Gives the output."""

    def prepare(*updates):
        lab.submit("--hold")
        directory = ArmDirectory(Path(lab.show()["directory"]))
        spec, output, now = directory.history().spec, directory.paths.attempt(1).output, time.time()
        weights = ""
        for update in range(1, updates[-1] + 1):
            weights = hashlib.sha256(f"{weights}{update}".encode()).hexdigest()
            if update in updates:
                (folder := output / f"checkpoint-{update}").mkdir(parents=True)
                (folder / "rank-0").write_text(weights)
                write_seal(folder, Seal(update, measure(folder, contents(folder)), {}))
        directory.intend(1, Intent(token="prepared", name=spec.name, time=now, resources=spec.resources))
        directory.record_submission(1, Submission(job_id="1"))
        directory.start(1, Start(time=now, job_id="1", nodes="here"))
        directory.allocation(1).journal.touch()
        directory.end(1, Ending(outcome="finished", reason="Finished.", time=now, sealed=update, until=spec.until))
        return output

    return prepare
