"""Run the speed benchmarks, each in a process of its own; print a table and draw a chart."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from cases import CASES
from harness import machine, table
from matplotlib import pyplot


def measure(name):
    return CASES[name][0]()


def row(name, result):
    ratio, target = result.peer_seconds / result.seconds, CASES[name][1]
    return [
        name,
        f"{result.seconds:.3g}",
        f"{result.peer} {result.peer_seconds:.3g}",
        f"**{ratio:.3g}×**",
        f"{target:g}×" + ("" if ratio >= target else " (missed)"),
        f"{result.compiling:.1f}".replace("nan", ""),
        f"{result.memory:.0f}".replace("nan", ""),
        result.note,
    ]


def draw(results, path):
    ax = pyplot.subplots(figsize=(7, 1 + 0.3 * len(results)), layout="constrained")[1]
    ratios = [result.peer_seconds / result.seconds for result in results.values()]
    ax.barh(list(results), [ratio - 1 for ratio in ratios], left=1, label="measured")
    ax.plot([CASES[name][1] for name in results], list(results), "k|", ms=12, label="target")
    ax.axvline(1, color="0.5")
    ax.set(xscale="log", xlabel="times as fast as the fastest peer")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.invert_yaxis()
    ax.legend()
    ax.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {'; '.join(CASES)}")
    parser.add_argument("--chart", default="speed.png", help="where to save the chart")
    options, results = parser.parse_args(), {}

    def rows():
        spawn = multiprocessing.get_context("spawn")
        for name in options.cases or CASES:
            with ProcessPoolExecutor(1, spawn) as process:
                results[name] = process.submit(measure, name).result()
            yield row(name, results[name])

    print(machine())
    table(
        [
            "case",
            "ours (s)",
            "fastest peer (s)",
            "ratio",
            "target",
            "compiling (s)",
            "memory (MiB)",
            "notes",
        ],
        rows(),
    )
    draw(results, options.chart)


if __name__ == "__main__":
    main()
