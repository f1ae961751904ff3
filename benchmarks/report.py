"""Rows as terminal lines, and as the tables and the chart of docs/performance.md."""

import os
import platform
import re
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measure import Row

START, END = "<!-- results -->", "<!-- /results -->"
_COLUMNS = ("Measure", "harness-replay", "Compared with", "Its figure", "Ratio", "Target", "Result")
_VERDICTS = {True: "met", False: "**missed**", None: ""}
_HEADLINES = (
    "Replay of 100,000 events",
    "Appends, one task",
    "Appends, 64 tasks in one session",
    "Appends, 64 sessions",
    "Calls of `once`",
    "Tokens to 1,000 watchers, in bursts of 64",
)
# Ourselves at another size, and a ceiling that stores nothing.
_NO_PEERS = ("itself", "bare msgspec")


def _number(value: float) -> str:
    """Three significant digits; counts stay exact."""
    if isinstance(value, int):
        return f"{value:,}"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{round(rounded, 2) + 0:g}"


def _figure(samples: Sequence[float], unit: str) -> str:
    if not samples:
        return ""
    low, high = _number(min(samples)), _number(max(samples))
    return f"{_number(median(samples))} {unit}" + (f" ({low} to {high})" if low != high else "")


def _target(row: Row) -> str:
    if row.times is not None:
        return f"{row.times:g}x"
    if row.cost is not None:
        return f"{1 / row.cost:.2f}x ({row.cost:g} times the cost)"
    if row.under is not None:
        return f"under {row.under:g} {row.unit}"
    return row.rule[0] if row.rule else ""


def _cells(row: Row) -> list[str]:
    # Rounded down, so that a near miss never reads as the target.
    ratio = "" if row.ratio is None else f"{int(row.ratio * 100 + 1e-9) / 100:.2f}x"
    ours, theirs = _figure(row.ours, row.unit), _figure(row.theirs, row.unit)
    return [row.label, ours, row.peer, theirs, ratio, _target(row), _VERDICTS[row.met]]


def line(row: Row) -> str:
    label, ours, peer, theirs, ratio, target, verdict = _cells(row)
    parts = [ours, peer and f"{peer} {theirs}", ratio, target and f"target {target}"]
    return f"  {verdict.strip('*'):6} {label}: {'; '.join(filter(None, parts))}"


def _sync_ms(directory: Path) -> float:
    times = []
    with (directory / "sync-probe").open("wb", buffering=0) as file:
        for _ in range(50):
            file.write(bytes(1400))
            started = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - started)
    return median(times) * 1000


def hardware(directory: Path) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if directory.resolve().is_relative_to(mount.mountpoint)
    ]
    disk = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else "a disk"
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {disk} with a sync of "
        f"{_sync_ms(directory):.2f} ms, {platform.system()}, Python {platform.python_version()}."
    )


def write(page: Path, titles: Sequence[str], title: str, rows: Sequence[Row], where: str) -> None:
    """Replace one group's table, keep the others, and draw the chart from all of them."""
    before, rest = page.read_text(encoding="utf-8").split(START)
    results, after = rest.split(END)
    sections = dict(re.findall(r"^### (.*?)\n(.*?)(?=^### |\Z)", results, re.M | re.S))
    table = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, rows)]
    sections[title] = "\n".join(f"| {' | '.join(cells)} |" for cells in table) + f"\n\n{where}"
    tables = "".join(
        f"### {name}\n\n{sections[name].strip()}\n\n" for name in titles if name in sections
    )
    chart = page.with_suffix(".svg")
    _draw(chart, tables)
    image = f"![Each ratio to a peer, beside its target]({chart.name})"
    page.write_text(f"{before}{START}\n\n{image}\n\n{tables}{END}{after}", encoding="utf-8")


def write_headlines(readme: Path, page: Path) -> None:
    """For each of a few measures of the page, its ratio to the peer that was fastest."""
    rows = _cells_in(page.read_text(encoding="utf-8").split(START)[1].split(END)[0])
    lines = ["| Measure | Fastest peer | Ratio |", "|---|---|---|"]
    for headline in _HEADLINES:
        ratios = [
            (float(ratio[:-1]), peer)
            for _, _, peer, _, ratio, _, _ in (row for row in rows if row[0] == headline)
            if ratio and not peer.startswith(_NO_PEERS)
        ]
        if ratios:
            ratio, peer = min(ratios)
            lines.append(f"| {headline} | {peer} | {ratio:.2f}x |")
    before, rest = readme.read_text(encoding="utf-8").split(START)
    table = "\n".join(lines)
    readme.write_text(f"{before}{START}\n\n{table}\n\n{END}{rest.split(END)[1]}", encoding="utf-8")


def _cells_in(tables: str) -> list[list[str]]:
    return [text[2:-2].split(" | ") for text in tables.splitlines() if text.startswith("| ")]


def _draw(path: Path, tables: str) -> None:
    """The rows that have a target against another library."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = [
        (f"{label}: {peer}", float(ratio[:-1]), float(times[1]), verdict == "met")
        for label, _, peer, _, ratio, target, verdict in _cells_in(tables)
        if ratio and (times := re.match(r"([\d.]+)x", target)) and not peer.startswith("itself")
    ]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}):
        figure = Figure(figsize=(10, 1.1 + 0.28 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.set_xscale("log", base=2)
        for place, (_, ratio, target, met) in enumerate(bars):
            ratio = max(ratio, 0.01)
            axes.barh(place, ratio - 1, left=1, height=0.6, color="#2b7a9b" if met else "#d9822b")
            axes.plot(target, place, "k|", markersize=13, markeredgewidth=2)
            axes.text(max(ratio, target, 1) * 1.06, place, f"{ratio:.2f}x", va="center")
        values = [1.0, *(max(value, 0.01) for bar in bars for value in bar[1:3])]
        axes.set_xlim(min(values) / 1.3, max(values) * 1.7)
        axes.set_yticks(range(len(bars)), [bar[0] for bar in bars])
        axes.invert_yaxis()
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_xlabel("Speed relative to the peer. A tick is the target; orange missed it.")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
