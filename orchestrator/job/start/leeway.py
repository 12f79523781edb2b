"""What an arm's settings say about the number of ranks that one of its jobs may have."""

import re

from orchestrator.model.arm import ArmSpec
from orchestrator.model.resources import Resources
from trainonce.rescaling import Leeway

_FOR_THE_LAUNCHER = re.compile(
    r"--(nproc[-_]per[-_]node|nnodes|num[-_](processes|gpus|nodes|machines)|(trainer\.)?(devices|num_nodes))[= ]+"
    r"(\$\(\(.*?\)\)|\{\{.*?\}\}|\S+)|\bnum_(processes|machines): .*"
)
_THE_NUMBER = re.compile(
    r"\{\{\s*(world_size|nodes|ranks)\s*\}\}|WORLD_SIZE|TRAINONCE_NODES|SLURM_\w*(GPUS|NTASKS|NODES)"
)


def leeway_of(spec: ArmSpec, shape: Resources, saved_by: int | None) -> Leeway | None:
    """None for an arm that keeps its number. A parent may have been given another since its branch was submitted."""
    if not (spec.in_shape(shape).changes_ranks or (spec.branch and saved_by not in (None, shape.world_size))):
        return None
    command = " ".join(spec.command) if isinstance(spec.command, list) else spec.command or ""
    texts = (command, *spec.setup, *spec.env.values(), *spec.exports.values(), *spec.templates.values())
    reads = not spec.trainer and any(_THE_NUMBER.search(_FOR_THE_LAUNCHER.sub("", text)) for text in texts)
    reader = "the campaign file" if reads else None
    return Leeway(spec.written_for, spec.resources.world_size, shape.world_size, reader)
