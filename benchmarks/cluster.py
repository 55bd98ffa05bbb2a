"""Datasets larger than memory: Dask-backed draws on a local cluster, and a memory-mapped file."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import dask.array
import numpy as np
import xarray
from dask.distributed import Client, LocalCluster
from scipy import stats

import decisolve as ds
from benchmarks.timing import print_table

WORKERS, WORKER_BYTES = 2, 10**9
DRAWS, CHUNK = 4000, 1250


def shortage(order, demand):
    return max(4 * (demand - order), order - demand)


def peak_resident_bytes():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def rms_error(action):
    """Against the exact 0.8 quantile. Sampling noise alone gives 0.0226."""
    return float(np.sqrt(np.mean((np.asarray(action) - stats.norm.ppf(0.8)) ** 2)))


def row(name, values, seconds, peak, decision):
    return [
        name,
        values.nbytes / 1e9,
        seconds,
        peak / 1e9,
        float(decision.certified.mean()),
        rms_error(decision.action),
    ]


def on_a_cluster():
    problems = 4 * WORKERS * WORKER_BYTES // (8 * DRAWS)
    values = dask.array.random.default_rng(0).standard_normal((problems, DRAWS), chunks=(CHUNK, DRAWS))
    draws = ds.Draws(xarray.DataArray(values, dims=("product", "draw")), batch="product")
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=WORKERS, memory_limit=WORKER_BYTES, **settings) as cluster, Client(cluster) as client:
        start = time.perf_counter()
        decision = ds.bayes_action(shortage, draws)
        seconds = time.perf_counter() - start
        peak = max(client.run(peak_resident_bytes).values())
    name = f"{WORKERS} workers of {WORKER_BYTES / 1e9:g} GB; the larger one's peak"
    return row(name, values, seconds, peak, decision)


def from_a_file(problems=25_000):
    with tempfile.TemporaryDirectory() as folder:
        values = np.lib.format.open_memmap(Path(folder) / "draws.npy", "w+", np.float32, (problems, DRAWS))
        np.random.default_rng(0).standard_normal(dtype=np.float32, out=values)
        ds.bayes_action(shortage, ds.Draws(values[:500], batch=0))
        tracemalloc.start()
        start = time.perf_counter()
        decision = ds.bayes_action(shortage, ds.Draws(values, batch=0))
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    name = "memory-mapped float32; NumPy's peak allocation"
    return row(name, values, seconds, peak, decision)


def main() -> None:
    header = ["draws", "size (GB)", "seconds", "peak memory (GB)", "share certified", "RMS error (noise: 0.0226)"]
    print_table("A newsvendor for each product, streamed", header, [on_a_cluster(), from_a_file()])
