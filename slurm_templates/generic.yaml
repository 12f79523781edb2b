# The profile behind the built-in cluster `slurm`. It names no partition, account or time, so the site's
# defaults apply, and each allocation reads the limit that it was granted.
scheduler: slurm
resources:
  nodes: 1
