import json
from pathlib import Path

from PIL import Image

from grounding_zoo.studies.planner import Planner, StudyOptions
from grounding_zoo.studies.schema import Study

CONFIG = "lgfpn_tiny_shapes"


def write_split(name, text="the red square", directory="data"):
    """Write a JSON Lines split with two images."""
    Path(directory).mkdir(exist_ok=True)
    lines = []
    for index in range(2):
        Image.new("RGB", (32, 32), (sum(name.encode()) % 256, index, 0)).save(f"{directory}/{name}{index}.png")
        lines.append(json.dumps({"image": f"{name}{index}.png", "text": text, "box": [4, 4, 20, 20]}))
    Path(directory, f"{name}.jsonl").write_text("\n".join(lines))


def write_dataset(directory="data"):
    for name in ("train", "val", "test"):
        write_split(name, directory=directory)


def plan_study(options=None, dataset="jsonl", **study):
    planner = Planner(Path("study"), StudyOptions(**{"data_root": Path("data")} | (options or {})))
    runs = planner.plan(Study(config=CONFIG, dataset=dataset, **study))
    assert not planner.missing_input_errors
    return runs


def get_job_keys(**study):
    """Return the keys of the training and the evaluation of a study with one run."""
    (run,) = plan_study(**study)
    return run.evaluation_job.dependencies[0].directory.name, run.evaluation_job.directory.name
