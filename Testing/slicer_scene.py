"""A real MRML scene from the ``slicer-core`` wheel, with the module logics that the application would start."""

import types

import slicer

_LOGIC_CLASS_STEMS = {
    "Colors": "Color",
    "Volumes": "Volumes",
    "Transforms": "Transform",
    "Segmentations": "SegmentationsModule",
    "Sequences": "Sequences",
    "Markups": "Markups",
    "Tables": "Tables",
    "Plots": "Plots",
}


def start_scene(cache_directory):
    """Create ``slicer.mrmlScene`` and ``slicer.modules``. Keep the returned application logic alive."""
    scene, application = slicer.vtkMRMLScene(), slicer.vtkSlicerApplicationLogic()
    application.SetMRMLScene(scene)
    cache, io_manager = slicer.vtkCacheManager(), slicer.vtkDataIOManager()
    cache.SetRemoteCacheDirectory(str(cache_directory))
    io_manager.SetCacheManager(cache)
    scene.SetDataIOManager(io_manager)
    scene.SetCacheManager(cache)
    slicer.mrmlScene, slicer.modules = scene, types.SimpleNamespace()
    for module, stem in _LOGIC_CLASS_STEMS.items():
        logic = getattr(slicer, f"vtkSlicer{stem}Logic")()
        logic.SetMRMLApplicationLogic(application)
        application.SetModuleLogic(module, logic)
        logic.SetMRMLScene(scene)
        setattr(slicer.modules, module.lower(), types.SimpleNamespace(logic=lambda logic=logic: logic))
    application.SetColorLogic(slicer.modules.colors.logic())
    return application
