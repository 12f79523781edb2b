# The profile behind the built-in cluster `slurm`. It names no partition, account or time, so the site's
# defaults apply, and each allocation reads the limit that it was granted. It sets no variable, since it cannot
# know where a site's scratch is or whether its nodes are online. It has not been run at any centre.
#
# To describe your own centre, start from a copy of leonardo.yaml; see docs/reference/clusters.md.
scheduler: slurm
resources:
  nodes: 1
