"""`trainonce.connect()`, with no service unless a test starts one."""

import inspect
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import campaigns, showcase

import trainonce
from orchestrator.cli.main import app
from orchestrator.errors import BadInputError, ConflictError, NotFoundError, SpecError
from orchestrator.sdk.lab import Lab

CAMPAIGN = {"campaign": "c", "cluster": "local", "command": "echo {{params.lr}}", "grid": {"lr": [1e-4, 3e-4]}}
# These set an installation up, or take over the process that they run in.
ONLY_IN_A_SHELL = {"demo", "init", "schema", "doctor", "join", "serve"}


@pytest.fixture
def sdk(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    with trainonce.connect() as connected:
        yield connected


def names(arms):
    return [arm.name for arm in arms]


def test_every_verb_is_a_method_with_a_docstring():
    verbs = {command.callback.__name__ for command in app.registered_commands if not command.hidden}
    methods = {name: method for name, method in vars(Lab).items() if not name.startswith("_")}
    assert verbs - methods.keys() == ONLY_IN_A_SHELL
    assert [name for name, method in methods.items() if not inspect.getdoc(method)] == []


def test_importing_the_package_loads_only_the_standard_library():
    program = "import sys; old = {*sys.modules}; from trainonce import connect; print(*sys.modules.keys() - old)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"trainonce"}


def test_with_only_a_jobs_copy_of_the_package_connect_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "orchestrator.sdk.lab", None)
    with pytest.raises(trainonce.TrainonceError, match="needs trainonce installed in this environment"):
        trainonce.connect()


def test_a_dict_is_the_campaign_that_the_command_line_reads_from_a_file(lab, sdk):
    assert (names(sdk.submit(CAMPAIGN, dry_run=True).arms), sdk.status()) == (["lr=0.0001", "lr=0.0003"], [])
    sdk.submit(CAMPAIGN, hold=True)
    lab.campaign(**CAMPAIGN, arms=None)
    assert "Nothing is new" in lab.submit().out
    assert [arm.new for arm in sdk.submit("campaign.yaml").arms] == [False, False]
    assert sdk.results("c") == lab.json("results", "c")


def test_a_dict_may_hold_paths_ranges_tuples_and_numpys_numbers(lab, sdk):
    given = {"root": Path("elsewhere"), "seeds": range(1, 2), "grid": {"lr": np.array([0.5]), "n": (np.int64(3),)}}
    sdk.submit({**CAMPAIGN, **given}, set={"params.text": "1e3: é", "resources.time": "2h"}, hold=True)
    arm = sdk.show("c")
    assert (arm.name, arm.params) == ("lr=0.5-n=3-s1", {"lr": 0.5, "n": 3, "text": "1e3: é"})
    assert Path(arm.directory).is_relative_to(lab.project / "elsewhere")


def test_where_takes_the_values_of_python(sdk):
    arms = {"a": {"params": {"x": True}}, "b": {"params": {"x": [0.9, 0.95]}}, "d": {"params": {"x": "text"}}}
    sdk.submit({**CAMPAIGN, "grid": None, "params": {"lr": 3e-4}, "arms": arms}, hold=True)
    assert [names(sdk.status(where={"x": value})) for value in (True, [0.9, 0.95], "text")] == [["a"], ["b"], ["d"]]
    assert names(sdk.status(where={"lr": np.float64(3e-4)})) == names(sdk.status(where="lr<1e-3")) == [*arms]


def test_mistakes_raise_our_own_errors(sdk):
    sdk.submit(CAMPAIGN, hold=True)
    mistakes = [
        (SpecError, "until", lambda: sdk.submit({**CAMPAIGN, "until": "soon"})),
        (BadInputError, "cannot be part of a campaign", lambda: sdk.submit({**CAMPAIGN, "params": {"x": object()}})),
        (BadInputError, "cannot be part of a campaign", lambda: sdk.submit({**CAMPAIGN, "params": {(1, 2): 3}})),
        (BadInputError, "missing.yaml", lambda: sdk.submit("missing.yaml")),
        (ConflictError, "command", lambda: sdk.submit({**CAMPAIGN, "command": "true"})),
        (NotFoundError, "nothing", lambda: sdk.results("nothing")),
        (BadInputError, "c means 2 arms", lambda: sdk.show("c")),
        (BadInputError, "state", lambda: sdk.status(state="asleep")),
        (BadInputError, "to", lambda: sdk.rollback("lr=0.0001", -1)),
    ]
    for kind, said, mistake in mistakes:
        with pytest.raises(kind, match=said):
            mistake()


