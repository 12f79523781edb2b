"""An arm's logs, read piece by piece."""

from unittest import mock

from support import showcase
from support.showcase import Job

from trainonce.storage import Storage


def test_twice_the_jobs_take_at_most_twice_the_reads_of_records(lab):
    reads = {}
    for jobs in (15, 30):
        history = [Job(10 * number) for number in range(1, jobs)] + [Job(10 * jobs, "finished")]
        directory = showcase.write_arm(lab.folder / "runs", "c", f"of-{jobs}", history, until=10 * jobs)
        for number in range(1, jobs + 1):
            directory.allocation(number).log(0).write_text(f"{number}\n")
        showcase.load(lab)

        with mock.patch.object(Storage, "read", autospec=True, side_effect=Storage.read) as read:
            assert lab.cli("logs", f"of-{jobs}").out.split() == [str(number) for number in range(1, jobs + 1)]
        reads[jobs] = read.call_count

    assert 0 < reads[30] <= 2 * reads[15]
