"""Every feature at three sizes: its input files, and how the library, the command and the scene call it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import get_data_directory
from benchmarks.peer_groups import list_subjects
from regsure.files.file_writer import write_file
from regsure.images.grid import Grid
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.transforms.lie_group import build_rotation
from regsure.transforms.matrices import build_linear_transform

SIZES = ("small", "usual", "large")
LARGE_CT_SIZE = (512, 512, 600)
SMALL_ROTATION = sitk.Euler3DTransform((0, 0, 0), 0, 0, np.radians(0.5))


def prepare_pair(size, directory, kind="images"):
    """Two hippocampi, two brains, or a CT enlarged to 512×512×600 in two poses. Its labels are bands of intensity."""
    if size != "large":
        return list_subjects("hippocampus" if size == "small" else "brains", 10)[kind == "labels"][-2:]
    paths = [directory / f"ct-{kind}-{side}.nii.gz" for side in range(2)]
    source = sitk.ReadImage(get_data_directory("pet-ct-mr") / "STS_001" / "CT_image.nii.gz")
    source_grid = Grid.from_image(source)
    grid = source_grid.regrid(LARGE_CT_SIZE[::-1], np.zeros(3), np.array(source_grid.shape) / LARGE_CT_SIZE[::-1])
    grid, source = Grid(grid.shape, np.diag([2.0, 2, 2, 1]) @ grid.to_physical), sitk.Image(source)
    source.SetOrigin([2 * x for x in source.GetOrigin()])
    source.SetSpacing([2 * x for x in source.GetSpacing()])
    if kind == "labels":
        source = sitk.SmoothingRecursiveGaussian(source, 5)
    for side, path in enumerate(paths):
        if not path.exists():
            pose = build_linear_transform(build_rotation(grid.centre, side * np.radians([2.0, -3.0, 4.0])))
            shape, *geometry = grid.get_itk_geometry()
            image = sitk.Resample(source, shape, pose, sitk.sitkLinear, *geometry, -1000, sitk.sitkInt16)
            voxels = sitk.GetArrayFromImage(image)
            if kind == "labels":
                voxels = np.searchsorted([-500, -50, 25, 60, 300], np.arange(-1024, 4096)).astype(np.uint8)[
                    voxels + 1024
                ]
            else:
                voxels += np.random.default_rng(side).integers(-20, 21, voxels.shape, np.int16)
            write_file(path, grid.create_image(voxels))
    return paths


def prepare_aligned_pair(size, directory):
    return prepare_pair(size, directory)[:1] * 2


def prepare_series(size, directory):
    """10, 40 or 400 frames of a breathing kidney, as one file."""
    frame_count, path = {"small": 10, "usual": 40, "large": 400}[size], directory / f"series-{size}.nii.gz"
    if not path.exists():
        slices = [
            sitk.JoinSeries([frame])
            for frame in simulate_perfusion_series(size=160, frames=frame_count, seed=21).frames
        ]
        sitk.WriteImage(sitk.JoinSeries(slices), path)
    return [path]


def list_cohort(size, directory, kind="images"):
    return list_subjects("hippocampus", 130)[kind == "labels"][-{"small": 3, "usual": 13, "large": 130}[size] :]


def write_rotation(directory):
    sitk.WriteTransform(SMALL_ROTATION, directory / "rotation.tfm")
    return directory / "rotation.tfm"


def call_scene_function(module, name, *arguments, **options):
    import slicer

    return getattr(importlib.import_module(f"regsure.scene.{module}"), name)(slicer.mrmlScene, *arguments, **options)


def correct_sequence(nodes, **options):
    return call_scene_function("motion_logic", "correct_sequence", *nodes, **options)


@dataclass(frozen=True)
class Feature:
    """``library`` takes the images and ``scene`` their nodes. ``command`` takes their paths and a transform's."""

    inputs: Callable
    command: Callable
    library: Callable
    scene: Callable | None = None


def build_pair_feature(model):
    return Feature(
        prepare_pair,
        lambda paths, _: [model, *paths],
        lambda images: getattr(regsure, f"register_{model}")(*images),
        lambda nodes: call_scene_function("confidence_logic", "register_nodes", *nodes, model=model),
    )


def build_motion_feature(model):
    return Feature(
        prepare_series,
        lambda paths, _: ["motion", *paths, "--model", model],
        lambda images: regsure.correct_motion(*images, model=model),
        partial(correct_sequence, model=model),
    )


def build_group_feature(model):
    return Feature(
        list_cohort,
        lambda paths, _: ["group", *paths, "--model", model],
        lambda images: regsure.register_group(images, model),
        lambda nodes: call_scene_function("group_logic", "register_volumes", nodes, model=model),
    )


def build_overlap_feature(inputs):
    return Feature(
        partial(inputs, kind="labels"),
        lambda paths, _: ["overlap", *paths],
        lambda images: regsure.overlap(images),
        lambda nodes: call_scene_function("overlap_logic", "overlap_of_nodes", nodes),
    )


FEATURES = {
    **{model: build_pair_feature(model) for model in ("rigid", "affine", "elastic")},
    "evaluate": Feature(
        prepare_pair,
        lambda paths, transform: ["evaluate", *paths, transform],
        lambda images: regsure.evaluate_registration(*images, SMALL_ROTATION),
    ),
    "apply": Feature(
        prepare_pair,
        lambda paths, transform: ["apply", transform, paths[1], "--reference", paths[0]],
        lambda images: regsure.apply_to_image(SMALL_ROTATION, *images[::-1]),
    ),
    "learn-prior": Feature(
        prepare_aligned_pair, lambda paths, _: ["learn-prior", *paths], lambda images: regsure.learn_prior([images])
    ),
    **{f"motion-{model}": build_motion_feature(model) for model in ("elastic", "rigid")},
    **{f"group-{model}": build_group_feature(model) for model in ("elastic", "rigid")},
    "overlap-pair": build_overlap_feature(prepare_pair),
    "overlap-group": build_overlap_feature(list_cohort),
    "quality": Feature(
        list_cohort,
        lambda paths, transform: ["quality", *paths, "--template", paths[0], "--transforms", *[transform] * len(paths)],
        lambda images: regsure.model_quality(images, [SMALL_ROTATION] * len(images), images[0]),
        lambda nodes: call_scene_function("overlap_logic", "quality_of_nodes", nodes, nodes[0]),
    ),
}
