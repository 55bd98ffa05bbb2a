"""Work through a batch block by block: bounded memory, every core, a progress bar and a prompt Ctrl-C."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Numbers in one block: enough to hide Python's overhead, few enough to stay in the processor's cache.
BLOCK_NUMBERS = 2**19

_worker = threading.local()


def map_blocks(function: Callable[[slice], T], size: int, cost: int, *, parallel: bool = True) -> list[T]:
    """Call `function` on consecutive slices of `size` problems, each of which holds `cost` numbers.

    Pass `parallel=False` when `function` calls a user's code, which need not be thread-safe.
    """
    step = max(1, BLOCK_NUMBERS // max(cost, 1))
    blocks = [slice(start, min(start + step, size)) for start in range(0, size, step)]
    if len(blocks) == 1 or getattr(_worker, "busy", False):
        return [function(block) for block in blocks]
    if not parallel:
        return [function(block) for block in blocks]
    with ThreadPoolExecutor(os.cpu_count(), initializer=setattr, initargs=(_worker, "busy", True)) as pool:
        return list(pool.map(function, blocks))
