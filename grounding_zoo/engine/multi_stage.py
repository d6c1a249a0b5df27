"""Multi-stage training, in which a stage may start from earlier stages' checkpoints."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from mmengine.dist import barrier, is_main_process
from mmengine.logging import MMLogger

from grounding_zoo.configuration.loader import ConfigOverrides, load_config, resolve_stage_config
from grounding_zoo.configuration.schema import Config, StageConfig
from grounding_zoo.engine.checkpoint_saver import list_run_files
from grounding_zoo.engine.compatibility import build_data_source
from grounding_zoo.engine.distributed import init_process_group
from grounding_zoo.engine.hooks.custom import check_custom_hooks
from grounding_zoo.engine.optim import build_optimization
from grounding_zoo.engine.trainer import TrainingResult, train
from grounding_zoo.engine.work_dir import STAGES_DIRECTORY, lock_work_dir
from grounding_zoo.errors import ZooError, make_unknown_name_error
from grounding_zoo.io.files import LAST_CHECKPOINT_NAME, read_json, write_json
from grounding_zoo.models.builder import build_model_from_config
from grounding_zoo.models.model import GroundingModel
from grounding_zoo.plugins import load_plugins
from grounding_zoo.registry import TRANSFORMS, WRAPPERS, build, resolve_component, validate_arguments
from grounding_zoo.utils.console import log_info
from grounding_zoo.utils.device import select_device
from grounding_zoo.utils.runtime import override_log_level


def train_stages(
    name: str | Path,
    overrides: ConfigOverrides,
    work_dir: Path | None = None,
    resume: bool = False,
    max_iters: int | None = None,
    device: str | None = None,
) -> Iterator[TrainingResult]:
    """Train a config's earlier stages, each in stages/NAME of the work directory, and then the config itself.

    An override applies to every stage that has the component it names. Initial weights thus apply to the stages that
    take none from an earlier one. The other arguments are those of ``train``.
    """
    load_plugins()
    final_config = load_config(name, overrides)
    if not final_config.stages:
        yield train(final_config, work_dir, resume, max_iters, device)
        return
    with init_process_group(select_device(device)), lock_work_dir(work_dir, final_config.name, resume) as root_dir:
        plan = _plan_stages(name, overrides, root_dir)
        # By stage, its step count and those of all its upstream stages.
        upstream_steps_by_stage: dict[str, dict[str, int]] = {}
        for index, (stage, (config, stage_dir)) in enumerate(zip(final_config.stages, plan, strict=True)):
            log_info(f"Stage {index + 1} of {len(plan)}: {config.name}")
            upstream_steps = {
                key: steps for source in stage.takes.values() for key, steps in upstream_steps_by_stage[source].items()
            }
            if upstream_steps and is_main_process():
                _archive_if_stale(stage_dir, upstream_steps)
            barrier()
            result = train(config, stage_dir, resume, max_iters, device, is_locked=stage_dir == root_dir)
            upstream_steps_by_stage[stage.config or ""] = {**upstream_steps, stage.config or "": result.step}
            yield result


def _archive_if_stale(stage_dir: Path, upstream_steps: dict[str, int]) -> None:
    """Rename a stage's files, so that it restarts, if an upstream stage has trained further since it started."""
    record_path = stage_dir / "started_from.json"
    checkpoint_path = stage_dir / LAST_CHECKPOINT_NAME
    has_started = checkpoint_path.is_file() and record_path.is_file()
    if has_started and not read_json(record_path).items() <= upstream_steps.items():
        archive = next(path for index in count(1) if not (path := stage_dir / f"superseded-{index}.pth").exists())
        log_info(f"An earlier stage has trained further, so this one starts again. Its checkpoint is now {archive}.")
        for path in list_run_files(stage_dir):
            path.rename(archive if path == checkpoint_path else stage_dir / f"{archive.stem}-{path.name}")
    write_json(record_path, upstream_steps)


