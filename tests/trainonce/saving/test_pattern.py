import pytest

from trainonce.saving.pattern import Pattern


@pytest.mark.parametrize(
    ("text", "present", "expected"),
    [
        ("checkpoint-{update}", ["checkpoint-9", "checkpoint-10", "checkpoint-0", "tmp-checkpoint-11"], [1, 0]),
        (
            "v*/checkpoint-{update}",
            ["v9-a/checkpoint-5", "v10-b/checkpoint-5", "v10-b/checkpoint-4", "checkpoint-7"],
            [1, 0, 2],
        ),
        ("*_s{update}.pt", ["a_s2_s30.pt", "b_s4.pt", "b_s5.pt.tmp", ".b_s6.pt"], [0, 1]),
        ("iter_{update:07d}", ["iter_0000100", "iter_12345678", "iter_x"], [1, 0]),
        ("orbax/{update}/", ["orbax/250", "orbax/300.orbax-checkpoint-tmp-1", "orbax/best"], [1, 0]),
        ("[a].{update}/model", ["[a].3/model", "[a]x4/model", "a.5/model"], [0]),
    ],
)
def test_checkpoints_are_found_newest_first_and_what_we_publish_is_found_too(tmp_path, text, present, expected):
    for name in present:
        (tmp_path / name).mkdir(parents=True)
    pattern = Pattern(text)

    assert [found.name for found in pattern.find(tmp_path)] == [present[index] for index in expected]

    (tmp_path / pattern.literal(10**9)).mkdir(parents=True)
    assert pattern.find(tmp_path)[0].update == 10**9
