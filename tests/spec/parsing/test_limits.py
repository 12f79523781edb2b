"""Past a limit comes a quick refusal. The commands run with little memory and processor time."""

import resource
import subprocess

import pytest
from support.lab import TRAINONCE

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
        "campaign.yaml": f"{GOOD}seeds: {list(range(5000))}\nparams:\n  " + aliases("0", 3, 50).replace("\n", "\n  ")
    },
    "Includes nest deeper": includes(25, 1),
    "Over 200 files": includes(15, 9),
    "makes 1,000,000 arms": {
        "campaign.yaml": f"campaign: c\nseeds: {list(range(1000))}\narms: { {f'a{n}': {} for n in range(1000)} }"
    },
}


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    done = subprocess.run([*TRAINONCE, *map(str, arguments)], preexec_fn=cap, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr[-2000:]
    return done


@pytest.mark.slow
@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_campaign_past_a_limit_is_refused(lab, cause):
    for name, text in TOO_MUCH[cause].items():
        lab.write(name, text)
    done = capped("submit", lab.file)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_huge_checkpoint_header_is_not_read(lab):
    with lab.write("model.safetensors", "").open("wb") as file:
        file.write((1 << 30).to_bytes(8, "little") + b'{"a": ')
        file.truncate(2 << 30)
    done = capped("verify", "--quick", lab.project / "model.safetensors")
    assert (done.returncode, "header" in done.stdout.split("No checkpoint")[0]) == (1, True)


@pytest.mark.slow
def test_a_huge_line_in_a_journal_or_a_log_is_passed_over(lab):
    from support import showcase

    paths = showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(9, "finished")], 9).allocation(1)
    for path in (paths.journal, paths.log(0)):
        first, *rest = path.read_bytes().splitlines(keepends=True)
        with path.open("wb") as file:
            file.write(first)
            file.seek(500 << 20)
            file.writelines([b"\n", *rest])

    assert "9/9" in capped("reindex", lab.folder / "runs").stdout
    assert "'step': 9" in capped("logs", "a", "--tail", "2").stdout
