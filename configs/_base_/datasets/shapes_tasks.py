# Generated scenes with four tasks, written to data/shapes on first use.
dataset = dict(name="shapes_tasks", readers=[dict(type="COCOTasks", numbers=[1, 2, 7, 10])], metrics=["TaskAP"])
