"""One SVG chart for several benchmarks: a section for each, a panel for each model, and a bar for each engine."""

import dataclasses
import json
import math
from pathlib import Path
from xml.sax.saxutils import escape

from . import table

_COLUMNS = 4
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH = 250, 118, 84
_MARGIN, _HEADER, _ROW = 16, 50, 15
_STYLE = """\
text { font: 11px system-ui, sans-serif; fill: #424a53 }
text.title { font-size: 15px; font-weight: 600; fill: #1f2328 }
text.model { font-size: 12px; font-weight: 600; fill: #1f2328 }
text.kiln { font-weight: 600; fill: #b8430b }
rect.kiln { fill: #e8590c }
rect.peer { fill: #9aa5b1 }"""

# Milliseconds by engine, or None where it failed. kiln's own names begin with "kiln", and the first gives its lead.
type Panel = dict[str, float | None]


@dataclasses.dataclass
class Section:
    title: str
    conditions: str
    panels: dict[str, Panel] = dataclasses.field(default_factory=dict)

    def draw_into(self, chart: Path) -> None:
        """It replaces a section of the same title. The others are kept in a file beside the chart."""
        kept = chart.with_suffix(".sections.json")
        sections = json.loads(kept.read_text()) if kept.exists() else {}
        sections[self.title] = dataclasses.asdict(self)
        chart.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(sections, indent=1))
        chart.write_text(_svg([Section(**fields) for fields in sections.values()]))


def _svg(sections: list[Section]) -> str:
    parts, top = [], 0
    for section in sections:
        parts += [
            _text(_MARGIN, top + 22, f"{section.title}: milliseconds, shorter is faster", "title"),
            _text(_MARGIN, top + 38, f"{section.conditions}. Each panel has its own scale."),
        ]
        panel_height = _ROW * (max(map(len, section.panels.values())) + 2)
        for index, (name, panel) in enumerate(section.panels.items()):
            row, column = divmod(index, _COLUMNS)
            place = f"{_MARGIN + column * _PANEL_WIDTH} {top + _HEADER + row * panel_height}"
            parts += [f'<g transform="translate({place})">', *_panel(name, panel), "</g>"]
        top += _HEADER + panel_height * math.ceil(len(section.panels) / _COLUMNS)
    width = 2 * _MARGIN + _COLUMNS * _PANEL_WIDTH
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" viewBox="0 0 {width} {top}">',
        f"<style>{_STYLE}</style>",
        f'<rect width="{width}" height="{top}" rx="6" fill="#ffffff"/>',
    ]
    return "\n".join([*head, *parts, "</svg>", ""])


def _panel(name: str, panel: Panel) -> list[str]:
    times = {engine: time for engine, time in panel.items() if time is not None}
    own = [time for engine, time in times.items() if engine.startswith("kiln")]
    peers = [time for engine, time in times.items() if not engine.startswith("kiln")]
    parts = [_text(0, 11, f"{name}: {min(peers) / own[0]:.2f}x the best peer" if own and peers else name, "model")]
    for row, engine in enumerate(sorted(panel, key=lambda one: times.get(one, math.inf)), start=1):
        top, kind = row * _ROW + 3, "kiln" if engine.startswith("kiln") else "peer"
        length = _BAR_WIDTH * times[engine] / max(times.values()) if engine in times else 0
        label = table.figure(times[engine]) if engine in times else "failed"
        parts += [
            _text(0, top + 10, engine, kind),
            f'<rect class="{kind}" x="{_LABEL_WIDTH}" y="{top}" width="{length:.1f}" height="{_ROW - 3}"/>',
            _text(_LABEL_WIDTH + length + 4, top + 10, label, kind),
        ]
    return parts


def _text(x: float, y: float, content: str, kind: str = "") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}">{escape(content)}</text>'
