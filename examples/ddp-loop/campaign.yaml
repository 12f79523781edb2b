# First: python3 prepare.py ../../README.md
campaign: ddp-loop
command: >-
  torchrun --standalone --nproc_per_node=2 train.py
  --tag {{params.tag}} --steps {{until}} --muon-on {{params.muon_on}}
resume_args: --resume {{checkpoint}}
params: {tag: base, muon_on: hidden}
# Inside the code folder, so it is linked and not copied. Every job checks its content again.
inputs: {tokens: data/tokens.bin}
links: {runs: "{{output}}"}
checkpoints:
  path: runs/{{params.tag}}_s{update}.pt
watch:
  update: 'step (?P<update>\d+) \| loss (?P<loss>\S+) \| lr (?P<lr>\S+)'
  fail: could not load the optimizer state
resources: {ranks: 2, time: 5m}
until: 300
arms:
  base: {}
