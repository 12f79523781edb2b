# Warm-up, stable, decay: trunks at a constant rate, and a cooldown from each while it trains on.
campaign: wsd
command: >-
  torchrun train.py --lr {{params.lr}} --decay {{params.decay}} --seed {{seed}} --output_dir {{output}}
params: {decay: false}
seeds: [1, 2, 3]
resources: {time: 1h}
evaluate:
  command: python eval.py {{checkpoint}} --json {{result}}
  every: 2000
  resources: {time: 30m}
checkpoints: {best: {metric: accuracy, mode: max}}
arms:
  trunk: {grid: {lr: [1e-4, 3e-4]}, until: 20000}
  cooldown: {grid: {lr: [1e-4, 3e-4]}, from: trunk@8000, until: 10000, params: {decay: true}}
