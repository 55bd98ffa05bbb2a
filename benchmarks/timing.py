"""Clocks and tables that every benchmark shares."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def best_time(call, repeats=5, budget=10.0):
    """The least of up to `repeats` timings in seconds, stopping once `budget` is spent, and the last result."""
    times = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def first_call(setup, call):
    """Seconds that the statement `call` takes in a new process, after importing decisolve and running `setup`."""
    lines = ["import time, numpy as np, decisolve as ds", setup, "start = time.perf_counter()", call]
    return float(run_fresh("\n".join([*lines, "print(time.perf_counter() - start)"])))


def run_fresh(code):
    """The last line that `code` prints in a new process."""
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.splitlines()[-1]


def peak_memory():
    """The most MiB that this process has held. `ru_maxrss` would start from its parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_table(title, header, rows):
    """Print a Markdown table, with floats to three figures."""
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print_row(row)


def print_row(row):
    print("| " + " | ".join(_cell(value) for value in row) + " |", flush=True)


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"
