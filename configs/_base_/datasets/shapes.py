# Generated scenes with referring expressions, written to data/shapes on first use.
dataset = dict(
    name="shapes",
    readers=[dict(type="Refer", name="refcoco", splitter="unc")],
    metrics=["ReferringMetric"],
)
