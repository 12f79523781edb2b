# It fails at update 50, out of memory. Add --recompute with `amend --set command=... --accept REASON`, and resume.
campaign: megatron-style
cluster: north
command: >-
  accelerate launch --multi_gpu --num_machines {{nodes}} --machine_rank {{node_rank}} --num_processes {{world_size}}
  --main_process_ip {{master_addr}} --main_process_port {{master_port}} --same_network
  pretrain.py --save {{output}} --train-iters {{until}}
resume_args: --load {{checkpoint}}
checkpoints:
  path: v*/checkpoint-{update}
stop: {by: "signal:TERM"}
watch:
  update: 'iteration +(?P<update>\d+)/.* learning rate: (?P<lr>\S+) \| lm loss: (?P<loss>\S+)'
policy: {start_within: 6h}
after:
  command: python3 convert.py {{checkpoint}} {{output}}/hf
  resources: {time: 30m}
resources: {nodes: 2}
until: 80
arms:
  base: {}
