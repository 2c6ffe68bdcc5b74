"""Round trips of transforms with other tools, on oblique, anisotropic grids of opposite handedness.

Each tool resamples three ramp images whose values are the moving image's voxel indices, which shows where it maps
every fixed voxel. The table gives the largest distance from RegSure's resampling, in moving voxels. On import, the
tool has written the file; on export, RegSure has. NiftyReg's programs must be on ``PATH``.

Usage: ``transform_round_trips [TOOL ...]``.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

import regsure
from benchmarks.common import print_table, run_in_new_process
from regsure.images.grid import Grid, build_homogeneous_matrix

LINEAR_TOLERANCE, FIELD_TOLERANCE = 0.01, 0.1  # Voxels.
RAMP_OFFSET = 10  # Separates the index 0 from the fill value.
FIXED, MOVING = "fixed.nii", "moving.nii"
RAMPS = [f"ramp{axis}.nii" for axis in range(3)]


def create_grid(shape, spacing, degrees):
    axes = (Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing)[:, ::-1]
    return Grid(shape, build_homogeneous_matrix(axes, [12, -20, 30] - axes @ (np.array(shape) - 1) / 2))


def create_true_transform(is_linear):
    rotation = Rotation.from_euler("xyz", (3, -4, 5), degrees=True).as_matrix() * (1.04, 0.97, 1.02)
    affine = sitk.AffineTransform(rotation.ravel().tolist(), (2, -3, 1.5), (12, -20, 30))
    if is_linear:
        return affine
    bspline = sitk.BSplineTransformInitializer(sitk.ReadImage(FIXED), (3, 3, 3))
    bspline.SetParameters(np.random.default_rng(1).normal(0, 3, bspline.GetNumberOfParameters()).tolist())
    return sitk.CompositeTransform([affine, bspline])


def write_images(handedness):
    fixed_grid = create_grid((28, 36, 44), (-1.8 * handedness, 2.2, 3), (12, -8, 20))
    moving_grid = create_grid((34, 48, 40), (2.4 * handedness, 2, 2.8), (-9, 14, -6))
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=moving_grid.shape), 2)
    moving = moving_grid.create_image((500 + 100 * texture / texture.std()).astype(np.float32))
    sitk.WriteImage(moving, MOVING)
    sitk.WriteImage(fixed_grid.create_image(np.zeros(fixed_grid.shape, np.float32)), FIXED)
    fixed = sitk.Resample(moving, sitk.ReadImage(FIXED), create_true_transform(False), sitk.sitkLinear, 500)
    sitk.WriteImage(fixed, FIXED)
    for path, indices in zip(RAMPS, np.indices(moving_grid.shape, np.float32), strict=True):
        sitk.WriteImage(moving_grid.create_image(indices + RAMP_OFFSET), path)


def measure_distance(transform, resample_with_tool):
    """Return the largest distance over the fixed voxels that both map at least 2 voxels inside the moving image."""
    actual = np.array(
        [
            sitk.GetArrayFromImage(regsure.apply_to_image(transform, ramp, FIXED, interpolation="linear"))
            for ramp in RAMPS
        ]
    )
    expected = []
    for ramp in RAMPS:
        resample_with_tool(ramp, "output.nii")
        expected.append(sitk.GetArrayFromImage(sitk.ReadImage("output.nii")))
    last_index = np.reshape(sitk.ReadImage(MOVING).GetSize()[::-1], (3, 1, 1, 1)) - 1
    is_inside = ((actual > RAMP_OFFSET + 2) & (actual < RAMP_OFFSET + last_index - 2)).all(axis=0)
    assert is_inside.mean() > 0.3, "The transform maps most voxels outside the moving image."
    return float(np.linalg.norm(actual - expected, axis=0)[is_inside].max())


def export_transform(is_linear, path, output_format):
    """Write the true transform. Return it with the path, since the tool's result is compared with the truth."""
    transform = create_true_transform(is_linear)
    regsure.write_transform(transform, path, format=output_format, fixed=FIXED, moving=MOVING, overwrite=True)
    return transform, path


