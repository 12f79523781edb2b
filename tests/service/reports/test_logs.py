"""An arm's logs, read piece by piece."""

import re
from unittest import mock

from support import showcase
from support.showcase import Job

from orchestrator.model.secrets import MASK
from orchestrator.schemas.filters import LogQuery
from orchestrator.service.reports import logs
from orchestrator.service.reports.logs import read_logs
from trainonce.storage import Storage

SECRET = "hf_abcdefghij"
KEY = "first-line-of-a-key\nsecond-line-of-a-key"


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


def arm_with(lab, *texts, running=False):
    jobs = [Job(number) for number in range(1, len(texts))] + [Job(9, None if running else "finished")]
    directory = showcase.write_arm(lab.folder / "runs", "c", "a", jobs, 9, env={"HF_TOKEN": SECRET, "SSH_KEY": KEY})
    for number, text in enumerate(texts, 1):
        directory.allocation(number).log(0).write_text(text)
    return directory


def backwards(directory, **query):
    """The texts, oldest first, of the first piece and of all that come before it."""
    pieces = [read_logs(directory, LogQuery(**query))]
    while pieces[0].start:
        pieces.insert(0, read_logs(directory, LogQuery(**query, before=pieces[0].start)))
    return [piece.text for piece in pieces]


def test_earlier_lines_are_read_back_across_allocations_to_the_start(lab):
    directory = arm_with(lab, "", "a\nb\nc\nno end", "", "d\n\né\nf\ng\n")
    assert backwards(directory, tail=2) == ["a\nb\n", "c\nno end", "d\n", "\né\n", "f\ng\n"]
    assert backwards(directory, tail=3, allocation=4) == ["d\n\n", "é\nf\ng\n"]


def test_a_line_that_is_longer_than_a_piece_is_read_back_whole(lab):
    text = f"{f'é{SECRET}€' * 600_000}\n"
    texts = backwards(arm_with(lab, f"{text}last\n"), tail=1)
    assert len(texts) > 2
    assert "".join(texts) == f"{text.replace(SECRET, MASK)}last\n"


def test_a_search_folds_case_takes_no_pattern_and_looks_through_colours_and_progress_bars(lab):
    directory = arm_with(lab, "STRASSE (1)\nstrasse 1\n", "other\n", "10%\rStra\x1b[31mße (2)\r30%\nstrasse (3)")
    assert backwards(directory, search="Straße (", tail=1) == ["STRASSE (1)\n", "Straße (2)\n", "strasse (3)\n"]
    assert read_logs(directory, LogQuery(search="e (")).text == "STRASSE (1)\n"


def test_a_search_that_runs_out_of_time_says_where_to_go_on(lab, monkeypatch):
    monkeypatch.setattr(logs, "SEARCH_SECONDS", -1)
    texts = backwards(arm_with(lab, "needle\n" + "hay\n" * 50_000), search="needle", tail=10)
    assert (texts[0], set(texts[1:])) == ("needle\n", {""})


def test_a_search_of_a_running_job_waits_for_the_end_of_a_line(lab):
    directory = arm_with(lab, "error 1\nan error", running=True)
    first = read_logs(directory, LogQuery(search="error", tail=5))
    waiting = read_logs(directory, LogQuery(search="error", cursor=first.cursor))
    with directory.allocation(1).log(0).open("a") as log:
        log.write(" 2\nfine\n")
    then = read_logs(directory, LogQuery(search="error", cursor=waiting.cursor))
    assert [piece.text for piece in (first, waiting, then)] == ["error 1\n", "", "an error 2\n"]


def test_no_part_of_a_secret_is_found_or_shown_wherever_the_log_is_cut(lab):
    text = f"<{SECRET}>\n<{KEY}>\n"
    directory = arm_with(lab, text)
    assert [backwards(directory, search=part, tail=1) for part in ("hf_a", "second-line")] == [[""], [""]]
    for offset in range(len(text)):
        sides = (read_logs(directory, LogQuery(**{side: f"1:1:{offset}"})).text for side in ("before", "cursor"))
        assert "".join(sides) == f"<{MASK}>\n<{MASK}>\n"


def test_the_whole_log_is_downloaded_masked_with_its_allocations_named(lab, api):
    arm_with(lab, f"one {SECRET}", "two\n", running=True)
    showcase.load(lab)
    address = "/api/v1/campaigns/c/arms/a/logs.txt"
    file = api.get(address)
    assert re.sub(r"job \d+", "job", file.text) == (
        f"--- allocation 1, job ---\none {MASK}\n--- allocation 2, job ---\ntwo\n"
    )
    assert 'filename="c-a.log"' in file.headers["content-disposition"]
    assert api.get(address, params={"search": "TWO"}).text.splitlines()[1:] == ["two"]
    assert api.get(address, params={"allocation": 3}).status_code == 404
