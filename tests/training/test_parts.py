import subprocess
import sys

import pytest

from trainer.schedule import cosine

pytestmark = pytest.mark.training

RESTARTS = """
import copy, torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from trainer import cpu_adam
from trainonce.replay import replay_cpu_adam

cpu_adam.load()

def train(restart, replay):
    torch.manual_seed(0)
    weights = torch.nn.Parameter(torch.randn(4096))
    optimizer = DeepSpeedCPUAdam([weights], lr=0.1)
    for step in range(1, 41):
        weights.grad = torch.randn(4096)
        optimizer.step()
        if step == restart:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), DeepSpeedCPUAdam([weights], lr=0.1)
            optimizer.load_state_dict(state)
            if replay:
                replay_cpu_adam(optimizer)
    return weights

unbroken = train(None, False)
print([[torch.equal(train(restart, replay), unbroken) for restart in (2, 5, 13)] for replay in (False, True)])
"""


def test_cpu_adam_drifts_at_a_restart_unless_it_is_replayed(cpu_adam):
    done = subprocess.run([sys.executable, "-c", RESTARTS], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == str([[False] * 3, [True] * 3])


def test_the_schedule_warms_up_and_decays_to_its_floor():
    rates = [cosine(update, peak=5e-6, updates=7704, warmup=232, min_ratio=0.1) for update in (116, 232, 3852, 7704)]
    assert rates == pytest.approx([2.5e-6, 5e-6, 2.86e-6, 5e-7], rel=1e-3)


@pytest.mark.parametrize("count", [1, 2, 37, 64])
def test_every_epoch_has_each_sample_once_in_an_order_of_its_own(tmp_path, count):
    from trainer.data import TextSamples

    (tmp_path / "text").write_bytes(bytes(range(2 * count + 1)))

    def starts(seed, position):
        return TextSamples(str(tmp_path / "text"), 2, seed).batch(position, count)[:, 0].tolist()

    orders = [starts(0, 0), starts(0, count), starts(1, 0)]
    assert [sorted(order) for order in orders] == [list(range(0, 2 * count, 2))] * 3
    assert count < 3 or orders[0] != orders[1] != orders[2] != orders[0]
