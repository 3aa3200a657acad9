"""Draws the README's two pictures.

mlx-engine bench --full --json | python docs/draw.py chart > docs/speed.svg
tmux capture-pane -pe | python docs/draw.py terminal > docs/chat.svg
"""

import json
import sys
from html import escape

from rich.console import Console
from rich.text import Text

ROW = 19  # pixels


def svg(width, rows, background, font, parts):
    size = f'width="{width}" height="{ROW * (rows + 1)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{font}" font-size="13">'
    return "\n".join([start, f'<rect {size} rx="8" fill="{background}"/>', *parts, "</svg>"])


def chart(report):
    """Every rate that has mlx-lm as its baseline. The other rates are named as against something."""
    rows = [
        row for row in report["rows"] if row["unit"] == "tokens/s" and row["baseline"] and "against" not in row["name"]
    ]
    rows.sort(key=lambda row: -row["score"])
    left, scale, machine = 440, 300 / max(row["score"] for row in rows), report["machine"]
    title = f"Times as fast as mlx-lm, on the {machine['back end']} ({machine['chip']}). Orange rows miss their target."
    parts = [f'<text x="12" y="{ROW + 2}" font-weight="bold">{escape(title)}</text>']
    for index, row in enumerate(rows, 2):
        name = row["name"].replace("-Instruct", "")
        y, width, colour = ROW * index + 6, row["score"] * scale, "#d9822b" if row["met"] is False else "#3572a5"
        parts.append(f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{left}" y="{y - 12}" width="{width:.0f}" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{left + max(width, scale) + 6:.0f}" y="{y}">{row["score"]:.2f}</text>')
    parts.append(f'<path d="M{left + scale:.0f} {ROW + 10}v{ROW * len(rows) + 2}" stroke="#222" stroke-dasharray="3"/>')
    return svg(800, len(rows) + 1, "#fff", "sans-serif", parts)


def terminal(screen):
    console, parts = Console(), []
    lines = Text.from_ansi(screen.rstrip()).split("\n", allow_blank=True)
    for index, line in enumerate(lines, 1):
        spans = []
        for text, style, _ in line.render(console):
            look = ' fill="#8b949e"' if style and style.dim else ' font-weight="bold"' if style and style.bold else ""
            spans.append(f"<tspan{look}>{escape(text)}</tspan>")
        parts.append(f'<text x="14" y="{ROW * index + 4}" fill="#e6edf3" xml:space="preserve">{"".join(spans)}</text>')
    return svg(800, len(lines), "#0d1117", "Menlo, monospace", parts)


if __name__ == "__main__":
    print(chart(json.load(sys.stdin)) if sys.argv[1] == "chart" else terminal(sys.stdin.read()))
