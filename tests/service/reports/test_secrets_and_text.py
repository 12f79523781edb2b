"""Secrets are masked wherever an arm is shown, and users' text stays text."""

import csv
import io
import json

import pytest
from support import showcase

SECRET, OTHER = "hf_S3cr3tS3cr3t", "pa55word-in-a-url"
ENV = {
    "HF_TOKEN": SECRET,
    "DB": f"postgres://me:{OTHER}@db/runs",
    "TOKENIZERS_PARALLELISM": "visible",
    "MAX_TOKENS": "123456",
}


@pytest.mark.slow
@pytest.mark.processes
def test_a_secret_in_env_is_shown_nowhere(lab, api):
    command = 'echo "$MAX_TOKENS $DB"; echo "ValueError: bad token $HF_TOKEN"; exit 1'
    lab.campaign(command=command, env=ENV, setup=["export WANDB_API_KEY=first-key"], policy={"max_failures": 1})
    said = [lab.submit("--dry-run").out, lab.submit(expect=None).out]
    lab.wait("failed")
    said += [
        lab.submit("--set", f"env.HF_TOKEN={SECRET}-2", "--set", "env.DB=x", "--dry-run").out,
        lab.cli(
            "amend",
            "a",
            "--set",
            "env.HF_TOKEN=changed-secret",
            "--set",
            "setup=export WANDB_API_KEY=second-key",
            "--accept",
            "rotated",
        ).out,
        *(
            lab.cli(*look).out
            for look in (["status"], ["show", "a"], ["events", "a"], ["logs", "a"], ["logs", "a", "--supervisor"])
        ),
        *(api.get(f"/api/v1{path}").text for path in ("/overview", "/campaigns/c", "/campaigns/c/arms/a", "/events")),
    ]

    everything = "\n".join(said)
    assert [word for word in (SECRET, OTHER, "changed-secret", "first-key", "second-key") if word in everything] == []
    assert all(word in everything for word in ("bad token ********", "123456 postgres://me:********@db", "visible"))


def test_a_secret_is_not_let_out_in_two_pieces_of_a_live_log(lab, api):
    directory = showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(1, None)], env=ENV)
    showcase.load(lab)
    log, text, query = directory.allocation(1).log(0), "", {}
    for written in (f"token {SECRET[:9]}", f"token {SECRET} ok\n"):
        log.write_text(written)
        piece = api.get("/api/v1/campaigns/c/arms/a/logs", params=query).json()
        text, query = text + piece["text"], {"cursor": piece["cursor"]}
    assert text == "token ******** ok\n"


def test_odd_names_and_numbers_give_valid_json_csv_headers_and_terminal_output(lab, api):
    name = 'a"; x=<b> é'
    odd = {"=cmd()": 1, "loss": "NaN", "big": "-Infinity", "a,\nb": 2.5, "time": 1e308}
    job = showcase.Job(2, "finished", log=("\x1b]52;c;ZXZpbA==\x07\x1b[2Jplain\x9b",))
    showcase.write_arm(lab.folder / "runs", "c", name, [job], until=2, metrics=lambda _: odd, params={"x": "\x1b[2J"})
    showcase.load(lab)
    arm = f"/api/v1/campaigns/c/arms/{name}"

    for path in (
        arm,
        f"{arm}/updates",
        f"{arm}/updates?points=2",
        f"{arm}/curves",
        "/api/v1/overview",
        "/api/v1/campaigns/c",
    ):
        json.loads(api.get(path).raise_for_status().text, parse_constant=pytest.fail)
    file = api.get(f"{arm}/updates.csv")
    rows = list(csv.reader(io.StringIO(file.text)))
    assert (rows[0][4:], rows[1][4:]) == (
        ["'=cmd()", "a, b", "big", "loss", "metrics.time"],
        ["1", "2.5", "-Infinity", "NaN", "1e+308"],
    )
    assert file.headers["content-disposition"].startswith('attachment; filename="c-a___x__b___.csv"; filename*=')
    assert lab.cli("updates", name, "--csv").out == file.text
    assert lab.cli("logs", name).out.endswith("\nplain")
    assert "\x1b" not in lab.cli("show", name).out + lab.cli("verify", "\x1b[2J", expect=2).err
