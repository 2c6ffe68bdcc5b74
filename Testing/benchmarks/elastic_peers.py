"""The deformable peers, at the settings that their makers suggest unless a docstring says otherwise.

Each takes two SimpleITK images, and returns a SimpleITK transform and the seconds of the peer's own calls.
NiftyReg's programs must be on the path (conda-forge: ``niftyreg``). ConvexAdam needs those too, PyTorch
(conda-forge: ``pytorch-cpu``) and ``pip install --no-deps convexadam``.
"""

import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.common import time_call
from regsure.images.grid import Grid
from regsure.images.volume import compute_bounding_box
from regsure.transforms.matrices import build_field_transform, build_linear_transform

ELASTIX_BENDING_WEIGHT = 100  # Relative to mutual information. The best is 30 on brain-slices and 300 on echoes:tuning.
CONVEX_ADAM_MAX_VOXEL_COUNT = 2_500_000


def run_greedy(fixed, moving, iterations="100x50x10"):
    from picsl_greedy import Greedy2D, Greedy3D

    dimension = fixed.GetDimension()
    program = (Greedy2D if dimension == 2 else Greedy3D)()
    flags = f"-i fixed moving -m NCC {'x'.join('2' * dimension)} -V 0"

    def execute_stages():
        images, levels = {"fixed": fixed, "moving": moving, "out": io.StringIO()}, f"{iterations.rpartition('x')[0]}x0"
        program.execute(f"{flags} -a -dof 12 -ia-image-centers -n {levels} -o linear", linear=None, **images)
        program.execute(f"{flags} -it linear -n {iterations} -o warp", warp=None, **images)

    _, seconds = time_call(execute_stages)
    return sitk.CompositeTransform([_convert_ras_matrix(program["linear"]), _convert_field(program["warp"])]), seconds


def run_greedy_cropped(fixed, moving):
    """Run greedy on inputs cropped to their non-zero voxels, which is its fastest use on skull-stripped images."""
    return run_greedy(
        *(image[compute_bounding_box(sitk.GetArrayViewFromImage(image) > 0, 4)[::-1]] for image in (fixed, moving))
    )


def run_ants(fixed, moving, transform_type="SyN", **options):
    import ants

    with tempfile.TemporaryDirectory() as directory:
        images = [ants.image_read(path) for path in _write_images(directory, fixed, moving, "nii")]
        result, seconds = time_call(ants.registration, *images, transform_type, outprefix=f"{directory}/out", **options)
        field_path, linear_path = result["fwdtransforms"]
        transforms = [sitk.ReadTransform(linear_path), _convert_field(sitk.ReadImage(field_path))]
        return sitk.CompositeTransform(transforms), seconds


def run_ants_cc(fixed, moving):
    return run_ants(fixed, moving, syn_metric="CC", syn_sampling=2, reg_iterations=(100, 50, 10))


def run_elastix(fixed, moving, bending_weight=None):
    """Run the default affine and B-spline maps. ``bending_weight`` replaces the weight of the bending energy."""

    def build_maps(parameters):
        affine_map, bspline_map = (parameters.GetDefaultParameterMap(name) for name in ("affine", "bspline"))
        if bending_weight is not None:
            bspline_map["Registration"] = ["MultiMetricMultiResolutionRegistration"]
            bspline_map["Metric"] = ["AdvancedMattesMutualInformation", "TransformBendingEnergyPenalty"]
            bspline_map["Metric0Weight"], bspline_map["Metric1Weight"] = ["1"], [str(bending_weight)]
        return [affine_map, bspline_map]

    field, seconds = _run_elastix_maps(fixed, moving, build_maps)
    return _convert_field(field), seconds


def run_elastix_bending(fixed, moving):
    return run_elastix(fixed, moving, ELASTIX_BENDING_WEIGHT)


def run_elastix_groupwise(frames):
    """Run the default groupwise map with the PCA metric on 2D frames. Return one transform per frame, and seconds."""

    def build_maps(parameters):
        groupwise_map = parameters.GetDefaultParameterMap("groupwise")
        groupwise_map["Metric"] = ["PCAMetric2"]
        return [groupwise_map]

    series = sitk.JoinSeries(frames)
    field, seconds = _run_elastix_maps(series, series, build_maps)
    in_plane = sitk.Compose([sitk.VectorIndexSelectionCast(field, axis) for axis in (0, 1)])
    return [_convert_field(in_plane[:, :, index]) for index in range(len(frames))], seconds


def run_niftyreg(fixed, moving):
    """Run ``reg_aladin`` and ``reg_f3d`` on 3D images. The time includes their reading of the files."""
    import nibabel

    with tempfile.TemporaryDirectory() as directory:
        seconds = _run_aladin(directory, fixed, moving)[1]
        seconds += _run_program(directory, "reg_f3d -ref fixed.nii -flo moving.nii -aff affine.txt -cpp spline.nii")
        _run_program(directory, "reg_transform -ref fixed.nii -def spline.nii positions.nii")
        ras_points = nibabel.load(f"{directory}/positions.nii").get_fdata()[:, :, :, 0].T
    grid = Grid.from_image(fixed)
    displacements = ras_points.reshape(3, -1) * [[-1], [-1], [1]] - grid.compute_voxel_centres()
    return build_field_transform(displacements.reshape(3, *grid.shape), grid), seconds


