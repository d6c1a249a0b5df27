"""mmengine and mmcv depend on ``opencv-python``, which needs libGL even on a headless server."""

from importlib import import_module

from grounding_zoo.errors import ZooError, summarize_exception


def require_opencv() -> None:
    """Raise ``ZooError`` with installation instructions if OpenCV cannot be imported."""
    try:
        import_module("cv2")
    except ImportError as error:
        raise ZooError(
            f"OpenCV, which mmengine needs, cannot be imported: {summarize_exception(error)}. On a headless "
            "server, run `apt-get install libgl1 libglib2.0-0`, or without root `pip uninstall -y "
            "opencv-python && pip install --force-reinstall opencv-python-headless`."
        ) from None
