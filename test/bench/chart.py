"""Draws figures as an SVG bar chart: one panel for each, on a scale of its own from zero."""

from html import escape
from typing import Sequence

from .figures import Figure, number

COLUMNS = 2
PANEL_WIDTH = 440
LABEL_WIDTH = 130
BAR_WIDTH = 230
ROW_HEIGHT = 20
MARGIN = 16

SUBJECT_COLOUR = "#1f6feb"
OTHER_COLOUR = "#afb8c1"


def draw(figures: Sequence[Figure]) -> str:
    shapes = []
    top = MARGIN
    for start in range(0, len(figures), COLUMNS):
        row = figures[start:start + COLUMNS]
        for column, figure in enumerate(row):
            shapes += [f'<g transform="translate({MARGIN + column * PANEL_WIDTH} {top})">',
                       *_panel(figure), "</g>"]
        top += (max(len(figure.samples) for figure in row) + 2) * ROW_HEIGHT
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" '
        f'viewBox="0 0 {width} {top}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        "<title>Benchmark results; longer bars are better</title>",
        '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def _panel(figure: Figure) -> list[str]:
    shapes = [f'<text y="12"><tspan font-weight="bold">{escape(figure.name)}</tspan> '
              f'({escape(figure.unit)})</text>']
    longest = max(map(figure.median, figure.samples))
    for row, contender in enumerate(figure.samples, start=1):
        value, y = figure.median(contender), row * ROW_HEIGHT
        length = BAR_WIDTH * value / longest
        colour = SUBJECT_COLOUR if contender == figure.subject else OTHER_COLOUR
        shapes += [
            f'<text x="{LABEL_WIDTH - 6}" y="{y + 12}" text-anchor="end">'
            f'{escape(contender)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + length + 6:.1f}" y="{y + 12}">{number(value)}</text>']
    return shapes