def test_wait_gives_up_at_its_timeout_and_cancels_nothing(sdk):
    sdk.submit(CAMPAIGN, hold=True)
    with pytest.raises(TimeoutError, match="2 arms have not ended"):
        sdk.wait("c", timeout=0)
    assert [arm.state for arm in sdk.status()] == ["held", "held"]


def test_a_metric_that_is_not_finite_is_a_float(lab, sdk):
    showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(2, "finished")], 2, metrics=lambda _: {"x": "NaN"})
    sdk.reindex(lab.folder / "runs")
    assert [math.isnan(row["metrics"]["x"]) for row in (*sdk.results(), *sdk.updates("a"))] == [True] * 3


def keep_house(sdk):
    sdk.submit(CAMPAIGN, hold=True)
    sdk.rename("lr=0.0001", "kept")
    sdk.tag("c", "paper", "old")
    sdk.tag("kept", remove="old")
    sdk.note("kept", "The one.")
    sdk.amend("kept", set={"until": 7})
    sdk.cancel("lr=0.0003")
    sdk.archive("lr=0.0003")
    (arm,) = sdk.status("c")
    assert (arm.name, arm.tags, arm.note, arm.until) == ("kept", ["paper"], "The one.", 7)
    assert [row["name"] for row in sdk.results(archived=True, tag="old", where={"lr": 3e-4})] == ["lr=0.0003"]
    assert [group["arms"] for group in sdk.results(group=True)] == [["kept"]]
    sdk.archive("c", undo=True)
    assert (sorted(names(sdk.du())), sdk.clean()) == (["kept", "lr=0.0003"], [])
    assert (names(sdk.delete("kept", dry_run=True)), len(sdk.status())) == (["kept"], 2)
    sdk.delete("kept")
    assert names(sdk.status()) == ["lr=0.0003"]


def test_housekeeping(sdk):
    keep_house(sdk)
    assert sdk.events("c")[0].kind == "submitted"


@pytest.mark.processes
def test_the_same_through_a_service(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")
    with lab.service() as service:
        monkeypatch.setenv("TRAINONCE_URL", service.url)
        with trainonce.connect() as sdk:
            keep_house(sdk)
            assert (type(sdk.backend).__name__, sdk.backend.names("c/")) == ("Client", ["c/lr=0.0003"])


@pytest.mark.processes
def test_a_campaign_is_trained_compared_exported_and_rolled_back(lab, sdk):
    file = campaigns.write(lab, until=4, checkpoints={"every": 2}, evaluate=campaigns.grading(lab))
    sdk.submit(file)

    assert [arm.state for arm in sdk.wait("c", timeout=300)] == ["completed"]

    (row,) = sdk.results("c")
    assert (row["update"], row["metrics"]["loss"], row["metrics"]["rare"], campaigns.graded(lab)) == (4, 0.25, 1, [4])
    assert [each["metrics"] for each in sdk.updates("a", metrics="loss")] == [{"loss": 1 / n} for n in (1, 2, 3, 4)]
    assert sdk.logs("a", supervisor=True) == lab.cli("logs", "a", "--supervisor").out
    assert [(each.update, each.status) for each in sdk.verify("a")] == [(2, "valid"), (4, "valid")]
    sdk.export("a", out="weights", update=2)
    assert (lab.project / "weights/model.safetensors").exists()
    sdk.rollback("a", 2)
    sdk.wait("a", timeout=300)
    assert campaigns.trained(lab) == [1, 2, 3, 4, 3, 4]
