"""The declarations of options that several public functions have."""

from __future__ import annotations

from typing import Annotated

from ..images.resampling import INTERPOLATIONS
from ..linear.solver import METHODS
from ..metrics.features import FEATURE_EXTRACTORS
from .options import Option

type ConfidenceLevel = Annotated[float, Option(minimum=0, maximum=1, exclusive=True)]
type DataTerm = Annotated[str, Option(choices=FEATURE_EXTRACTORS)]
type Interpolation = Annotated[str, Option(choices=INTERPOLATIONS)]
type Method = Annotated[str, Option(choices=METHODS)]
type Smoothness = Annotated[float, Option(minimum=0.01, maximum=100)]
