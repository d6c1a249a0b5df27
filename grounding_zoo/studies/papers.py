"""Reads and plans a paper's tables, which projects/PAPER/tables.py defines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from grounding_zoo import catalog
from grounding_zoo.configuration.loader import read_config_file
from grounding_zoo.configuration.schema import validate_as
from grounding_zoo.errors import ZooError, make_unknown_name_error
from grounding_zoo.studies.planner import Planner
from grounding_zoo.studies.runner import StudyPlan, describe_max_iters
from grounding_zoo.studies.schema import Study

Scale = Literal["full", "mini"]
MINI_SCALE_NOTE = "These results use synthetic data and tiny models, and are not comparable with published results."


def read_tables(paper: str, names: Sequence[str] = ()) -> dict[str, Study]:
    """Return the tables of ``paper`` that are in ``names``, or all of them if ``names`` is empty."""
    files = catalog.list_table_files()
    if paper not in files:
        raise make_unknown_name_error("paper", paper, files)
    tables = {name: validate_as(Study, data, "study") for name, data in read_config_file(files[paper]).items()}
    if unknown_names := [name for name in names if name not in tables]:
        raise make_unknown_name_error(f"table of {paper}", unknown_names[0], tables)
    return {name: tables[name] for name in names or tables}


def plan_tables(tables: dict[str, Study], scale: Scale, seeds: int | None, planner: Planner) -> list[StudyPlan]:
    """Plan each table. If ``weights_dir`` has any official checkpoint, only evaluate the rows that have one."""
    weights_dir = planner.options.weights_dir
    if weights_dir and scale == "mini":
        raise ZooError("--scale mini does not accept --weights-dir.")
    if weights_dir and not weights_dir.is_dir():
        raise ZooError(f"--weights-dir {weights_dir} is not a directory.")
    is_evaluation_only = any(planner.find_weights(row) for study in tables.values() for row in study.rows)
    plans = []
    for name, study in tables.items():
        skipped: dict[str, str] = {}
        note = ""
        if scale == "mini":
            if study.mini is None:
                continue
            note = f"{MINI_SCALE_NOTE} {study.mini.schedule}"
            study, skipped = study.to_mini_scale()
        elif is_evaluation_only:
            missing_rows = [row for row in study.rows if not planner.find_weights(row)]
            skipped = {row.name: f"{row.weights or 'a checkpoint'} is not in {weights_dir}" for row in missing_rows}
            study = study.without_rows(skipped)
            note = "These results are from evaluating the official weights."
        if not is_evaluation_only:
            note = f"{note} {describe_max_iters(planner.options.max_iters)}".strip()
        study = study.model_copy(update={"seeds": seeds or study.seeds})
        runs = planner.plan(study) if study.rows else []
        plans.append(StudyPlan(study, Path(planner.directory, name), runs, skipped, note))
    if not plans:
        raise ZooError(f"With --scale mini, {' and '.join(tables)} would duplicate another table, and is not run.")
    return plans
