import subprocess
import sys

RESTARTS = """
import copy, torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from trainer import cpu_adam
from trainonce.patches.cpu_adam import replay_cpu_adam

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


def test_cpu_adam_drifts_at_a_restart_unless_it_is_replayed(cpu_adam, forked):
    done = subprocess.run([sys.executable, "-c", RESTARTS], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == str([[False] * 3, [True] * 3])
