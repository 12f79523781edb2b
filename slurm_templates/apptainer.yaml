# Runs the command, the gate, `after` and `evaluate` in an Apptainer container. `setup` runs outside it, so that is the place
# for `module load apptainer`. The image needs bash and python3, and nothing of ours. Name it by its absolute path:
#
#   boxed:
#     template: apptainer
#     exports: {IMAGE: $HOME/images/torch.sif}
#
# This has not been run at any centre, nor on a GPU. docs/reference/clusters.md says what has been run.
#
# Sources: https://apptainer.org/docs/user/latest/bind_paths_and_mounts.html, and `apptainer exec --help` of 1.4.5.
template: generic
exports:
  # More options for `apptainer exec`, split at spaces: --rocm for AMD, or further --bind. --nv does no harm on a
  # node with no GPU. Leave out --cleanenv and --containall: the command finds its job through the environment.
  CONTAINER_OPTIONS: --nv
wrap: >-
  apptainer exec $CONTAINER_OPTIONS --bind "$TRAINONCE_PATHS" --pwd "$PWD"
  "${IMAGE:?is not set. Give the absolute path of the container image as exports.IMAGE}"
