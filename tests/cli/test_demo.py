import pytest


@pytest.mark.cold
@pytest.mark.alone  # one command starts DeepSpeed four times or more, and sizes its jobs by the machine's speed
def test_the_demo_tells_its_whole_story(lab):
    said = lab.process("demo", "--folder", lab.folder / "demo").out
    for part in ("stopped for the time limit", "nothing was queued", "Fell back to", "The weights are identical."):
        assert part in said
