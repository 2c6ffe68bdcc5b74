"""Public transform files: each is read as an independent reader reads it, or is refused by its format's name.

Usage: ``transform_public_files NITRANSFORMS FSLPY ELASTIX``, the paths of checkouts of those three projects, whose
test data is used together with the data set ``slicer-files``.
"""

import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import get_data_directory, print_table

TOLERANCE_MM = 0.01
RAS_SIGNS = np.array([-1, -1, 1])
# Inside the support of every B-spline. Outside it, ITK has no displacement and Slicer a partial one.
POINTS = np.random.default_rng(0).uniform(1, 30, (50, 3))


def map_with_regsure(source, points=POINTS, **options):
    """Map the points through the transform of each frame: shape (frames, n, d)."""
    transforms = regsure.read_frame_transforms(source, **options)
    points = points[:, : transforms[0].GetDimension()].tolist()
    return np.array([[transform.TransformPoint(point) for point in points] for transform in transforms])


def list_nitransforms_cases(directory):
    import nitransforms

    images = {}
    with tempfile.TemporaryDirectory() as image_directory:
        # The data has no images. Any two grids define the meaning of an FSL matrix.
        for name, affine in (("fixed", np.diag([2, 2, 2.5, 1])), ("moving", np.diag([-1, 1.5, 1, 1]))):
            images[name] = Path(image_directory, f"{name}.nii")
            nib.save(nib.Nifti1Image(np.zeros((20, 30, 40), np.uint8), affine), images[name])
        for path in sorted(directory.rglob("*")):
            file_format = {".lta": "fs", ".fsl": "fsl", ".tfm": "itk", ".h5": "itk"}.get(path.suffix)

            def map_with_nitransforms(path=path, file_format=file_format):
                if path.suffix == ".h5":
                    return [[sitk.ReadTransform(path).TransformPoint(point) for point in POINTS.tolist()]]
                transform = nitransforms.linear.load(path, file_format, images["fixed"], images["moving"])
                matrices = transform.matrix.reshape(-1, 4, 4)
                return [nib.affines.apply_affine(matrix, POINTS * RAS_SIGNS) * RAS_SIGNS for matrix in matrices]

            if path.name.endswith("_fsl.nii.gz"):
                yield create_fnirt_case(path, path, path)
            elif path.is_file() and not path.is_symlink():
                yield path, images | {"points": POINTS}, map_with_nitransforms


def create_fnirt_case(path, fixed, moving):
    from fsl.data.image import Image
    from fsl.transform import flirt, fnirt

    fixed_image, moving_image = Image(fixed), Image(moving)
    indices = np.random.default_rng(0).integers(1, np.array(fixed_image.shape[:3]) - 1, (50, 3))
    ras_points = nib.affines.apply_affine(fixed_image.voxToWorldMat, indices)

    def map_with_fslpy():
        if path.suffix == ".mat":
            matrix = flirt.fromFlirt(flirt.readFlirt(path), moving_image, fixed_image, "world", "world")
            return [nib.affines.apply_affine(np.linalg.inv(matrix), ras_points) * RAS_SIGNS]
        return [fnirt.readFnirt(path, moving_image, fixed_image).transform(ras_points, "world", "world") * RAS_SIGNS]

    return path, {"fixed": fixed, "moving": moving, "points": ras_points * RAS_SIGNS}, map_with_fslpy


def list_fslpy_cases(directory):
    for path in sorted([*directory.glob("*field*"), *directory.glob("*.mat")]):
        yield create_fnirt_case(path, directory / "ref.nii.gz", directory / "src.nii.gz")


def list_elastix_cases(directory):
    import itk

    for path in sorted(directory.rglob("*.txt")):
        text = path.read_text(errors="replace")
        if "(TransformParameters" not in text and "(TransformFileName" not in text:
            continue

        def map_with_transformix(path=path):
            points = POINTS[:, : regsure.read_transform(path).GetDimension()]
            return [run_transformix(itk, path, points)]

        yield path, {}, map_with_transformix


def run_transformix(itk, path, points):
    dimension = points.shape[1]
    parameters = itk.ParameterObject.New()
    parameters.ReadParameterFile(str(path))
    for key, value in (("Size", "4"), ("Index", "0"), ("Spacing", "1"), ("Origin", "0")):
        parameters.SetParameter(0, key, [value] * dimension)
    parameters.SetParameter(0, "Direction", [str(value) for value in np.eye(dimension).ravel()])
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(path.parent):
        np.savetxt(f"{directory}/points.txt", points, header=f"point\n{len(points)}", comments="")
        image = itk.image_from_array(np.zeros((4,) * dimension, np.float32))
        options = {"fixed_point_set_file_name": f"{directory}/points.txt", "output_directory": directory}
        itk.transformix_filter(image, parameters, **options)
        return regsure.apply_to_points(np.eye(dimension + 1), f"{directory}/outputpoints.txt")


def list_slicer_cases(directory):
    import slicer

    for path in sorted([*directory.glob("*.tfm"), *directory.glob("*.h5")]):

        def map_with_slicer(path=path):
            node, storage = slicer.vtkMRMLTransformNode(), slicer.vtkMRMLTransformStorageNode()
            storage.SetFileName(str(path))
            assert storage.ReadData(node)
            return [
                np.array([node.GetTransformFromParent().TransformPoint(point) for point in POINTS * RAS_SIGNS])
                * RAS_SIGNS
            ]

        yield path, {}, map_with_slicer


def main():
    nitransforms_root, fslpy_root, elastix_root = (Path(argument).absolute() for argument in sys.argv[1:])
    case_lists = {
        "nitransforms": list_nitransforms_cases(nitransforms_root / "nitransforms/tests/data"),
        "fslpy": list_fslpy_cases(fslpy_root / "fsl/tests/test_transform/testdata/nonlinear"),
        "elastix": list_elastix_cases(elastix_root / "Testing"),
        "Slicer": list_slicer_cases(get_data_directory("slicer-files")),
    }
    rows = []
    for project, cases in case_lists.items():
        counts = Counter()
        for path, options, map_independently in cases:
            try:
                mapped = map_with_regsure(path, **options)
            except regsure.InputError as error:
                counts["refused"] += 1
                print(error)
                continue
            distance = np.linalg.norm(mapped - map_independently(), axis=-1).max()
            counts["equal" if distance < TOLERANCE_MM else "different"] += 1
            if not distance < TOLERANCE_MM:
                print(f"{path} differs by {distance:.3g} mm.")
        rows.append([project, counts.total(), counts["equal"], counts["refused"], counts["different"]])
    print_table(["Source", "Files", f"Within {TOLERANCE_MM} mm", "Refused", "Different"], rows)


if __name__ == "__main__":
    main()
