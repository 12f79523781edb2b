"""A bad campaign file gets exit 2 with file, line and cause, and nothing is recorded or queued."""

import pytest

from orchestrator.errors import SpecError

GOOD = "campaign: c\ncluster: local\ncommand: train\narms:\n  a: {}\n"
TRAINER = "campaign: c\ncluster: local\narms: {a: {}}\ntrainer:\n  data: corpus.txt\n  schedule: {updates: 9}\n"
CASES = [
    (GOOD + "resources: {gpus: 2\nuntil: 4\n", 7, "not valid YAML"),
    (GOOD + "params:\n\tlr: 1\n", 7, "not tabs"),
    ('// old\n{"campaign": "c"}', 2, "starts with #, not //"),
    (GOOD + "command: again\n", 6, "given twice, first on line 3"),
    (GOOD + "resourses: {}\n", 6, "Did you mean resources?"),
    (GOOD + "  b:\n    resources:\n      gpu: 2\n", 8, "Did you mean gpus?"),
    (GOOD + "resources:\n  gpus: two\n", 7, "must be a whole number, not 'two'"),
    (GOOD + "resources:\n  nodes: true\n", 7, "must be a number"),
    (GOOD + "resources:\n  time: soon\n", 7, "not a time limit"),
    (GOOD + "resources:\n  sbatch:\n    - --exclusive\n    - --array=1-9\n", 9, "--array cannot be set"),
    (GOOD + "resources: 3\n", 6, "must be a mapping"),
    (GOOD + "until: 0\n", 6, "greater than or equal to 1"),
    (GOOD + "stop: {margin: 90}\n", 6, "Give it units"),
    (GOOD + "checkpoints: {keep: none}\n", 6, "`auto`, `all`, or a whole number"),
    (GOOD + "gate: check {{params.lr}}\nparams: {rl: 1}\n", 6, "{{params.lr}} has no value"),
    (GOOD + "checkpoints: {path: 'step-{{update}}'}\n", 6, "may hold {update} once, in single braces"),
    (GOOD + "checkpoints: {path: '/runs/{update}'}\n", 6, "inside the output folder"),
    (GOOD + "checkpoints: {path: '{{checkpoint}}/{update}'}\n", 6, "{{checkpoint}} has no value"),
    (GOOD + "checkpoints: {require: [../x]}\n", 6, "inside the checkpoint"),
    (GOOD + "stop: {by: 'signal:KILL'}\n", 6, "not a signal that a script can catch"),
    (GOOD + "stop: {by: 'file:corpus.txt'}\n", 6, "corpus.txt exists already"),
    (GOOD + "links: {corpus.txt: /tmp}\n", 6, "the code has a file or folder of that name"),
    (GOOD + "resume_args: --resume {checkpoint}\n", 6, "write {{checkpoint}}"),
    (GOOD + "stop: {by: asking}\n", 6, "`signal:NAME` or `file:PATH`"),
    (GOOD + "watch: {update: 'step (\\d+)'}\n", 6, "needs a group named update"),
    (GOOD + "watch: {fail: 'cold('}\n", 6, "not a regular expression"),
    (GOOD + "watch: {fail: 'cold|'}\n", 6, "every line"),
    (GOOD + "after: {command: x, resources: {nodes: 2}}\n", 6, "runs on one node"),
    (GOOD + "gate: check {{until}}\n", 6, "Set `until`"),
    (GOOD + "links:\n  runs: {{output}}\n", 7, "needs quotes"),
    (GOOD + "links: {../up: /tmp}\n", 6, "inside the working folder"),
    (GOOD + "env: {2FAST: 1}\n", 6, "not the name of an environment variable"),
    (GOOD + "inputs:\n  data: nowhere.txt\n", 7, "nowhere.txt cannot be read"),
    (GOOD + "include: nowhere.yaml\n", 6, "nowhere.yaml cannot be read"),
    (GOOD + "include: campaign.yaml\n", 6, "including itself"),
    (GOOD + "root: $NOT_SET_ANYWHERE/runs\n", 6, "$NOT_SET_ANYWHERE, which is not set"),
    (GOOD + "root: corpus.txt/runs\n", 6, "not a folder that you can write to"),
    (GOOD + "root: /proc/runs\n", 6, "/proc is not a folder that you can write to"),
    (TRAINER + "command: train\n", 7, "or `trainer`, not both"),
    (GOOD + "code: nowhere\n", 6, "not a folder"),
    (GOOD + "  ../escape: {}\n", 6, "slash"),
    (GOOD + "  b: {cluster: lcal}\n", 6, "Did you mean local?"),
    (GOOD + "seeds: [1, 1]\n", 5, "Two arms would be named a-s1"),
    (GOOD + "seed: 1\nseeds: [2]\n", 7, "not both"),
    (GOOD + "params: {x: .nan}\n", 6, "not a finite number"),
    (GOOD + "params: !!python/object/apply:os.getcwd []\n", 6, "params"),
    (GOOD + "params: &self {again: *self}\n", 6, "holds itself"),
    (GOOD.replace("command: train\n", ""), 1, "either `command`"),
    (GOOD.replace("campaign: c\n", ""), 1, "campaign is required"),
    ("", 1, "arms is required"),
    ("- a list\n", 1, "must be a mapping"),
    (TRAINER + "until: 10\n", 7, "beyond the schedule"),
    (TRAINER + "  model:\n    gpt: {width: 10, heads: 3}\n", 8, "multiple of heads"),
    (TRAINER + "  model: {gpt: {context: 500}}\n", 5, "has 100 bytes, and one sample takes 501"),
    (TRAINER + "  optimizer: {name: sgd}\n", 7, "must be 'adamw'"),
]


