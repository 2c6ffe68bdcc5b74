"""A member's deformation on disk, so that the memory of a result does not grow with the size of the group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..confidence.field_error import FieldErrorModel
from ..core.array_store import ArrayStore
from ..elastic.deformation import Deformation
from ..elastic.domain import RegistrationDomain
from ..images.grid import Grid
from ..transforms.displacement_field import DisplacementField


@dataclass(frozen=True, eq=False)
class StoredDeformation:
    """A ``Deformation`` and its error model, whose arrays are entries of ``store`` under ``key``. It is picklable."""

    store: ArrayStore
    key: str
    matrix: np.ndarray
    domain: RegistrationDomain
    control_grid: Grid

    @classmethod
    def from_deformation(cls, store: ArrayStore, key: str, deformation: Deformation) -> StoredDeformation:
        """Write ``deformation`` to ``store``. `store_error_model` writes its error model."""
        store[f"{key}/field"] = {"vectors": deformation.field.vectors}
        return cls(store, key, deformation.matrix, deformation.domain, deformation.field.control_grid)

    def load_deformation(self) -> Deformation:
        """Read the deformation."""
        field = DisplacementField(self.store[f"{self.key}/field"]["vectors"], self.control_grid)
        return Deformation(self.matrix, self.domain, field)

    def load_error_model(self) -> FieldErrorModel:
        """Read the error model."""
        return FieldErrorModel.from_record(self.store[f"{self.key}/error model"])

    def build_transform(self) -> sitk.Transform:
        """Build the transform from template points to member points."""
        return self.load_deformation().build_transform()

    def build_inverse_transform(self) -> sitk.Transform:
        """Build the transform from member points to template points."""
        return self.load_deformation().build_inverse_transform()


def store_error_model(store: ArrayStore, key: str, error_model: FieldErrorModel) -> None:
    """Write the error model of the `StoredDeformation` with ``key``."""
    store[f"{key}/error model"] = error_model.to_record()
