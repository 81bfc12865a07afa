"""Results as an SVG chart: a panel for each workload, and in it a bar for each engine's time."""

import math
from xml.sax.saxutils import escape

from .engines import ENGINES
from .report import median_cell
from .results import Run, WorkloadResult

_COLUMNS = 3
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH = 300, 118, 120
_MARGIN, _HEADER, _ROW = 16, 56, 15
_STYLE = """\
text { font: 11px system-ui, sans-serif; fill: #424a53 }
text.title { font-size: 15px; font-weight: 600; fill: #1f2328 }
text.workload { font-size: 12px; font-weight: 600; fill: #1f2328 }
text.kiln { font-weight: 600; fill: #b8430b }
rect.kiln { fill: #e8590c }
rect.peer { fill: #9aa5b1 }"""


def svg(run: Run) -> str:
    panel_height = _ROW * (len(run.workloads[0].engines) + 2)
    width = 2 * _MARGIN + _COLUMNS * _PANEL_WIDTH
    height = _HEADER + panel_height * math.ceil(len(run.workloads) / _COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<style>{_STYLE}</style>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#ffffff"/>',
        _text(_MARGIN, 24, "Milliseconds a call: shorter is faster", "title"),
        _text(_MARGIN, 41, f"{run.conditions()}. Each panel has its own scale."),
    ]
    for index, workload in enumerate(run.workloads):
        row, column = divmod(index, _COLUMNS)
        parts.append(f'<g transform="translate({_MARGIN + column * _PANEL_WIDTH} {_HEADER + row * panel_height})">')
        parts += [*_panel(workload), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _panel(workload: WorkloadResult) -> list[str]:
    lead, medians = workload.lead(), workload.medians()
    heading = f"{workload.name}: {lead[1]:.2f}x the fastest peer" if lead else workload.name
    parts = [_text(0, 11, heading, "workload")]
    for row, engine in enumerate(sorted(workload.engines, key=lambda name: medians.get(name, math.inf)), start=1):
        top, kind = row * _ROW + 3, "kiln" if engine == "kiln" else "peer"
        length = _BAR_WIDTH * medians[engine] / max(medians.values()) if engine in medians else 0
        parts += [
            _text(0, top + 10, ENGINES[engine].title, kind),
            f'<rect class="{kind}" x="{_LABEL_WIDTH}" y="{top}" width="{length:.1f}" height="{_ROW - 3}"/>',
            _text(_LABEL_WIDTH + length + 4, top + 10, median_cell(workload.engines[engine]), kind),
        ]
    return parts


def _text(x: float, y: float, content: str, kind: str = "") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}">{escape(content)}</text>'
