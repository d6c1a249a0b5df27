"""Serves the page on localhost."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gradio as gr

from grounding_zoo.demo.app import PAGE_CSS, DemoApp
from grounding_zoo.demo.file_store import FileStore
from grounding_zoo.demo.model_store import ModelStore
from grounding_zoo.demo.training import TrainingManager
from grounding_zoo.errors import ZooError, summarize_exception

MAX_UPLOAD_SIZE = "200mb"


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and a closed terminal like Ctrl-C, so that the demo stops its training and deletes its files."""
    with ExitStack() as stack:
        for signal_number in signal.Signals:
            if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, signal.default_int_handler)
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield


def serve_demo(store: ModelStore, port: int | None) -> None:
    """Serve the demo on localhost until Ctrl-C. Gradio's environment variables cannot make it public."""
    with _interrupt_on_termination(), TemporaryDirectory(prefix="gzoo-demo-") as temp_directory:
        files = FileStore(Path(temp_directory).resolve())
        training = TrainingManager(store.device, files.directory / "train.log")
        page = DemoApp(store, files, training).build_page()
        try:
            _, address, _ = page.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                enable_monitoring=False,
                max_file_size=MAX_UPLOAD_SIZE,
                allowed_paths=[str(files.directory)],
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"], spacing_size="sm"),
                css=PAGE_CSS,
                footer_links=[],
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError as error:
            raise ZooError(
                f"Cannot serve the demo with --port {port}. Use another port. {summarize_exception(error)}"
            ) from None
        try:
            print(f"The demo is at {address}. Ctrl-C stops it.", flush=True)
            page.block_thread()
        finally:
            training.cancel_job()
