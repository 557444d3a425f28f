"""Timing and peak memory, for the contenders of one row side by side."""

import argparse
import gc
import multiprocessing
import statistics
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pandas as pd
import psutil
import torch


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # peak growth of the resident set, or of CUDA allocations
    result: object


def measure(prepare, *args, budget=3.0):
    """Runs `prepare(*args)()` in a fresh process, so that memory and global settings are its own.

    The time is the median of the calls that fit in `budget` seconds, and of at least three after
    a warm-up; a call that takes over ten seconds is run once.
    """
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, args, budget).result()


def _measure(prepare, args, budget):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    job = prepare(*args)

    def timed():
        started = time.perf_counter()
        result = job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - started, result

    gc.collect()
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    first, result = timed()
    done.set()
    watcher.join()
    peak = max(*sizes, process.memory_info().rss) - sizes[0]
    if torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_allocated()
    times = [first] if first > 10 else []
    while first <= 10 and (len(times) < 3 or sum(times) < budget):
        times.append(timed()[0])
    return Measurement(statistics.median(times), peak / 1e6, result)


def relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def arguments(description, *, data=False):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--device", default="cpu")
    if data:
        parser.add_argument("--data", required=True, help="see docs/results.md")
    return parser.parse_args()


def show(title, rows):
    """`rows` maps a contender to its `Measurement` and more columns. The first is the baseline."""
    base = next(iter(rows.values()))[0].seconds
    table = {
        name: {
            "seconds": m.seconds,
            "ratio": m.seconds / base,
            "peak MB": round(m.megabytes),
            **more,
        }
        for name, (m, more) in rows.items()
    }
    text = pd.DataFrame(table).T.to_string(float_format="{:.3g}".format, na_rep="")
    print(f"\n{title}\n{text}", flush=True)