def compare_with_ants():
    import ants

    def resample(paths, source, output, invert=None):
        images = ants.image_read(FIXED), ants.image_read(source)
        invert = invert or [False] * len(paths)
        ants.image_write(ants.apply_transforms(*images, paths, whichtoinvert=invert), output)

    images = ants.image_read(FIXED), ants.image_read(MOVING)
    options = {"aff_iterations": (10, 10, 5, 0), "reg_iterations": (10, 10, 0), "random_seed": 1}
    warp, affine = ants.registration(*images, "SyN", outprefix="ants", **options)["fwdtransforms"]
    yield "import affine", True, affine, partial(resample, [affine])
    yield "import warp and affine", False, [warp, affine], partial(resample, [warp, affine])
    chain = [f"inverse:{affine}", "ants1InverseWarp.nii.gz"]
    yield (
        "import inverted affine and inverse warp",
        False,
        chain,
        partial(resample, [affine, chain[1]], invert=[True, False]),
    )
    for is_linear, name, output_format in ((True, "a.mat", "itk"), (False, "c.h5", "itk"), (False, "w.nii.gz", None)):
        transform, path = export_transform(is_linear, name, output_format)
        yield f"export {Path(name).suffixes[0]}", is_linear, transform, partial(resample, [path])


def compare_with_elastix():
    import itk

    def resample(paths, source, output):
        parameters = itk.ParameterObject.New()
        for path in paths:
            parameters.AddParameterFile(path)
        parameters.SetParameter("FinalBSplineInterpolationOrder", "1")
        itk.imwrite(itk.transformix_filter(itk.imread(source, itk.F), parameters), output)

    stages = ("Translation", "Euler", "Similarity", "Affine", "BSpline")
    parameters = itk.ParameterObject.New()
    for index, stage in enumerate(stages):
        parameters.AddParameterMap(
            parameters.GetDefaultParameterMap("bspline" if stage == "BSpline" else "rigid", 1, 20)
        )
        parameters.SetParameter(index, "Transform", f"{stage}Transform")
    parameters.SetParameter("MaximumNumberOfIterations", "20")
    images = itk.imread(FIXED, itk.F), itk.imread(MOVING, itk.F)
    itk.elastix_registration_method(*images, parameter_object=parameters, output_directory=".")
    paths = [f"TransformParameters.{index}.txt" for index in range(len(stages))]
    for index, stage in enumerate(stages):
        yield f"import up to {stage}", stage != "BSpline", paths[index], partial(resample, paths[: index + 1])
    for is_linear in (True, False):
        transform, path = export_transform(is_linear, "exported.txt", "elastix")
        yield f"export {'affine' if is_linear else 'field'}", is_linear, transform, partial(resample, [path])


def compare_with_greedy():
    from picsl_greedy import Greedy3D

    def run(command):
        Greedy3D().execute(f"{command} -V 0", out=io.StringIO())

    def resample(paths, source, output):
        run(f"-rf {FIXED} -rm {source} {output} -r {' '.join(paths)}")

    run(f"-i {FIXED} {MOVING} -a -ia-identity -n 20x10 -m SSD -o greedy.mat")
    run(f"-i {FIXED} {MOVING} -it greedy.mat -n 20x10 -m SSD -o greedy.nii.gz")
    yield "import matrix", True, "greedy:greedy.mat", partial(resample, ["greedy.mat"])
    yield (
        "import warp and matrix",
        False,
        ["greedy.nii.gz", "greedy:greedy.mat"],
        partial(resample, ["greedy.nii.gz", "greedy.mat"]),
    )
    for is_linear, name in ((True, "affine.tfm"), (False, "field.nii.gz")):
        transform, path = export_transform(is_linear, name, None)
        yield f"export {Path(name).suffixes[0]}", is_linear, transform, partial(resample, [path])


