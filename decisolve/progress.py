"""A progress bar for long solves, shown only where a person is watching."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Seconds of work before a bar appears.
DELAY = 2.0

_enabled = os.environ.get("DECISOLVE_PROGRESS", "1") != "0"
_outermost: "Bar | None" = None


def show_progress(enabled: bool) -> None:
    """Turn progress bars on or off. They are on unless the environment sets `DECISOLVE_PROGRESS=0`.

    A bar appears only in a terminal or a notebook, and only once a solve has run for two seconds.
    """
    global _enabled
    _enabled = bool(enabled)


class Bar:
    """Counts finished work. tqdm is not touched until there is something to show, so quick solves pay nothing."""

    def __init__(self, total: int | None, label: str) -> None:
        self.total, self.label, self.done, self.start = total, label, 0, time.monotonic()
        self.shown: Any = None

    def update(self, count: int = 1) -> None:
        self.done += count
        if self.shown is not None:
            self.shown.update(count)
        elif self is not _outermost:
            # Inner work keeps the outer bar alive, which may have no step of its own to report for a long time.
            if _outermost is not None and _on_main_thread():
                _outermost.update(0)
        elif time.monotonic() - self.start > DELAY and _is_watched():
            from tqdm.auto import tqdm

            self.shown = tqdm(desc=self.label, total=self.total, initial=self.done, leave=False, miniters=0)


@contextmanager
def progress(total: int | None, label: str) -> Iterator[Bar]:
    """A bar for `total` steps. Only the outermost one of the main thread is shown."""
    global _outermost
    bar = Bar(total, label)
    if _outermost is None and _on_main_thread():
        _outermost = bar
    try:
        yield bar
    finally:
        if _outermost is bar:
            _outermost = None
        if bar.shown is not None:
            bar.shown.close()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_watched() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _enabled and (hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty()))
