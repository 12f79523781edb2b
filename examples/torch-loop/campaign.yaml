campaign: torch-loop
command: python3 train.py --out {{output}}
resources: {time: 5m}
arms:
  base: {}
