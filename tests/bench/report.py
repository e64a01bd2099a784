"""Medians and ratios as Markdown, and the chart."""

import statistics
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from .cases import CASES, GROUPS, Measurements

# The runs of each system in each case.
Results = dict[str, dict[str, list[Measurements]]]


class Metric(NamedTuple):
    heading: str
    # 1 where more is better, -1 where less is, 0 where no ratio is shown.
    direction: int


METRICS = {
    "rate": Metric("Events/s", 1),
    "whole_rate": Metric("From start", 1),
    "megabytes": Metric("Payload MB/s", 0),
    "relay_us": Metric("Relay µs", -1),
    "postgres_us": Metric("Postgres µs", -1),
    "postgres_whole_us": Metric("Postgres µs, in all", -1),
    "broker_us": Metric("Broker µs", -1),
    "offered": Metric("Offered/s", 0),
    "p50_ms": Metric("p50 ms", -1),
    "p99_ms": Metric("p99 ms", -1),
    "relay_percent": Metric("Relay %", -1),
    "postgres_percent": Metric("Postgres %", -1),
    "broker_percent": Metric("Broker %", -1),
    "start_ms": Metric("ms", -1),
    "rss_mb": Metric("Peak RSS MB", -1),
}


def compute_medians(runs: Sequence[Measurements]) -> Measurements:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _is_peer(name: str) -> bool:
    return name.startswith(("debezium", "pg_recvlogical"))


def _format_ratio(name: str, measured: Measurements, reference: Measurements) -> str:
    direction = METRICS[name].direction
    if not (direction and measured[name] > 0 and reference[name] > 0):
        return ""
    return f"{format_number((measured[name] / reference[name]) ** direction)}x"


def _build_rows(systems: dict[str, list[Measurements]]) -> Iterator[list[str]]:
    """Compare each walpost variant with each peer, and with the first variant."""
    measurements = {system_name: compute_medians(runs) for system_name, runs in systems.items()}
    names = [name for name in METRICS if name in next(iter(measurements.values()))]
    yield ["", "Runs", *(METRICS[name].heading for name in names)]
    for system_name, runs in systems.items():
        yield [
            system_name,
            str(len(runs)),
            *(format_number(measurements[system_name][name]) for name in names),
        ]
    variants = [system_name for system_name in measurements if not _is_peer(system_name)]
    for system_name in variants:
        for other in measurements:
            if other != system_name and (_is_peer(other) or other == variants[0]):
                ratios = (
                    _format_ratio(name, measurements[system_name], measurements[other])
                    for name in names
                )
                yield [f"{system_name} vs {other}", "", *ratios]


def render_markdown(results: Results) -> str:
    lines = ["Medians. CPU is in µs an event or % of a core. Ratios above 1 favour the first name."]
    for case, systems in results.items():
        head, *body = _build_rows(systems)
        head[0] = CASES[case].title
        widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
        rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
        lines.append("")
        for first, *rest in (head, rule, *body):
            cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
            lines.append(f"| {first.ljust(widths[0])} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


_WIDTH, _LEFT, _BAR, _ROW = 760, 200, 400, 20
_WALPOST_COLOR, _PEER_COLOR = "#1f6feb", "#9aa4b0"

_PANELS = (
    ("Draining a backlog, events a second (more is better)", GROUPS["backlogs"], "rate"),
    ("The relay's CPU, µs an event (less is better)", ["backlog"], "relay_us"),
    ("The relay's peak memory, MB (less is better)", ["backlog"], "rss_mb"),
    ("Insert to consumer, median ms (less is better)", GROUPS["live"], "p50_ms"),
)


def _render_text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def render_chart(results: Results) -> str:
    """Bars for walpost and for the Debezium that is tuned for each figure."""
    shown = {"walpost": "walpost", "debezium": "Debezium", "debezium-latency": "Debezium"}
    parts, y = [], 8
    for title, cases, metric in _PANELS:
        groups = {
            case: {
                shown[system_name]: compute_medians(runs)[metric]
                for system_name, runs in results[case].items()
                if system_name in shown
            }
            for case in cases
            if case in results
        }
        if not (values := [value for bars in groups.values() for value in bars.values()]):
            continue
        parts.append(_render_text(16, y + 20, title, 'font-weight="bold"'))
        y += 32
        for case, bars in groups.items():
            parts.append(_render_text(_LEFT - 10, y + 13, CASES[case].title, 'text-anchor="end"'))
            for system_name, value in bars.items():
                length = max(_BAR * value / max(values), 1)
                color = _WALPOST_COLOR if system_name == "walpost" else _PEER_COLOR
                parts.append(
                    f'<rect x="{_LEFT}" y="{y}" width="{length:.1f}" height="17" fill="{color}"/>'
                )
                parts.append(
                    _render_text(
                        _LEFT + length + 6, y + 13, f"{format_number(value)} {system_name}"
                    )
                )
                y += _ROW
            y += 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 8}"'
            ' font-family="sans-serif" font-size="12" fill="#1f2328">',
            "<title>walpost beside tuned Debezium</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
