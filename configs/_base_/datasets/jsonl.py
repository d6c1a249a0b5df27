# Your own train.jsonl, val.jsonl and test.jsonl in --data-root.
dataset = dict(name="jsonl", root=".", readers=["JSONLines"], metrics=["ReferringMetric"])
