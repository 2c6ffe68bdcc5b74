"""The section of RegConfidence that imports and exports transforms in the formats of other tools."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import qt
import slicer

from ..scene.transform_logic import export_transform, import_transform
from .panel import FormValues, Panel
from .widget_bindings import ChoiceBinding, NodeBinding, PathBinding, WidgetBinding

_IMPORT_FORMATS = {
    "": "As the file states",
    "fsl": "FSL matrix or warp",
    "greedy": "greedy matrix",
    "niftyreg": "NiftyReg matrix",
    "displacement-field": "LPS displacement field",
    "ras-displacement-field": "RAS displacement field",
    "spm": "SPM deformation field",
}
_EXPORT_FORMATS = {"itk": "ITK", "displacement-field": "Displacement field (ANTs)", "elastix": "elastix", "fsl": "FSL"}
# The suggested file name for a linear and for a non-linear transform.
_EXPORT_FILE_NAMES = {
    "itk": ("transform.tfm", "transform.h5"),
    "displacement-field": ("warp.nii.gz", "warp.nii.gz"),
    "elastix": ("TransformParameters.0.txt", "TransformParameters.0.txt"),
    "fsl": ("flirt.mat", "warp.nii.gz"),
}


class TransformFileSection:
    """Handles the Import and Export buttons of ``panel``, which take its fixed and moving volume."""

    def __init__(self, panel: Panel) -> None:
        self._panel = panel
        panel.ui.importTransformButton.connect("clicked()", self._onImportClicked)
        panel.ui.exportTransformButton.connect("clicked()", self._onExportClicked)

    def createBindings(self, ui: Any) -> list[WidgetBinding]:
        return [
            *map(PathBinding, (ui.importPath, ui.importSecondPath)),
            ChoiceBinding(ui.importFormat, _IMPORT_FORMATS),
            NodeBinding(ui.exportedTransform),
            ChoiceBinding(ui.exportFormat, _EXPORT_FORMATS),
        ]

    def updateVisibility(self, values: FormValues) -> None:
        self._panel.ui.importTransformButton.enabled = bool(values.importPath)
        self._panel.ui.exportTransformButton.enabled = values.exportedTransform is not None

    def _onImportClicked(self) -> None:
        panel, values = self._panel, self._panel.getValues()
        paths = [path for path in (values.importPath, values.importSecondPath) if path]
        with panel.jobController.reportErrors(), slicer.util.WaitCursor():
            node = import_transform(
                slicer.mrmlScene, paths, format=values.importFormat or None, fixed=values.fixed, moving=values.moving
            )
            panel.setValues(exportedTransform=node, evaluatedTransform=node)
            panel.jobController.showMessage(f"Imported as {node.GetName()}.")

    def _onExportClicked(self) -> None:
        panel, values = self._panel, self._panel.getValues()
        linearName, nonLinearName = _EXPORT_FILE_NAMES[values.exportFormat]
        suggestedName = linearName if values.exportedTransform.IsTransformToWorldLinear() else nonLinearName
        fileName = qt.QFileDialog.getSaveFileName(panel.ui.exportTransformButton, "Export transform", suggestedName, "")
        if not fileName:
            return
        with panel.jobController.reportErrors(), slicer.util.WaitCursor():
            path = export_transform(
                slicer.mrmlScene,
                values.exportedTransform,
                fileName,
                format=values.exportFormat,
                fixed=values.fixed,
                moving=values.moving,
                overwrite=Path(fileName).exists(),  # The dialog has then asked the user.
            )
            panel.jobController.showMessage(f"The transform was written to {path}")
