"""The histogram and the ROC curve of inlier scores, written directly as SVG.

They are the only charts of `score`, and importing Matplotlib would take longer than rendering the rest of the report.
"""

import math

import numpy as np

_INLIER_COLOR = "#2563eb"
_OUTLIER_COLOR = "#ea580c"
_BIN_COUNT = 50
_MAX_TICKS = 6
_MAX_ROC_POINTS = 500
# The size of the image and the bounds of its plot area, in points. They match those of the line charts.
_WIDTH, _HEIGHT = 317, 209
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 305, 20, 174
_LEGEND_SPACING = 84


def _compute_ticks(low: float, high: float, min_step: float = 0.0) -> np.ndarray:
    """Return ticks in [low, high] whose step is 1, 2 or 5 times a power of 10, and at least ``min_step``."""
    min_step = max(min_step, (high - low) / _MAX_TICKS)
    decade = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= min_step)
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step


def _draw_text(x: float, y: float, content: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{content}</text>'


class _PlotArea:
    """Creates SVG elements for scores in [min_score, max_score] and counts in [0, max_count]."""

    def __init__(self, min_score: float, max_score: float, max_count: int) -> None:
        self.min_score = min_score
        self.max_score = max_score
        self.max_count = max_count

    def to_x(self, score: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (score - self.min_score) / (self.max_score - self.min_score)

    def to_y(self, count: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * count / self.max_count

    def draw_axes(self, x_title: str, y_title: str) -> list[str]:
        elements = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="black" stroke-width="0.8"/>']
        for score in _compute_ticks(self.min_score, self.max_score):
            elements.append(_draw_text(self.to_x(score), _BOTTOM + 14, f"{score:g}"))
        for count in _compute_ticks(0, self.max_count, min_step=1):
            elements.append(_draw_text(_LEFT - 5, self.to_y(count) + 3, f"{count:,.0f}", "end"))
        elements.append(_draw_text((_LEFT + _RIGHT) / 2, _HEIGHT - 5, x_title))
        elements.append(_draw_text(_LEFT - 30, _TOP - 9, y_title, "start"))
        return elements

    def draw_bars(self, edges: np.ndarray, counts: np.ndarray, color: str) -> str:
        steps = "".join(f"V{self.to_y(count):.1f}H{self.to_x(edge):.1f}" for count, edge in zip(counts, edges[1:]))
        return f'<path d="M{self.to_x(edges[0]):.1f} {_BOTTOM}{steps}V{_BOTTOM}Z" fill="{color}" opacity="0.6"/>'

    def draw_dashed_line(self, score: float) -> str:
        return f'<path d="M{self.to_x(score):.1f} {_TOP}V{_BOTTOM}" stroke="black" stroke-dasharray="5 3"/>'


def _render_svg(elements: list[str]) -> bytes:
    attributes = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="DejaVu Sans, sans-serif" font-size="10"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{"".join(elements)}</svg>'.encode()


def plot_histogram(scores: np.ndarray, is_inlier: np.ndarray | None, threshold: float | None) -> bytes:
    """Return an SVG histogram of ``scores``, with separate series for inliers and outliers if ``is_inlier`` is set."""
    scores = scores.astype(float)
    edges = np.histogram_bin_edges(scores if threshold is None else np.append(scores, threshold), _BIN_COUNT)
    series = {_INLIER_COLOR: scores}
    legend = []
    if is_inlier is not None:
        series = {_INLIER_COLOR: scores[is_inlier], _OUTLIER_COLOR: scores[~is_inlier]}
        legend = [f'<tspan fill="{_INLIER_COLOR}">■</tspan> known', f'<tspan fill="{_OUTLIER_COLOR}">■</tspan> outlier']
    counts_by_color = {color: np.histogram(values, edges)[0] for color, values in series.items()}

    plot = _PlotArea(edges[0], edges[-1], max_count=max(int(counts.max()) for counts in counts_by_color.values()))
    elements = [plot.draw_bars(edges, counts, color) for color, counts in counts_by_color.items()]
    elements += plot.draw_axes("score", "images")
    if threshold is not None:
        elements.append(plot.draw_dashed_line(threshold))
        legend.append("- - threshold")
    for index, entry in enumerate(reversed(legend)):
        elements.append(_draw_text(_RIGHT - index * _LEGEND_SPACING, _TOP - 9, entry, "end"))
    return _render_svg(elements)


def compute_roc_curve(scores: np.ndarray, is_inlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive rates at each distinct score, with inliers as the positive class."""
    order = np.argsort(-scores, kind="stable")
    ends_tie = np.append(np.diff(scores[order]) != 0, True)
    outlier_counts, inlier_counts = (np.cumsum(mask[order])[ends_tie] for mask in (~is_inlier, is_inlier))
    return np.append(0, outlier_counts / outlier_counts[-1]), np.append(0, inlier_counts / inlier_counts[-1])


def plot_roc_curve(scores: np.ndarray, is_inlier: np.ndarray) -> bytes:
    """Return an SVG chart of the ROC curve. ``is_inlier`` must contain both values."""
    percentages = 100 * np.stack(compute_roc_curve(scores, is_inlier), 1)
    percentages = percentages[np.unique(np.linspace(0, len(percentages) - 1, _MAX_ROC_POINTS).astype(int))]
    plot = _PlotArea(0, 100, max_count=100)
    points = " ".join(f"{plot.to_x(x):.1f},{plot.to_y(y):.1f}" for x, y in percentages)
    curve = f'<polyline points="{points}" fill="none" stroke="{_INLIER_COLOR}" stroke-width="1.5"/>'
    return _render_svg([*plot.draw_axes("% of the outliers kept", "% of the known images kept"), curve])
