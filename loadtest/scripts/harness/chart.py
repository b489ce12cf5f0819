"""Draws medians as an SVG: a panel of bars for each workload, on a scale of its own."""

from html import escape

from .rounds import Figures

COLUMNS, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 3, 310, 72, 170, 18
OURS, THEIRS = "#0b62d6", "#9aa4b1"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def panel(x: int, y: int, workload: str, figures: Figures) -> list[str]:
    medians = figures.medians()
    unit = figures.unit if figures.higher_is_better else f"{figures.unit}; lower is better"
    parts = [text(x, y, workload, ' font-weight="bold"'), text(x, y + LINE - 3, unit, ' fill="#57606a"')]
    for row, (server, value) in enumerate(medians.items()):
        top, width = y + (row + 1) * LINE + 4, BAR_WIDTH * value / max(medians.values())
        colour = OURS if server == "shardfleet" else THEIRS
        parts += [
            text(x, top + 11, server),
            f'<rect x="{x + LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="{LINE - 4}" fill="{colour}"/>',
            text(x + LABEL_WIDTH + width + 5, top + 11, f"{value:,.0f}" if value >= 100 else f"{value:.3g}"),
        ]
    return parts


def bars(title: str, results: dict[str, Figures]) -> str:
    panel_height = LINE * (3 + max(len(figures.rounds) for figures in results.values()))
    width = PANEL_WIDTH * min(COLUMNS, max(len(results), 2)) + 16
    height = 40 + panel_height * -(-len(results) // COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"'
        ' font-family="sans-serif" font-size="12" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(16, 24, title, ' font-size="15" font-weight="bold"'),
    ]
    for index, (workload, figures) in enumerate(results.items()):
        parts += panel(16 + index % COLUMNS * PANEL_WIDTH, 52 + index // COLUMNS * panel_height, workload, figures)
    return "\n".join([*parts, "</svg>\n"])
