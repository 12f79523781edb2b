import pytest

from orchestrator.doctor.slurm import SlurmChecks
from orchestrator.model.resources import Resources


@pytest.mark.parametrize(
    ("resources", "check", "words"),
    [
        ({"account": "other"}, "account", "one of yours: lab"),
        ({"partition": "theirs"}, "account", "does not take the account lab"),
        ({"qos": "long"}, "qos", "debug,normal"),
        ({"qos": "debug", "time": "1h"}, "time", "the QoS debug allows 30m"),
        ({"qos": "debug"}, "limits", "no room for a standby"),
        ({"time": "3d"}, "time", "the account lab allows 48h"),
    ],
)
def test_the_limits_of_accounts_are_read(resources, check, words):
    replies = {
        "config": "AccountingStorageType   = accounting_storage/slurmdbd\nAccountingStorageEnforce = associations\n",
        "partition": "PartitionName=main Default=YES MaxTime=UNLIMITED QoS=N/A\nPartitionName=theirs AllowAccounts=x\n",
        "--Node": "n1|16|64000|gpu:a100:4(S:0-1)\n",
        "associations": "lab||debug,normal||2-00:00:00|\n",
        "user": "lab\n",
        "qos": "normal||\ndebug|00:30:00|1\n",
    }
    checks = SlurmChecks(lambda *command: next(replies[word] for word in command if word in replies))
    found = [each for each in checks.of_a_request(Resources(**resources)) if each.status != "ok"]
    assert any(each.check == check and words in f"{each.message} {each.fix}" for each in found), found
