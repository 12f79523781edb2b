# First: pip install lightning
campaign: lightning
command: python3 train.py {{output}}
resources: {time: 5m}
arms:
  base: {}
