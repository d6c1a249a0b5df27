"""Redirects library warnings to a file, because few of them are actionable for a user."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class _LazyFileHandler(logging.Handler):
    """Creates its file on the first record, and ignores write errors."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self.path = path.absolute()
        self.setFormatter(logging.Formatter("%(asctime)s - %(name)s - %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(self.format(record).rstrip(), file=file)


def get_default_log_path() -> Path:
    """Return the log file of the commands that have no work directory."""
    home = os.path.expanduser("~")  # noqa: PTH111, because Path.expanduser raises without a home directory
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "grounding_zoo", "warnings.log")


@contextmanager
def redirect_warnings(path: Path) -> Iterator[None]:
    """Append Python warnings, and log records of level WARNING or higher, to ``path`` within this context."""
    root_logger = logging.getLogger()
    warnings_logger = logging.getLogger("py.warnings")
    previous_handlers = root_logger.handlers
    other_handlers = [handler for handler in previous_handlers if not isinstance(handler, _LazyFileHandler)]
    root_logger.handlers = [*other_handlers, _LazyFileHandler(path)]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda *args, **_: warnings_logger.warning(warnings.formatwarning(*args[:4]))
            yield
    finally:
        root_logger.handlers = previous_handlers
