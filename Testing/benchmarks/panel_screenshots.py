"""Renders the tutorials' screenshots: each panel after its demo, on the stand-ins, beside the slice views."""

import io
import tempfile

import numpy as np
import slicer
import vtk
from PIL import Image
from PySide6 import QtCore
from vtk.util import numpy_support

from benchmarks.common import FIGURES, ROOT
from slicer_scene import start_scene
from stand_ins.application import MODULES, start_application

SLICE_SIZE_PIXELS = 250
PANEL_WIDTH_PIXELS = 480
CASES = {
    "confidence": ("RegConfidence", {"mode": "register"}),
    "overlap": ("RegOverlap", {"mode": "overlap"}),
    "group": ("GroupwiseReg", {"mode": "group"}),
    "sequence": ("GroupwiseReg", {"mode": "sequence"}),
}


def render_panel(window):
    slicer.app.processEvents()
    window.resize(PANEL_WIDTH_PIXELS, window.layout().totalHeightForWidth(PANEL_WIDTH_PIXELS))
    slicer.app.processEvents()
    stream = QtCore.QBuffer()
    window.grab().save(stream, "PNG")
    return Image.open(io.BytesIO(stream.data().data())).convert("RGB")


def render_slice(view):
    """Render the volumes as the slice logic blends them, with the outline of each model that is visible in 2D."""
    view.GetSliceNode().SetDimensions(SLICE_SIZE_PIXELS, SLICE_SIZE_PIXELS, 1)
    view.FitSliceToBackground()
    producer = view.GetImageDataConnection().GetProducer()
    producer.Update()
    pixels = numpy_support.vtk_to_numpy(producer.GetOutputDataObject(0).GetPointData().GetScalars())
    pixels = pixels.reshape(SLICE_SIZE_PIXELS, SLICE_SIZE_PIXELS, -1)[..., :3].copy()
    to_pixels = np.linalg.inv(slicer.util.arrayFromVTKMatrix(view.GetSliceNode().GetXYToRAS()))
    for model in slicer.util.getNodesByClass("vtkMRMLModelNode"):
        if model.GetDisplayNode().GetVisibility2D() and not model.GetHideFromEditors():
            plane, cutter = vtk.vtkPlane(), vtk.vtkCutter()
            to_ras = np.linalg.inv(to_pixels)
            plane.SetOrigin(to_ras[:3, 3])
            plane.SetNormal(to_ras[:3, 2])
            cutter.SetCutFunction(plane)
            cutter.SetInputData(model.GetPolyData())
            cutter.Update()
            for index in range(cutter.GetOutput().GetNumberOfPoints()):
                x, y = np.rint(to_pixels @ [*cutter.GetOutput().GetPoint(index), 1])[:2].astype(int)
                pixels[y - 1 : y + 1, x - 1 : x + 1] = np.multiply(model.GetDisplayNode().GetColor(), 255)
    return Image.fromarray(pixels[::-1])


def main():
    with tempfile.TemporaryDirectory() as cache_directory:
        logic = start_scene(cache_directory)
        application = start_application(logic, [ROOT / module_name for module_name in MODULES])
        for case, (module_name, form_values) in CASES.items():
            module = application.modules[module_name]
            getattr(module.source, f"{module_name}Test")().applyToDemo(module_name, **form_values)
            panel = render_panel(module.window)
            views = ["Green"] if case == "sequence" else application.views
            screenshot = Image.new(
                "RGB", (panel.width + 8 + SLICE_SIZE_PIXELS, max(panel.height, len(views) * SLICE_SIZE_PIXELS)), "white"
            )
            screenshot.paste(panel)
            for row, view in enumerate(views):
                screenshot.paste(render_slice(application.views[view]), (panel.width + 8, row * SLICE_SIZE_PIXELS))
            screenshot.quantize(255, Image.Quantize.FASTOCTREE).save(FIGURES / f"panel-{case}.png", optimize=True)
            module.unload()
        application.stop()


if __name__ == "__main__":
    main()
