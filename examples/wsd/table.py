"""Reads the campaign's results and curves into pandas."""

import pandas

import trainonce

with trainonce.connect() as lab:
    results = pandas.json_normalize(lab.results("wsd"))
    curves = pandas.json_normalize(lab.updates("wsd", metrics="accuracy"))

print(results.groupby(["params.decay", "params.lr"])["metrics.accuracy"].agg(["mean", "std"]))
print(curves.dropna().pivot(index="update", columns="arm", values="metrics.accuracy"))
