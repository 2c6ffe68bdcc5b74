"""A learned joint intensity density, and its stored form."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..files.paths import PathLike
from ..files.records import Record, build_record, read_record
from ..metrics.histogram import PRIOR_BINS
from ..outputs.descriptors import FileOutput, Output, Summary
from .base import Result
from .stored import StoredResult

PRIOR_FILE, PRIOR_FILE_FORMAT, PRIOR_FILE_VERSION = "prior.json", "prior", 1
PIXELS_PER_BIN = 7  # Makes the report's picture 336 pixels wide.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Prior(Result):
    """The result of `learn_prior`.

    Attributes
    ----------
    density : ndarray, shape (48, 48)
        The probability of each fixed bin (rows) and moving bin (columns), over each image's own intensity range.
    pairs : int
        The number of pairs that it was learned from.

    Examples
    --------
    >>> prior = regsure.learn_prior([("fixed.nii.gz", "fixed.nii.gz")])
    >>> round(float(prior.density.sum()), 3)
    1.0
    """

    FORMAT_NAME = "learn-prior"
    FORMAT_VERSION = 1

    density: np.ndarray
    pairs: int

    def build_summary(self) -> Summary:
        return Summary(title="Intensity prior", headline=f"Learned {PRIOR_FILE} from {self.pairs} aligned pair(s).")

    def list_outputs(self) -> list[Output]:
        record = build_record(PRIOR_FILE_FORMAT, PRIOR_FILE_VERSION, pairs=self.pairs, density=self.density)
        return [FileOutput(file_name=PRIOR_FILE, load=lambda: record)]

    def render_report(self) -> str:
        from ..outputs.page import render_figure, render_section
        from ..outputs.report import render_report
        from ..outputs.slice_rendering import apply_colour_map, render_colour_bar

        log_density = np.log10(self.density[::-1]).repeat(PIXELS_PER_BIN, axis=0).repeat(PIXELS_PER_BIN, axis=1)
        limits = (float(log_density.min()), float(log_density.max()))
        caption = "Fixed intensity increases upward, moving intensity rightward. Sharp ridges make a useful prior."
        figure = render_figure(apply_colour_map(log_density, limits), caption)
        section = render_section("Joint density", figure, render_colour_bar(limits, "log10 of the density"))
        return render_report(self.build_summary(), [], [section])

    def to_record(self) -> Record:
        return {"pairs": self.pairs, "prior": PRIOR_FILE}

    @classmethod
    def from_record(cls, record: Record, stored: StoredResult) -> Prior:
        return load_prior(stored.get_path(PRIOR_FILE))


def load_prior(source: Prior | PathLike) -> Prior:
    """Load a prior from ``prior.json``, or from the directory that holds it.

    Examples
    --------
    >>> directory = regsure.learn_prior([("fixed.nii.gz", "fixed.nii.gz")]).save("saved-prior")
    >>> regsure.load_prior(directory).pairs
    1
    """
    if isinstance(source, Prior):
        return source
    path = Path(source) / PRIOR_FILE if Path(source).is_dir() else Path(source)
    record = read_record(path, "prior", PRIOR_FILE_FORMAT, PRIOR_FILE_VERSION)
    try:
        density = np.array(record["density"], float).reshape(PRIOR_BINS.count, PRIOR_BINS.count)
        if not (density > 0).all():
            raise ValueError("the density is not positive")
        return Prior(density=density, pairs=record["pairs"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The prior ({path}) is damaged: {error!r}. Create it again with learn-prior.") from error
