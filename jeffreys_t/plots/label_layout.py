"""Placement of point labels. This module imports matplotlib, so import it only to draw."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Annotation

from jeffreys_t.utils.typing import FloatArray

# The offsets are in points, and in order of preference.
_OFFSETS = ((8, 0), (-8, 0), (5, 11), (-5, 11), (5, -11), (-5, -11))


class LabelLayout(Artist):
    """Moves each of `labels` clear of `markers`, the legend and earlier labels, or hides it.

    It does so whenever the axes are drawn, because their size is not final before then.
    """

    zorder = -np.inf

    def __init__(
        self, ax: Axes, labels: list[Annotation], markers: FloatArray, radii: FloatArray
    ) -> None:
        super().__init__()
        self.ax, self.labels, self.markers = ax, labels, markers
        self.radii = radii  # The radius of each marker, in points.
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        ax, radius = self.ax, self.radii[:, None] * self.ax.figure.dpi / 72
        centers = ax.transData.transform(self.markers)
        boxes = np.hstack([centers - radius, centers + radius])  # Left, bottom, right, top.
        if legend := ax.get_legend():
            boxes = np.vstack([boxes, legend.get_window_extent(renderer).extents])
        for label in self.labels:
            label.set_visible(True)
            for offset in _OFFSETS:
                label.set(position=offset, ha="left" if offset[0] > 0 else "right")
                box = label.get_window_extent(renderer)
                overlaps = ((boxes[:, :2] <= box.max) & (boxes[:, 2:] >= box.min)).all(axis=1)
                if not overlaps.any() and ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max):
                    boxes = np.vstack([boxes, box.extents])
                    break
            else:
                label.set_visible(False)
