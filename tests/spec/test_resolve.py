import pytest

from orchestrator.errors import SpecError


@pytest.mark.parametrize(
    ("name", "template", "cause"),
    [
        ("a.yaml", "a: 1\n{{params.x}}\nb: 2", "a.yaml:2: This cannot be read as YAML"),
        ("a.toml", "a = {{params.x}}", "null"),
    ],
)
def test_a_rendered_file_that_could_not_be_read_is_refused_at_submit(lab, arms, name, template, cause):
    lab.write(name, template)
    with pytest.raises(SpecError, match=cause):
        arms(f"{{campaign: c, command: x, params: {{x: null}}, render: {{it: {name}}}, arms: {{a: }}}}")


@pytest.mark.parametrize("option", ["--gpus-per-task=2", "--gpus=6", "--gpus-per-node=2", "--gres=gpu:a100:1"])
def test_an_option_that_contradicts_gpus_is_refused(arms, option):
    with pytest.raises(SpecError, match="does not come to the 4 on each node"):
        arms(f"{{campaign: c, command: x, resources: {{nodes: 2, gpus: 4, sbatch: ['{option}']}}, arms: {{a: }}}}")


@pytest.mark.processes
def test_on_this_machine_an_arm_sees_only_the_gpus_that_it_asks_for(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    lab.campaign(
        command='echo "[${CUDA_VISIBLE_DEVICES-all}]"', arms={"a": {}, "b": {"seed": 1, "resources": {"gpus": 1}}}
    )
    assert "a: It asks for no GPU, so it will see none" in lab.submit().out
    lab.wait(), lab.wait(arm="b")
    assert [lab.cli("logs", arm).out for arm in "ab"] == ["[]\n", "[5]\n"]


def test_a_render_file_is_any_text_in_utf8(lab, arms):
    def template(data):
        (lab.project / "a.txt").write_bytes(data)
        return arms("{campaign: c, command: x, render: {it: a.txt}, arms: {a: }}")["a"].templates["it"]

    assert template("\x1b[1mé\r\n".encode("utf-8-sig")) == "\x1b[1mé\n"
    with pytest.raises(SpecError, match=r"a\.txt:1: This line is not valid UTF-8"):
        template("é".encode("utf-16"))
