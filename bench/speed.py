"""Run the speed benchmarks, each in a process of its own; print a table and draw a chart."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from cases import CASES, OURS
from harness import machine, table
from matplotlib import pyplot, ticker


def measure(name):
    return CASES[name]()


def in_new_process(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, name).result()


def typical(results):
    """Each rival's median times over several processes, beside the rest of the middle one."""

    def medians(times):
        return {name: median(each[name] for each in times) for name in times[0]}

    middle = sorted(results, key=lambda result: result.warm[OURS])[len(results) // 2]
    first, warm, *_ = zip(*results)
    return middle._replace(first=medians(first), warm=medians(warm))


def ratio(times):
    """The fastest peer's time over ours."""
    return min(seconds for name, seconds in times.items() if name != OURS) / times[OURS]


def row(name, result):
    first, warm, memory, note = result
    peers = [f"{peer} {first[peer]:.3g}, {warm[peer]:.3g}" for peer in warm if peer != OURS]
    return [
        name,
        f"**{ratio(first):.3g}×**",
        f"**{ratio(warm):.3g}×**",
        f"{first[OURS]:.3g}, {warm[OURS]:.3g}",
        "; ".join(peers),
        f"{memory:.0f}",
        note,
    ]


def draw(results, path):
    ax = pyplot.subplots(figsize=(7, 1 + 0.35 * len(results)), layout="constrained")[1]
    for offset, field, label in ((-0.2, "first", "first call"), (0.2, "warm", "warm")):
        lengths = [ratio(getattr(result, field)) - 1 for result in results.values()]
        ax.barh([k + offset for k in range(len(results))], lengths, 0.4, left=1, label=label)
    ax.axvline(1, color="0.5")
    ax.set_yticks(range(len(results)), list(results))
    ax.set(xscale="log", xlabel="times as fast as the fastest peer")
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    ax.invert_yaxis()
    ax.legend()
    ax.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {'; '.join(CASES)}")
    parser.add_argument("--chart", default="speed.png", help="where to save the chart")
    parser.add_argument("--processes", type=int, default=1, help="how many to take medians over")
    options, results = parser.parse_args(), {}

    def rows():
        for name in options.cases or CASES:
            results[name] = typical([in_new_process(name) for _ in range(options.processes)])
            yield row(name, results[name])

    print(machine())
    seconds = ["our seconds: first, warm", "the peers' seconds"]
    table(["case", "first call", "warm", *seconds, "memory (MiB)", "notes"], rows())
    draw(results, options.chart)


if __name__ == "__main__":
    main()
