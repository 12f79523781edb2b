# It stops at 12,000. After `amend --set until=12510` the framework resumes at the wrong rate, and the arm fails.
# `amend --set params.schedule_origin=run --accept REASON` and `resume` then carry it to its end.
campaign: yaml-framework
command: python3 framework.py {{render.config}}
render: {config: config.yaml}
params: {schedule_origin: stage}
checkpoints:
  path: checkpoints/{update}
  require: [state.json, model_config.json]
  latest: {checkpoints/latest.txt: "{update}"}
stop: {by: "file:{{output}}/kill-switch"}
watch:
  update: 'iteration: (?P<update>\d+) .* lm_loss: (?P<loss>\S+) \| lr: (?P<lr>\S+)'
resources: {time: 5m}
until: 12000
arms:
  base: {}