@pytest.mark.parametrize(("text", "line", "cause"), CASES, ids=[cause for *_, cause in CASES])
def test_the_error_names_file_line_and_cause(lab, arms, text, line, cause):
    lab.write("corpus.txt", "x" * 100)
    lab.write("campaign.yaml", text)

    with pytest.raises(SpecError) as caught:
        arms(None)

    assert str(caught.value).startswith(f"{lab.file}:{line}: ")
    assert cause in str(caught.value)
    assert not (lab.project / "runs").exists()


@pytest.mark.parametrize("fault", ["until: [", "until: 0", "  b: {inputs: {data: nowhere.txt}}"])
def test_nothing_of_a_bad_file_is_recorded_or_queued(lab, fault):
    lab.write("campaign.yaml", GOOD.replace("train", "echo") + fault)

    assert lab.submit(expect=2).err.startswith(f"{lab.file}:6: ")
    assert (lab.json("status"), (lab.project / "runs").exists(), (lab.home / "local").exists()) == ([], False, False)


def test_all_errors_are_shown_once_each_in_the_file_that_has_them(lab):
    common = lab.write("common.yaml", "# shared\nuntil: never\n")
    lab.write("campaign.yaml", GOOD + "  b: {sead: 1}\ninclude: common.yaml\n")

    errors = lab.submit(expect=2).err.splitlines()

    assert [error.partition(": ")[0] for error in errors] == [f"{lab.file}:6", f"{common}:2"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "until"], "KEY=VALUE"),
        (["--set", "resources.tme=1h"], "--set resources.tme=1h: resources.tme is not a known key. Did you mean time?"),
        (["--duplicate", " "], "needs a reason"),
        (["b"], "no arm b"),
    ],
)
def test_bad_arguments_are_bad_input_too(lab, arguments, cause):
    lab.write("campaign.yaml", GOOD)
    assert cause in lab.submit(*arguments, expect=2).err
    assert lab.json("status") == []


def test_a_file_that_is_missing_or_not_text_is_named(lab):
    assert "campaign.yaml: It cannot be read" in lab.submit(expect=2).err
    for data, said in {
        b"campaign: c\ncommand: caf\xe9\n": "2: This line is not valid UTF-8",
        "campaign: 模型模型模型模型\n\ncommand: \x1b\n".encode(): "3: This line holds a control character",
        GOOD.encode("utf-32"): "1: This line holds a control character. Is it the right file, and saved as UTF-8?",
    }.items():
        lab.file.write_bytes(data)
        assert f"campaign.yaml:{said}" in lab.submit(expect=2).err
