"""The style and rendering shared by all figures. Series differ by marker and by color, in the Okabe-Ito palette."""

import atexit
import io
import math
import shutil
import string
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import matplotlib
from fontTools.subset import Options, Subsetter
from fontTools.ttLib import TTFont
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, findfont, fontManager
from matplotlib.layout_engine import ConstrainedLayoutEngine

from metaphor.analysis.marks import explain_marks

# In inches, for a two-column page.
COLUMN_WIDTH, PAGE_WIDTH = 3.3, 6.8
_FONT, _FONT_SIZE = "DejaVu Sans", 7.5

# The lengths are coprime, so a repeated color gets a different marker.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#E69F00")
_MARKERS = "os^Dvp>"
_MARKS_GID = "marks"
_FOOTER_CHARACTERS_PER_INCH = 24
_RC_PARAMS: Any = {
    "font.size": _FONT_SIZE,
    "axes.titlesize": _FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.labelsize": _FONT_SIZE,
    "figure.constrained_layout.use": False,
    "figure.autolayout": False,
    "axes.titley": 1.0,  # A fixed position avoids measuring the axes on every draw.
    "legend.frameon": False,
    "lines.markerfacecolor": "white",  # Only the marker of a finding is filled.
    "lines.markeredgewidth": 0.7,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "svg.fonttype": "none",  # Text elements are smaller than paths, and display in any script.
    "svg.hashsalt": "metaphor",
    "text.parse_math": False,
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"dpi": 300, "pil_kwargs": {"compress_level": 1}},
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
}


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    model: str | None  # None if the figure shows several models.
    caption: str
    contents: dict[str, bytes]  # Keyed by file extension.


def render_figure(
    name: str, model: str | None, caption: str, draw_figure: Callable[[], Figure], notes: Sequence[str]
) -> RenderedFigure:
    """Call `draw_figure` under the shared style, add a footer with `notes`, and render it in every format."""
    contents = {}
    rc_params = {**_RC_PARAMS, "font.family": _register_fonts()}
    # Matplotlib warns about each character of a name that the font lacks.
    with matplotlib.rc_context(rc_params), warnings.catch_warnings(action="ignore"):
        figure = draw_figure()
        # A figure with a layout engine is drawn twice for each format, so the layout is run once, explicitly.
        ConstrainedLayoutEngine(rect=_add_footer(figure, notes)).execute(figure)
        for extension, options in _SAVE_OPTIONS.items():
            figure.savefig(buffer := io.BytesIO(), format=extension, **options)
            contents[extension] = buffer.getvalue()
    return RenderedFigure(name, model, caption, contents)


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": _COLORS[index % len(_COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}


def create_panels(count: int, max_columns: int, width: float, row_height: float) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` panels. The caller sets equal limits, because sharing many axes is very slow."""
    row_count = math.ceil(count / max_columns)
    column_count = math.ceil(count / row_count)
    figure = Figure((width, 0.7 + row_count * row_height))
    panels = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for index, axes in enumerate(panels):
        axes.tick_params(labelleft=index % column_count == 0)
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


def draw_marks(axes: Axes, x_values: Iterable[float], y_values: Iterable[float], marks: Iterable[str]) -> None:
    """Draw each of `marks` to the right of its coordinates, which are usually the end of a confidence interval."""
    for x, y, symbols in zip(x_values, y_values, marks, strict=True):
        if symbols:
            axes.annotate(symbols, (x, y), (2.5, 0), textcoords="offset points", size=6, va="center", gid=_MARKS_GID)


def label_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(axis="x", color="0.9", linewidth=0.6)
    axes.set_axisbelow(True)


def abbreviate_name(name: str, max_length: int = 20) -> str:
    """Replace the middle of `name` with an ellipsis if it exceeds `max_length`."""
    half_length = (max_length - 1) // 2
    return name if len(name) <= max_length else f"{name[:half_length]}…{name[-half_length:]}"


@cache
def _register_fonts() -> list[str]:
    """Register a Latin subset of the font, which embeds in a PDF many times faster, and return the font families."""
    font, subsetter = TTFont(findfont(_FONT)), Subsetter(Options(layout_features=[], hinting=False))
    for table in ("GSUB", "GPOS", "GDEF", "MATH", "FFTM", "kern"):
        del font[table]
    subsetter.populate(text=f"{string.printable}−…“”")
    subsetter.subset(font)
    directory = tempfile.mkdtemp(prefix="metaphor-font-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    font.save(path := f"{directory}/latin.ttf")
    fontManager.ttflist.append(FontEntry(path, name=f"{_FONT} Latin", size="scalable"))
    return [f"{_FONT} Latin", _FONT, "sans-serif"]


def _add_footer(figure: Figure, notes: Sequence[str]) -> tuple[float, float, float, float]:
    """Add a footer with `notes` and the definition of each mark in `figure`, and return the rectangle above it."""
    marks = (text.get_text() for axes in figure.axes for text in axes.texts if text.get_gid() == _MARKS_GID)
    line_length = int(_FOOTER_CHARACTERS_PER_INCH * figure.get_figwidth())
    lines = [line for note in (*explain_marks(marks), *notes) for line in textwrap.wrap(note, line_length)]
    if not lines:
        return 0, 0, 1, 1
    footer_height = 0.06 + 0.1 * len(lines)  # In inches.
    height = figure.get_figheight() + footer_height
    figure.set_figheight(height)
    figure.text(0.01, 0.02 / height, "\n".join(lines), size=5.5, va="bottom")
    if label := figure.get_supxlabel():  # The layout engine would draw this label over the footer.
        figure.supxlabel(label, y=footer_height / height)
        footer_height += 0.03 + 0.13 * len(label.splitlines())
    return 0, footer_height / height, 1, 1 - footer_height / height
