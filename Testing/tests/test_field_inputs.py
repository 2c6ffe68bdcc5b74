"""Images with the artefacts of real data, in every job that takes images, through the library and the command."""

import functools
import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

import regsure
from commands import run_command
from dicom_files import PATIENT_NAME, write_slices
from image_cases import RAS_TO_LPS, build_affine
from regsure.images.grid import Grid, apply_affine
from regsure.transforms.inversion import unmap_points
from regsure.transforms.matrices import build_linear_transform, map_points
from scans import PROBE_POINTS, build_pose, simulate_head

POSES = [build_pose(0.0, [0, 0]), build_pose(1.0, [2.4, -1.3]), build_pose(-1.0, [-1.1, 1.8])]
JOBS = ["rigid", "affine", "elastic", "group rigid", "group elastic", "motion rigid", "motion elastic"]


@functools.cache
def simulate_images():
    """Return one 2D head in the three ``POSES``, with independent noise."""
    return [
        sitk.Resample(
            simulate_head(2, seed=index)[8:104, 8:104],
            build_linear_transform(np.linalg.inv(pose)),
            sitk.sitkBSpline,
            useNearestNeighborExtrapolator=True,
        )
        for index, pose in enumerate(POSES)
    ]


def fill_region(image, region, value):
    voxels = sitk.GetArrayFromImage(image)
    voxels[region] = value
    return Grid.from_image(image).create_image(voxels)


def resample_obliquely(image):
    flipped_grid = Grid.from_image(image).regrid((150, 100), (-20, 110), np.array([0.9, -1.25]))
    grid = Grid(flipped_grid.shape, build_pose(20.0, [0, 0]) @ flipped_grid.to_physical)
    return sitk.Resample(image, grid.create_image(np.zeros(grid.shape)), interpolator=sitk.sitkBSpline)


def convert_to_padded_ct(image):
    return sitk.ConstantPad(sitk.Cast(image * 1500 - 1000, sitk.sitkInt16), (9, 4), (3, 12), -3024)


def convert_to_rgb(image):
    grey = (sitk.GetArrayFromImage(image).clip(0, 1) * 255).astype(np.uint8)
    return Grid.from_image(image).create_image(np.dstack([grey] * 3))


ARTEFACTS = {
    "oblique and left-handed": resample_obliquely,
    "padded CT": convert_to_padded_ct,
    "a hot voxel": functools.partial(fill_region, region=(40, 50), value=1e7),
    "NaN": functools.partial(fill_region, region=np.s_[30:36, 40:48], value=np.nan),
    "blank rows": functools.partial(fill_region, region=np.s_[60:62], value=0),
    "grey as RGB": convert_to_rgb,
}


