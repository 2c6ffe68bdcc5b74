"""A displacement field with its linear stage, and their conversion to SimpleITK transforms."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from ..transforms.displacement_field import DisplacementField
from ..transforms.folding import remove_folds
from ..transforms.inversion import invert_field_densely
from ..transforms.matrices import build_field_transform, build_linear_transform
from .domain import RegistrationDomain


@dataclass(frozen=True, eq=False)
class Deformation:
    """The map ``x -> matrix @ (x + field(x))`` from fixed points to moving points.

    Attributes
    ----------
    matrix : ndarray, shape (dimension + 1, dimension + 1)
        The linear stage, in LPS mm.
    domain : RegistrationDomain
        Relates the field's stack coordinates to physical space.
    field : DisplacementField
        The deformation over the domain.
    """

    matrix: np.ndarray
    domain: RegistrationDomain
    field: DisplacementField

    @cached_property
    def tapered_field(self) -> DisplacementField:
        """The field, tapered to zero around the domain, which makes the map one-to-one over all of space."""
        return remove_folds(self.field.taper_border())

    def build_transform(self) -> sitk.Transform:
        """Build the composite transform from fixed points to moving points."""
        field_transform = build_field_transform(*self.domain.to_physical_field(self.tapered_field))
        return sitk.CompositeTransform([build_linear_transform(self.matrix), field_transform])

    def build_inverse_transform(self) -> sitk.Transform:
        """Build the composite transform from moving points to fixed points."""
        inverse_field = invert_field_densely(
            self.tapered_field, self.domain.stack_grid.spacing.min(), self.field.control_grid
        )
        field_transform = build_field_transform(*self.domain.to_physical_field(inverse_field))
        return sitk.CompositeTransform([field_transform, build_linear_transform(np.linalg.inv(self.matrix))])
