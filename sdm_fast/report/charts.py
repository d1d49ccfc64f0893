"""Line charts, rendered to SVG with Matplotlib."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_FIGURE_SIZE_INCHES = (4.4, 2.9)
_MAX_MARKER_COUNT = 19  # A curve with more points is drawn without markers.


def _create_axes(x_label: str, y_label: str = "") -> Axes:
    axes = Figure(_FIGURE_SIZE_INCHES, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _render_svg(axes: Axes) -> bytes:
    legend_handles, _ = axes.get_legend_handles_labels()
    if legend_handles:
        axes.legend(frameon=False, fontsize="small")
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return buffer.getvalue()


def plot_curves(
    lines: Mapping[str, Sequence[tuple[float, float]]], x_label: str, y_label: str = "", x_scale: str = "linear"
) -> bytes:
    """Return an SVG chart of ``lines``, which maps each legend entry to its (x, y) points."""
    axes = _create_axes(x_label, y_label)
    for name, points in lines.items():
        x, y = zip(*points)
        axes.plot(x, y, label=name, marker="o" if len(points) <= _MAX_MARKER_COUNT else "", markersize=3)
    axes.set_xscale(x_scale)
    return _render_svg(axes)
