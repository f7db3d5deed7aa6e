"""A bar chart of speed ratios as SVG, with no fonts, scripts or styles from elsewhere."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from xml.sax.saxutils import escape

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 720, 150, 150, 56, 22  # pixels
_AHEAD, _BEHIND, _INK, _GRID = "#2a6fb0", "#c8553d", "#222", "#ddd"


def ratio_chart(title: str, ratios: Mapping[str, tuple[float, str]]) -> str:
    """A bar from 1x for each name's (ratio, remark). The scale is logarithmic, so that 2x and 0.5x look alike."""
    powers = [math.log2(ratio) for ratio, _ in ratios.values()]
    low, high = math.floor(min([0, *powers])), math.ceil(max([1, *powers]))
    bottom = _TOP + _ROW * len(ratios)

    def x(power: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (power - low) / (high - low), 1)

    parts = ['<rect width="100%" height="100%" fill="#fff"/>', _text(12, 22, title, "start")]
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power)} {_TOP - 4}V{bottom}" stroke="{_GRID if power else _INK}"/>')
        parts.append(_text(x(power), _TOP - 10, f"{2**power:g}x", "middle"))
    for row, ((name, (ratio, remark)), power) in enumerate(zip(ratios.items(), powers)):
        y, (start, end) = _TOP + _ROW * row, sorted((x(0), x(power)))
        parts.append(_text(_LEFT - 8, y + 14, name, "end"))
        parts.append(f'<path d="M{start} {y + 2}H{end}v16H{start}z" fill="{_BEHIND if power < 0 else _AHEAD}"/>')
        parts.append(_text(end + 6, y + 14, f"{ratio:.2f}x {remark}", "start"))
    frame = f'width="{_WIDTH}" height="{bottom + 12}" font-family="sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def read_ratios(chart: str) -> dict[str, tuple[float, str]]:
    """What `ratio_chart` drew."""
    bars = re.findall(r'"end">(\w+)</text>.*?>([\d.]+)x (\w+)</text>', chart, re.DOTALL)
    return {name: (float(ratio), remark) for name, ratio, remark in bars}


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'
