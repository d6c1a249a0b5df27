"""Progress bars and status messages. Both go to stderr, and only from rank 0."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from tqdm import tqdm

_collected_messages: ContextVar[list[str]] = ContextVar("collected_messages")


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def create_progress_bar(items: Iterable[Any] | None, title: str, unit: str, **options: Any) -> tqdm:
    """Return a progress bar that appears after a second. If stderr is not a terminal, it prints periodic lines."""
    style: dict[str, Any] = {"delay": 1, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        style = {"delay": 15, "mininterval": 15, "maxinterval": 60, "bar_format": "{l_bar}{r_bar}\n"}
    return tqdm(items, title, unit=unit, smoothing=0.05, disable=not is_main_process(), **style, **options)


@contextmanager
def collect_messages() -> Iterator[list[str]]:
    """Yield a list that receives each ``log_info`` message of this thread within the context. It is still printed."""
    messages: list[str] = []
    with _collected_messages.set(messages):
        yield messages


def log_info(message: str) -> None:
    _collected_messages.get([]).append(message)
    if is_main_process():
        write_line(message, sys.stderr)


def write_line(message: str, stream: TextIO) -> None:
    """Print ``message`` without corrupting an active progress bar."""
    if sys.stderr.isatty():
        tqdm.write(message, stream)
    else:
        print(message, file=stream)
