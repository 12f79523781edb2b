from orchestrator.schemas.filters import Selection
from orchestrator.schemas.station import Sight
from orchestrator.sdk.connection import connect
from orchestrator.sdk.fleet.memory import ClusterMemory


def test_a_command_that_runs_for_long_does_not_undo_what_others_have_seen(lab, tmp_path):
    lab.campaign(command="true", arms={"a": {"seed": 1}, "b": {"seed": 2}})
    lab.submit("--hold")
    with connect() as backend:
        a, b = backend.arms().items
    long, short, last = (ClusterMemory(tmp_path / "leo.json", "leo") for _ in range(3))

    long.note([], Selection(), Sight(arms=[a, b]))
    short.note([], Selection(), Sight(arms=[a, b.model_copy(update={"update": 7})]))
    long.note_arm(a.model_copy(update={"archived": True}))

    seen = last.recall([], Selection(archived=True)).arms
    assert [(arm.name, arm.update, arm.archived) for arm in seen] == [("a", 0, True), ("b", 7, False)]
