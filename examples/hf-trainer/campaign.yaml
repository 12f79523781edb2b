# The script is not changed, and this file says nothing about its checkpoints: the hook finds out.
campaign: hf-trainer
command: >-
  python3 train.py --text {{inputs.text}} --output_dir {{output}} --seed {{seed}} --use_cpu
  --max_steps 60 --learning_rate 3e-3 --warmup_steps 5 --report_to none
inputs: {text: ../../README.md}
resources: {time: 5m}
checkpoints: {every: 25}
arms:
  small: {}
