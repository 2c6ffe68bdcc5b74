"""Label outlines: their volume of label numbers, their colours and their legend."""

from __future__ import annotations

import colorsys
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ...images.grid import Grid
from ..page import Html, escape_html
from .content import PlacedImage, ViewerLabels
from .display_volumes import sample_volume

MAX_LABEL_NUMBER = 255  # The numbers are stored as uint8. Further labels reuse them.
MAP_COLOURS = ((255, 80, 60), (70, 200, 255), (255, 220, 0), (130, 255, 120))  # RGB, for maps drawn in one colour.
HUE_STEP = 0.618034  # The golden ratio keeps the hues of consecutive labels far apart.


@dataclass(frozen=True, eq=False)
class Outlines:
    """One label map on the display grid.

    Attributes
    ----------
    numbers : ndarray of uint8, three axes
        0 for the background, and a number from 1 for each label.
    colours : ndarray of uint8, shape (256, 3)
        The RGB colour of each number.
    names : list of str
        The name of each number from 1, or one name for a map that is drawn in one colour.
    is_registered : bool
        Whether the labels went through a transform, and so belong only to the views after registration.
    """

    numbers: np.ndarray
    colours: np.ndarray
    names: list[str]
    is_registered: bool

    @classmethod
    def from_labels(cls, source: ViewerLabels, grid: Grid, map_index: int) -> Outlines:
        """Sample ``source``. ``map_index`` selects its colour, unless it names its labels."""
        values = _sample_labels(source.labels, grid)
        if source.label_names:
            label_values, names = sorted(source.label_names), [name for _, name in sorted(source.label_names.items())]
            hues = np.arange(-1, MAX_LABEL_NUMBER) * HUE_STEP % 1
            colours = 255 * np.array([colorsys.hsv_to_rgb(hue, 0.75, 0.95) for hue in hues])
        else:
            label_values, names = np.unique(values).tolist(), [source.name]
            colours = np.tile(MAP_COLOURS[map_index % len(MAP_COLOURS)], (MAX_LABEL_NUMBER + 1, 1))
        ranks = np.searchsorted(np.array(label_values, np.float32), values)
        numbers = np.where(values == 0, 0, ranks % MAX_LABEL_NUMBER + 1).astype(np.uint8)
        return cls(numbers, colours.astype(np.uint8), names, source.labels.transform is not None)

    def draw_slice(self, pixels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Draw the outlines of a slice of ``numbers`` on the RGB ``pixels`` of the same size."""
        neighbours = np.stack([np.roll(numbers, step, axis) for step in (-1, 1) for axis in (0, 1)])
        is_outline = (numbers != 0) & (neighbours != numbers).any(axis=0)
        return np.where(is_outline[..., None], self.colours[numbers], pixels)

    def render_legend(self) -> Html:
        entries = []
        for index, name in enumerate(self.names):
            colour = tuple(self.colours[index % MAX_LABEL_NUMBER + 1].tolist())
            entries.append(escape_html(Html(f'<span style="color:rgb{colour}">■</span>&nbsp;'), f"{name}\u2003"))
        return escape_html(*entries)


def _sample_labels(labels: PlacedImage, grid: Grid) -> np.ndarray:
    """Sample one value for each combination of labels in the layers. Probabilities are rounded to 0 or 1."""
    image = labels.load_image()
    layer_count = image.GetNumberOfComponentsPerPixel()
    values = np.zeros(1)
    for index in range(layer_count):
        layer = image if layer_count == 1 else sitk.VectorIndexSelectionCast(image, index)
        layer_values = np.rint(np.nan_to_num(sample_volume(PlacedImage(layer, labels.transform), grid, "nearest")))
        values = values + (1 + index * MAX_LABEL_NUMBER) * layer_values
    return values