def write_images(images, directory):
    paths = [directory / f"tête {index}.nrrd" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        sitk.WriteImage(image, path)
    return paths


def call_library(job, images):
    """Return the verdict and a transform for each image. The fixed image of a pair has ``None``."""
    name, _, model = job.partition(" ")
    if not model:
        result = getattr(regsure, f"register_{name}")(*images[:2])
        return result.verdict, [None, result.transform]
    result = regsure.register_group(images, model) if name == "group" else regsure.correct_motion(images, model=model)
    return result.verdict, result.transforms


def call_command(job, paths, output_directory):
    """As ``call_library``, from the files that the command writes."""
    name, _, model = job.partition(" ")
    assert run_command(name, *([*paths, "--model", model] if model else paths[:2]), "-o", output_directory) == 0
    verdict = json.loads((output_directory / "result.json").read_bytes())["verdict"]
    transforms = list(
        map(sitk.ReadTransform, sorted(output_directory.glob("transforms/*" if model else "transform.*")))
    )
    return verdict, transforms if model else [None, *transforms]


def compute_mean_error(transforms):
    """Return the mean error, in mm, of points mapped from the first image to the second."""
    points, expected = PROBE_POINTS[2], apply_affine(POSES[1], PROBE_POINTS[2])
    if transforms[1].GetDimension() == 3:
        points, expected = np.pad(points, ((0, 1), (0, 0))), np.pad(expected, ((0, 1), (0, 0)))
    if transforms[0] is not None:
        points = unmap_points(transforms[0], points)
    return np.linalg.norm(map_points(transforms[1], points) - expected, axis=0).mean()


def assert_true_motion(job, verdict, transforms):
    assert verdict != "failed"
    assert compute_mean_error(transforms) < (0.4 if "elastic" in job else 0.15)


@pytest.mark.parametrize("artefact", ARTEFACTS)
@pytest.mark.parametrize("job", JOBS)
def test_an_image_with_an_artefact_gives_the_true_motion(job, artefact, tmp_path):
    images = list(simulate_images())
    for index in range(3) if artefact == "grey as RGB" else [1]:
        images[index] = ARTEFACTS[artefact](images[index])
    # The two interfaces alternate, so that each job and each artefact passes through both.
    if (JOBS.index(job) + list(ARTEFACTS).index(artefact)) % 2:
        assert_true_motion(job, *call_command(job, write_images(images, tmp_path), tmp_path / "résultat 1"))
    else:
        assert_true_motion(job, *call_library(job, images))


@pytest.mark.parametrize("job", JOBS)
@settings(max_examples=3)
@given(st.tuples(st.booleans(), st.booleans()), st.floats(1e-3, 1e4), st.floats(-5, 5), st.integers(0, 30))
def test_reorienting_rescaling_and_padding_keep_the_physical_result(job, flips, gain, offset, margin):
    def alter_image(image):
        padded = sitk.ZeroFluxNeumannPad(image, (margin, 0), (3, margin))
        return sitk.PermuteAxes(sitk.Flip((padded + offset) * gain, flips), (1, 0))

    assert_true_motion(job, *call_library(job, list(map(alter_image, simulate_images()))))


@pytest.mark.parametrize("job", ["rigid", "group rigid", "motion rigid"])
def test_nibabel_images_and_selected_dicom_series_give_the_true_motion(job, tmp_path):
    affine = build_affine((2, 2, 2), origin=(*simulate_images()[0].GetOrigin(), 0))
    volumes = [(1000 * sitk.GetArrayFromImage(image)[None]).astype(np.int16) for image in simulate_images()]
    assert_true_motion(
        job, *call_library(job, [nibabel.Nifti1Image(voxels.T, RAS_TO_LPS @ affine) for voxels in volumes])
    )
    for number, voxels in enumerate(volumes, 1):
        write_slices(tmp_path / "study", voxels, affine, SeriesNumber=number, SeriesInstanceUID=f"2.25.{number}")
    paths = [tmp_path / f"study#series={number}" for number in (1, 2, 3)]
    assert_true_motion(job, *call_command(job, paths, tmp_path / "output"))
    for path in (tmp_path / "output").rglob("*.*"):
        assert PATIENT_NAME[:8].encode() not in path.read_bytes()


@pytest.mark.parametrize("artefact", ARTEFACTS)
def test_an_artefact_changes_neither_model_quality_nor_a_prior(artefact, tmp_path):
    images, transforms = list(simulate_images()), [build_linear_transform(pose) for pose in POSES]
    expected = regsure.model_quality(images, transforms, images[0], samples=50).specificity
    altered_images = [images[0], ARTEFACTS[artefact](images[1]), images[2]]
    actual = regsure.model_quality(altered_images, transforms, images[0], samples=50).specificity
    assert actual == pytest.approx(expected, rel=0.3)
    t2_image = simulate_head(2, contrast="T2")[8:104, 8:104]
    training_paths = write_images([ARTEFACTS[artefact](images[0]), t2_image], tmp_path)
    assert run_command("learn-prior", *training_paths, "-o", tmp_path / "prior") == 0
    result = regsure.register_rigid(images[1], t2_image, prior=tmp_path / "prior", debias=False)
    assert compute_mean_error([None, result.inverse]) < 0.3


def write_truncated_file(directory):
    path = directory / "unusable.nii.gz"
    sitk.WriteImage(simulate_images()[1], path)
    path.write_bytes(path.read_bytes()[:-2000])
    return path


def write_oversized_header(directory):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    path = directory / "unusable.nii"
    path.write_bytes(header.binaryblock + bytes(100))
    return path


def write_two_series(directory):
    for number in (1, 2):
        write_slices(directory / "unusable", SeriesNumber=number, SeriesInstanceUID=f"2.25.{number}")
    return directory / "unusable"


UNUSABLE_INPUTS = {
    "truncated": write_truncated_file,
    "over the limit": write_oversized_header,
    "holds 2 series": write_two_series,
    "does not exist": lambda directory: directory / "unusable.nrrd",
}


@pytest.mark.parametrize("cause", UNUSABLE_INPUTS)
@pytest.mark.parametrize(
    "command", ["rigid", "affine", "elastic", "group", "motion", "overlap", "learn-prior", "quality", "apply"]
)
def test_every_command_refuses_an_unusable_file_with_its_cause(command, cause, tmp_path, capsys):
    (valid_path,) = write_images([simulate_images()[0] > 0.3], tmp_path)
    unusable_path, identity_path = UNUSABLE_INPUTS[cause](tmp_path), tmp_path / "identity.tfm"
    sitk.WriteTransform(sitk.AffineTransform(2), identity_path)
    arguments = {
        "quality": [valid_path, unusable_path, "--template", valid_path, "--transforms", identity_path, identity_path],
        "apply": [identity_path, unusable_path, "--reference", valid_path],
    }
    entries_before = set(tmp_path.iterdir())
    assert run_command(command, *arguments.get(command, [valid_path, unusable_path]), "-o", tmp_path / "output") == 2
    message = capsys.readouterr().err
    assert cause in message
    assert unusable_path.name in message
    assert PATIENT_NAME[:8] not in message
    assert set(tmp_path.iterdir()) == entries_before


@pytest.mark.parametrize("job", JOBS)
def test_noise_fails_and_a_constant_image_is_never_ok(job):
    first, second, third = simulate_images()
    noise_images = list(map(Grid.from_image(first).create_image, np.random.default_rng(0).random((3, 96, 96))))
    assert call_library(job, noise_images)[0] == "failed"
    if job.startswith("motion"):
        assert call_library(job, [first, second * 0, third])[0] == "check"
    else:
        with pytest.raises(regsure.InputError, match="constant"):
            call_library(job, [first, second * 0, third])
