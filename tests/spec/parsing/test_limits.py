"""Past a limit comes a quick refusal. The commands run with little memory and processor time."""

import os
import pickle
import resource
import traceback

import psutil
import pytest
from support import showcase

MEMORY, SECONDS = 128 << 20, 20
GOOD = "campaign: c\ncluster: local\ncommand: train\narms: {a: {}}\n"


def aliases(first, levels, each):
    return "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else first] * each)}]\n" for n in range(levels))


def includes(depth, each):
    files = {f"{n}.yaml": f"include: {[f'{n + 1}.yaml'] * each}" for n in range(depth)}
    return {"campaign.yaml": GOOD + "include: 0.yaml", **files, f"{depth}.yaml": ""}


TOO_MUCH = {
    "larger than 4 MB": {"campaign.yaml": GOOD + "#" * 5_000_000},
    "It is larger": {"campaign.yaml": GOOD + "include: /dev/zero"},
    "aliases expanded": {"campaign.yaml": aliases("0", 12, 30)},
    "holds over 1,000,000 values": {"campaign.yaml": aliases("x" * 10_000, 5, 10)},
    "nests deeper than 50": {"campaign.yaml": GOOD + "params: " + "[" * 10**6},
    "deeper than 50 levels": {"campaign.yaml": GOOD + "params: " + "{a: " * 10**5},
    "over 10,000,000 values": {
        "campaign.yaml": f"{GOOD}seeds: {list(range(5000))}\nparams:\n  " + aliases("0", 2, 50).replace("\n", "\n  ")
    },
    "Includes nest deeper": includes(25, 1),
    "Over 200 files": includes(15, 9),
    "makes 1,000,000 arms": {
        "campaign.yaml": f"campaign: c\nseeds: {list(range(1000))}\narms: { {f'a{n}': {} for n in range(1000)} }"
    },
}


def capped(lab, *arguments, expect=0):
    """In a fork, which has the imports behind it, so that the limits bound the command alone."""
    lab.cli("status")
    answer = lab.folder / "answer"
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
            answer.write_bytes(pickle.dumps(lab.cli(*arguments, expect=expect)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    return pickle.loads(answer.read_bytes())


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_campaign_past_a_limit_is_refused(lab, cause):
    for name, text in TOO_MUCH[cause].items():
        lab.write(name, text)
    assert cause in capped(lab, "submit", lab.file, expect=2).err


def test_a_huge_checkpoint_header_is_not_read(lab):
    with lab.write("model.safetensors", "").open("wb") as file:
        file.write((1 << 30).to_bytes(8, "little") + b'{"a": ')
        file.truncate(2 << 30)
    said = capped(lab, "verify", "--quick", lab.project / "model.safetensors", expect=1)
    assert "header" in said.out.split("No checkpoint")[0]


@pytest.mark.service
def test_a_huge_line_in_a_journal_or_a_log_is_passed_over(lab):
    lab.clean_up = lambda: None  # no job is behind this arm
    paths = showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(9, "finished")], 9).allocation(1)
    for path in (paths.journal, paths.log(0)):
        first, *rest = path.read_bytes().splitlines(keepends=True)
        with path.open("wb") as file:
            file.write(first)
            file.seek(MEMORY * 3 // 2)
            file.writelines([b"\n", *rest])

    assert "9/9" in capped(lab, "reindex", lab.folder / "runs").out
    assert "'step': 9" in capped(lab, "logs", "a", "--tail", "2").out
