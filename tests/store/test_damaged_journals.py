import json
import os
import random

import pytest
from support import showcase
from support.garbling import garble, garble_a_value

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))


@pytest.mark.slow
def test_a_damaged_journal_stops_nothing_and_hides_no_other_arm(lab, database_url):
    for seed in range(ROUNDS):
        chance, jobs = random.Random(seed), [showcase.Job(4), showcase.Job(9, "finished")]
        journal = (
            showcase.write_arm(lab.folder / "runs", "c", f"a{seed}", jobs, 9, every=2, ended=7200).allocation(2).journal
        )
        entries = [json.loads(line) for line in journal.read_text().splitlines()]
        lines = [json.dumps(garble_a_value(each, chance) if chance.random() < 0.5 else each) for each in entries]
        journal.write_bytes(garble("\n".join([*lines, ""]).encode(), chance, times=seed % 3))

    showcase.load(lab)

    assert [arm["state"] for arm in lab.json("status")] == ["completed"] * ROUNDS
    for seed in range(ROUNDS):
        assert [each["update"] for each in lab.json("updates", f"a{seed}", "--redone")][:4] == [1, 2, 3, 4]
        lab.cli("updates", f"a{seed}", "--points", "4")
    assert lab.cli("show", "c").out.count("\nState     completed") == ROUNDS
    lab.cli("events", "c")