def _plan_stages(name: str | Path, overrides: ConfigOverrides, root_dir: Path) -> list[tuple[Config, Path]]:
    """Return each stage's config and directory. All are validated before the first stage trains."""
    stage_dirs: dict[str, Path] = {}
    plan = []
    for stage, config in iter_stage_configs(name, overrides, lambda source: stage_dirs[source] / LAST_CHECKPOINT_NAME):
        stage_dir = root_dir / STAGES_DIRECTORY / config.name if stage.config else root_dir
        stage_dirs[stage.config or ""] = stage_dir
        plan.append((config, stage_dir))
    with override_log_level(MMLogger.get_current_instance(), logging.ERROR):
        for config, _ in plan:
            model = build_model_from_config(config.model)
            check_training_config(model, config)
            check_stage(model, config)
    return plan


def iter_stage_configs(
    name: str | Path, overrides: ConfigOverrides, get_checkpoint_path: Callable[[str], Path]
) -> Iterator[tuple[StageConfig, Config]]:
    """Yield each stage with its config, in order. A config without ``stages`` is a single stage.

    Args:
        name: The final config's name or path.
        overrides: The command's overrides.
        get_checkpoint_path: Returns a stage's checkpoint. It is called only for stages that were already yielded.
    """
    final_config = load_config(name, overrides)
    if not final_config.stages:
        yield StageConfig(), final_config
        return
    *earlier_stages, last_stage = final_config.stages
    if last_stage.config is not None or any(stage.config is None for stage in earlier_stages):
        raise ZooError("Each of the config's stages must name a config, except the last, which is the config itself.")
    # The paths in a config file are relative to that file, and those in an override to the working directory.
    is_overridden = any(key.partition(".")[0] == "stages" for key in overrides.overrides)
    configs: dict[str, Config] = {}
    for stage in final_config.stages:
        if unknown_sources := set(stage.takes.values()) - configs.keys():
            raise make_unknown_name_error("earlier stage", min(unknown_sources), configs)
        checkpoint_paths = {key: str(get_checkpoint_path(source)) for key, source in stage.takes.items()}
        stage_overrides = replace(overrides, overrides={**overrides.overrides, **checkpoint_paths}, is_for_stage=True)
        stage_name = resolve_stage_config(stage.config, name) if stage.config and not is_overridden else stage.config
        config = load_config(stage_name or name, stage_overrides)
        if stage.config and any(earlier.name == config.name for earlier in configs.values()):
            raise ZooError(f"Two stages have the name '{config.name}', and would share a directory. Rename one.")
        configs[stage.config or ""] = config
        if conflicting_keys := (checkpoint_paths.keys() & overrides.overrides.keys()) - {"train.weights"}:
            raise ZooError(
                f"{min(conflicting_keys)} comes from an earlier stage. To train the last stage alone, add -o stages=[]."
            )
        yield stage, config
    for key in overrides.overrides:
        if not any(overrides.is_applicable(key, config.to_dict()) for config in configs.values()):
            raise ZooError(f"No stage of {final_config.name} has the component that the override '{key}' names.")


def check_training_config(model: GroundingModel, config: Config) -> None:
    """Raise ``ZooError`` for invalid optimizers, augmentation, hooks or wrapper arguments. It reads no data."""
    with override_log_level(MMLogger.get_current_instance(), logging.ERROR):  # mmengine logs every parameter
        build_optimization([model], config, "fp32", config.train.steps or 100 * config.train.epochs, 100)
    for entry in config.train.augment:
        build(TRANSFORMS, entry)
    check_custom_hooks(config)
    if wrapper := config.train.wrapper:
        validate_arguments(*resolve_component(WRAPPERS, wrapper), wrapper["type"], injected_count=2)


def check_stage(model: GroundingModel, config: Config) -> None:
    """Raise ``ZooError`` if a stage's model, data and wrapper are incompatible."""
    samples = build_data_source(model, config).read(config.dataset.val or config.dataset.train)
    if wrapper := config.train.wrapper:
        wrapper_class, _ = resolve_component(WRAPPERS, wrapper)
        wrapper_class.check(model, [caption.text for sample in samples for caption in sample.captions])
