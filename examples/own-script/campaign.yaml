# A script of one's own, in jobs of ten seconds: trainonce submit examples/own-script/campaign.yaml
campaign: line
command: python3 fit.py --lr {{params.lr}} --seed {{seed}}
resources: {time: 10s}
checkpoints: {every: 100}
arms:
  gentle: {params: {lr: 0.02}}
  bold: {params: {lr: 0.1}}
