"""The variables and the umask that a job starts with, and which of a shell's variables are none of a job's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

# These change what Slurm's commands do, or describe the job or the rank that we happen to run in.
_OF_THE_SCHEDULER = re.compile(
    r"(SLURM|SLURMD|SBATCH|SRUN|SALLOC|SQUEUE|SACCT|SCANCEL|SCONTROL|PMI|PMIX|SUBMITIT|TORCHELASTIC|TRAINONCE)_.*"
    r"|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
# These describe one login, or lead to sockets that go with it.
_OF_THE_TERMINAL = re.compile(
    r"TERM|COLORTERM|LINES|COLUMNS|(WAYLAND_)?DISPLAY|XAUTHORITY|WINDOW(ID)?|STY|GPG_TTY|(OLD)?PWD|SHLVL|_"
    r"|SSH_(TTY|CLIENT|CONNECTION|AUTH_SOCK|AGENT_PID)|XDG_RUNTIME_DIR|DBUS_SESSION_BUS_ADDRESS"
    r"|TMUX|(TERM|TMUX|XDG_SESSION|VSCODE)_.*"
)
# Where a command runs, and how it finds the controller and shows it who it is. Some of that expires.
_ALWAYS_TODAYS = ("HOSTNAME", "SLURM_CONF_SERVER", "SLURM_JWT", "KRB5CCNAME")


@dataclass(frozen=True)
class Environment:
    variables: Mapping[str, str]
    umask: int

    def differences(self, other: "Environment") -> list[str]:
        """By name alone, since any value may be a secret."""
        names = {name for name, _ in self.variables.items() ^ other.variables.items()}
        return [*(["the umask"] if self.umask != other.umask else []), *sorted(names)]


def worth_recording(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if not (_OF_THE_SCHEDULER.fullmatch(name) or _OF_THE_TERMINAL.fullmatch(name) or name in _ALWAYS_TODAYS)
    }


def for_a_command(
    recorded: Mapping[str, str] | None, today: Mapping[str, str], pinned: Mapping[str, str]
) -> dict[str, str]:
    """For one of the scheduler's commands, and so for the job that it queues. With no record, today's will do."""
    access = {name: today[name] for name in _ALWAYS_TODAYS if name in today}
    return {**(worth_recording(today) if recorded is None else recorded), **access, **pinned}
