"""Timing rivals in turns, and measuring memory, for the benchmarks beside this file."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import threading
import time
from itertools import chain
from pathlib import Path

import jax


def race(rivals, turns=5):
    """For each rival: its result, its median time when warm, and the time of its first call."""
    results, first = {}, {}
    for name, run in rivals.items():
        began = time.perf_counter()
        results[name] = run()
        first[name] = time.perf_counter() - began
    times = {name: [] for name in rivals}
    for _ in range(turns):
        for name, run in rivals.items():
            time.sleep(0.15)  # BLAS threads spin for a while, at the next rival's expense
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(taken) for name, taken in times.items() if taken}
    return results, medians, first


def private_memory():
    """Bytes of anonymous resident memory; pages of a mapped file are the system's cache."""
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    return 1024 * int(status.read_text().split("RssAnon:")[1].split()[0])


def memory_maps():
    maps = Path("/proc/self/maps")
    return len(maps.read_text().splitlines()) if maps.exists() else float("nan")


class PeakMemory:
    """`extra` is the most, in MiB, that the process grew by within the block."""

    def __enter__(self):
        self._before = self._peak = private_memory()
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        return self

    def _watch(self):
        while not self._over.wait(0.02):
            self._peak = max(self._peak, private_memory())

    def __exit__(self, *_):
        self._over.set()
        self._watcher.join()
        self.extra = (max(self._peak, private_memory()) - self._before) / 2**20


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    return (
        f"{name}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}"
    )


def table(header, rows):
    for cells in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def in_fresh_processes(description, cases, measure, header, **options):
    """A script's whole `main`: a table with `measure(case, **chosen)` for each case as a row.

    `options` names further flags, each with its help.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="?", default="", help="a part of the cases' names")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    for name, text in options.items():
        parser.add_argument(f"--{name}", default="", help=text)
    chosen = vars(parser.parse_args())
    only, case = chosen.pop("only"), chosen.pop("case")
    if case:
        print(json.dumps(measure(case, **chosen)))
        return
    print(machine(), end="\n\n")
    commands = ([sys.executable, *sys.argv, "--case", name] for name in cases if only in name)
    table(header, (json.loads(subprocess.check_output(command)) for command in commands))