def run_convex_adam(fixed, moving):
    """Run ConvexAdam on 3D images, on an isotropic grid. It has no linear stage, so it starts from ``reg_aladin``'s."""
    import torch
    from convexAdam.convex_adam_MIND import convex_adam_pt

    with tempfile.TemporaryDirectory() as directory:
        linear_transform, seconds = _run_aladin(directory, fixed, moving)
    fixed_grid = Grid.from_image(fixed)
    extent = fixed_grid.shape * fixed_grid.spacing
    spacing = max(fixed_grid.spacing.min(), (extent.prod() / CONVEX_ADAM_MAX_VOXEL_COUNT) ** (1 / 3))
    grid = fixed_grid.regrid(np.ceil(extent / spacing), np.zeros(3), spacing / fixed_grid.spacing)
    reference = grid.create_image(np.zeros(grid.shape, np.float32))
    tensors = [
        torch.from_numpy(
            sitk.GetArrayFromImage(sitk.Resample(image, reference, transform, useNearestNeighborExtrapolator=True))
        )
        for image, transform in ((fixed, sitk.AffineTransform(3)), (moving, linear_transform))
    ]
    # The default node spacing of 6 voxels suits images of about 150 voxels a side.
    node_spacing = int(np.clip(round(grid.size ** (1 / 3) / 24), 2, 6))
    voxel_displacements, convex_adam_seconds = time_call(
        convex_adam_pt, *tensors, grid_sp=node_spacing, dtype=torch.float32
    )
    field = np.einsum("ij,...j->i...", grid.to_physical[:-1, :-1], voxel_displacements)
    return sitk.CompositeTransform(
        [linear_transform, build_field_transform(field, grid)]
    ), seconds + convex_adam_seconds


def register_to_one_frame(peer, frames, reference_index):
    """Apply a pairwise peer to a series. Return one transform per frame, and the total seconds."""
    identity_run = (sitk.AffineTransform(frames[0].GetDimension()), 0.0)
    runs = [
        identity_run if index == reference_index else peer(frames[reference_index], frame)
        for index, frame in enumerate(frames)
    ]
    return [transform for transform, _ in runs], sum(seconds for _, seconds in runs)


def _convert_field(image):
    return sitk.DisplacementFieldTransform(sitk.Cast(image, sitk.sitkVectorFloat64))


def _convert_ras_matrix(matrix):
    ras_to_lps = np.diag([-1, -1, 1, 1][: len(matrix)])
    return build_linear_transform(ras_to_lps @ matrix @ ras_to_lps)


def _write_images(directory, fixed, moving, extension):
    paths = [f"{directory}/{name}.{extension}" for name in ("fixed", "moving")]
    for image, path in zip((fixed, moving), paths, strict=True):
        sitk.WriteImage(image, path)
    return paths


def _run_program(directory, command):
    """Run a program in ``directory``, and return its seconds."""
    return time_call(subprocess.run, command.split(), cwd=directory, check=True, capture_output=True)[1]


def _run_aladin(directory, fixed, moving):
    _write_images(directory, fixed, moving, "nii")
    seconds = _run_program(directory, "reg_aladin -ref fixed.nii -flo moving.nii -aff affine.txt")
    return _convert_ras_matrix(np.loadtxt(f"{directory}/affine.txt")), seconds


def _run_elastix_maps(fixed, moving, build_maps):
    """Return the displacement field as an image on the fixed grid, and the seconds."""
    import itk

    with tempfile.TemporaryDirectory() as directory:
        images = [itk.imread(path, itk.F) for path in _write_images(directory, fixed, moving, "mha")]
        parameters = itk.ParameterObject.New()
        for parameter_map in build_maps(parameters):
            parameters.AddParameterMap(parameter_map)
        register = itk.elastix_registration_method  # The first access loads the library, which is not timed.
        (_, transforms), seconds = time_call(register, *images, parameter_object=parameters, log_to_console=False)
        field_path = str(Path(directory) / "field.mha")
        itk.imwrite(itk.transformix_deformation_field(images[1], transforms, output_directory=directory), field_path)
        return sitk.ReadImage(field_path), seconds


PAIRWISE_PEERS = {
    "greedy": run_greedy,
    "greedy-cropped": run_greedy_cropped,
    "ants": run_ants,
    "ants-cc": run_ants_cc,
    "elastix": run_elastix,
    "elastix-bending": run_elastix_bending,
    "niftyreg": run_niftyreg,
    "convexadam": run_convex_adam,
}
