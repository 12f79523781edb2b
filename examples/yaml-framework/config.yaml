checkpoints_path: "{{output}}/checkpoints"
kill_switch_path: "{{output}}/kill-switch"
checkpoint_interval: 1000
stop_at: {{until}}
stages: [1, 9948]
schedule: {peak: 3.0e-4, floor: 3.0e-5, warmup: 500, steps: 12510}
schedule_origin: {{params.schedule_origin}}
seconds_per_step: 0.0005
