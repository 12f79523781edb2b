# Run `python prepare.py FOLDER` first. To move this arm, see docs/how-to/train-in-an-interactive-job.md
# and docs/how-to/move-to-another-cluster.md.
include: [science.yaml, hardware.yaml]
campaign: episodic-memory
arms:
  M1: {params: {recent: 9}}
  M2: {params: {recent: 5}}
