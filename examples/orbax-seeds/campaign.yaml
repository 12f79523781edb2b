# On slow storage, the last save of three seeds is still in flight when the script exits with 0. Those arms fail.
# Mend train.py, then `amend slow --accept REASON` and `resume orbax-seeds`: they carry on from step 250.
campaign: orbax-seeds
command: python3 train.py --out {{output}} --seed {{seed}} --steps {{until}} --slow-storage {{params.delay}}
checkpoints:
  path: orbax/{update}
watch:
  update: step=(?P<update>\d+) loss=(?P<loss>\S+)
resources: {time: 5m}
until: 300
arms:
  quick: {seeds: [1, 2], params: {delay: 0}}
  slow: {seeds: [3, 4, 5], params: {delay: 4}}