def compare_with_niftyreg():
    def run(command):
        subprocess.run(command.split(), check=True, capture_output=True)

    def resample(path, source, output):
        run(f"reg_resample -ref {FIXED} -flo {source} -trans {path} -res {output} -inter 1 -omp 1")

    run(f"reg_aladin -ref {FIXED} -flo {MOVING} -aff aladin.txt -ln 1 -maxit 2 -omp 1")
    run(f"reg_f3d -ref {FIXED} -flo {MOVING} -aff aladin.txt -cpp cpp.nii -ln 1 -maxit 10 -omp 1")
    run(f"reg_transform -ref {FIXED} -def cpp.nii def.nii")
    run(f"reg_transform -ref {FIXED} -disp cpp.nii disp.nii")
    yield "import matrix", True, "niftyreg:aladin.txt", partial(resample, "aladin.txt")
    for name, path in (("control points", "cpp.nii"), ("positions", "def.nii"), ("displacements", "disp.nii")):
        yield f"import {name}", False, path, partial(resample, path)


def compare_with_nitransforms():
    import nitransforms
    from nitransforms.resampling import apply

    def resample(transform, source, output):
        nib.save(apply(transform, source, reference=FIXED, order=1), output)

    transform, path = export_transform(True, "exported.mat", "fsl")
    affine = nitransforms.linear.load(path, fmt="fsl", reference=FIXED, moving=MOVING)
    yield "export FLIRT matrix", True, transform, partial(resample, affine)
    for name, file_format in (("written.fsl", "fsl"), ("written.lta", "fs")):
        affine.to_filename(name, fmt=file_format, moving=MOVING)
        yield f"import {Path(name).suffix}", True, name, partial(resample, affine)


def compare_with_fslpy():
    from fsl.data.image import Image
    from fsl.transform import fnirt, nonlinear

    def resample(path, source, output):
        field = fnirt.readFnirt(path, Image(MOVING), Image(FIXED))
        nib.save(nib.Nifti1Image(nonlinear.applyDeformation(Image(source), field), nib.load(FIXED).affine), output)

    transform, path = export_transform(False, "warp.nii.gz", "fsl")
    yield "export FNIRT warp", False, transform, partial(resample, path)
    absolute = nonlinear.convertDeformationType(fnirt.readFnirt(path, Image(MOVING), Image(FIXED)), "absolute")
    nib.save(nib.Nifti1Image(absolute, None, nib.load(path).header), "absolute.nii.gz")
    yield "import absolute FNIRT warp", False, "absolute.nii.gz", partial(resample, "absolute.nii.gz")


COMPARISONS = {
    "ANTs": compare_with_ants,
    "elastix": compare_with_elastix,
    "greedy": compare_with_greedy,
    "NiftyReg": compare_with_niftyreg,
    "nitransforms": compare_with_nitransforms,
    "fslpy": compare_with_fslpy,
}


def measure_tool(tool):
    """Return the table's rows for ``tool``, with the larger distance of the two orders of handedness."""
    distances = {}
    for handedness in (1, -1):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write_images(handedness)
            for case, is_linear, transform, resample in COMPARISONS[tool]():
                tolerance = LINEAR_TOLERANCE if is_linear else FIELD_TOLERANCE
                distances.setdefault((case, tolerance), []).append(measure_distance(transform, resample))
    return [
        [tool, case, tolerance, max(values), "yes" if max(values) <= tolerance else "NO"]
        for (case, tolerance), values in distances.items()
    ]


def main():
    # The tools' copies of ITK interfere with each other's file readers, so each gets a process.
    rows = (row for tool in sys.argv[1:] or COMPARISONS for row in run_in_new_process(measure_tool, tool)[0])
    print_table(["Tool", "Case", "Tolerance, voxels", "Largest distance, voxels", "Within"], rows)


if __name__ == "__main__":
    main()
