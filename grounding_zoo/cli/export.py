"""``gzoo export``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grounding_zoo.cli.options import Masks, ModelName, Overrides, Plugins, Weights, parse_config_overrides
from grounding_zoo.errors import ZooError
from grounding_zoo.limits import check_pixels


def export(
    model: ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="NAME.onnx, or a new directory for the Hugging Face hub.")],
    weights: Weights = None,
    image_size: Annotated[
        tuple[int, int] | None,
        Option(metavar="WIDTH HEIGHT", help="The input image size, for ONNX export of a model with a variable canvas."),
    ] = None,
    masks: Masks = False,
    overrides: Overrides = None,
    plugins: Plugins = None,
) -> None:
    """Export a trained model as ONNX, or as a directory with safetensors and a model card."""
    from grounding_zoo.engine.model_loader import load_model
    from grounding_zoo.export.hub import export_directory, require_empty_directory
    from grounding_zoo.export.onnx import check_onnx_output, export_onnx
    from grounding_zoo.utils.device import select_device

    is_onnx = out.suffix.lower() == ".onnx"
    if is_onnx:
        check_onnx_output(out)
    elif image_size:
        raise ZooError(f"--image-size applies only to ONNX, and {out} does not end in .onnx.")
    else:
        require_empty_directory(out)
    if image_size:
        if min(image_size) < 1:
            raise ZooError(f"--image-size takes a positive width and height in pixels, got {image_size}.")
        check_pixels(*image_size, "--image-size")
    config_overrides = parse_config_overrides(plugins, overrides, masks=masks)
    loaded_model, config = load_model(model, weights, config_overrides, select_device("cpu"))
    if is_onnx:
        export_onnx(loaded_model, out, image_size and (image_size[1], image_size[0]))
    else:
        export_directory(loaded_model, config, out)
    print(f"Exported {config.name} to {out}.")
