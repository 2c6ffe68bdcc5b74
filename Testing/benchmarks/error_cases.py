"""Pairs with known correspondence for calibrating and scoring the deformable error model.

No subject is in both splits. The lung, which has one subject, is only scored.
"""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, special

from regsure.images.grid import Grid

from .common import get_data_directory

SPLITS = ("calibration", "scoring")
WARP_KINDS = ("noise", "contrast", "thick slices", "sliding", "lesion", "masked lesion", "lost tissue")
SECTION_KIND, SECTION_COUNT = "other section", 2  # The count is for each 3D source.
# A kind that ends in 2 is the same failure with another contrast.
FAILURE_KINDS = (
    *("huge warp", "huge warp 2", "too smooth", "too smooth 2", "other organ", "other organ 2"),
    *("drowned in noise", "wrong start"),
)
POINT_COUNT = 400
MAX_VOXEL_COUNT = 200_000  # Sources are downsampled to this size, so that the benchmark takes minutes.
CONTRAST_CURVES = (
    ([0, 0.08, 0.25, 0.65, 1, 2], [0, 0.1, 1.6, 0.9, 0.55, 0.4]),
    ([0, 0.1, 0.5, 1, 2], [0, 1.2, 1, 0.3, 0]),
)
STAINS = ("CD31", "Cc10", "Ki67", "proSPC")


@dataclass
class Case:
    """Two images, and ``fixed_points`` (n, d) whose true matches are ``moving_points``.

    ``observer_error`` is half a voxel diagonal for manual landmarks, and 0 for a known warp.
    """

    fixed: sitk.Image
    moving: sitk.Image
    fixed_points: np.ndarray
    moving_points: np.ndarray
    observer_error: float = 0.0
    moving_mask: sitk.Image | None = None
    options: dict = field(default_factory=dict)


@dataclass
class CaseSpec:
    """The description of a case, which ``load`` builds."""

    name: str
    organ: str
    kind: str
    load: Callable[[], Case]


def read_source(path, index=None, window=None):
    """Read a data file, or the part at ``index``, with at most MAX_VOXEL_COUNT voxels and intensities near 0 to 1."""
    directory, _, name = path.partition("/")
    image = sitk.ReadImage(get_data_directory(directory) / name, sitk.sitkFloat32)
    image = image if index is None else image[index]
    values = sitk.GetArrayFromImage(image)
    values = values.clip(*window) if window else values
    values -= values.min()
    grid = Grid.from_image(image)
    box = ndimage.find_objects((values > 0.1 * np.percentile(values, 99)).astype(int))[0]
    box = tuple(slice(max(0, part.start - 8), part.stop + 8) for part in box)
    values, grid = values[box], grid.crop(box)
    spacing = grid.spacing.min()
    while np.prod(grid.shape / np.maximum(1, spacing / grid.spacing)) > MAX_VOXEL_COUNT:
        spacing *= 1.05
    image = resample_to_spacing(grid.create_image(values), np.maximum(grid.spacing, spacing))
    return image / float(np.percentile(sitk.GetArrayViewFromImage(image), 98))


def resample_to_spacing(image, spacing):
    """Average ``image`` into voxels of ``spacing`` mm, in array order."""
    grid, values = Grid.from_image(image), sitk.GetArrayFromImage(image)
    step = spacing / grid.spacing
    coarse_grid = grid.regrid((grid.shape / step).astype(int), (step - 1) / 2, step)
    values = ndimage.gaussian_filter(values, np.sqrt(np.maximum(step**2 - 1, 0) / 12))
    values = ndimage.affine_transform(values, step, (step - 1) / 2, coarse_grid.shape, order=1, mode="nearest")
    return coarse_grid.create_image(values.astype(np.float32))


def list_sources(split):
    """Return ``(organ, arguments of read_source)`` for each source image of ``split``."""
    first = split == SPLITS[0]
    whole = slice(None)
    hippocampi = sorted(path.name for path in (get_data_directory("hippocampus") / "images").iterdir())
    sources = [
        *(("brain", (f"brain-slices/images/{subject}.nii.gz",)) for subject in ((1, 2) if first else (6, 7))),
        ("brain", (f"brains/images/{3 if first else 8}.nii.gz",)),
        *(("hippocampus", (f"hippocampus/images/{name}",)) for name in (hippocampi[:2] if first else hippocampi[2:4])),
        ("abdomen", (f"abdomen-mr/images/{1 if first else 21}.nii.gz",)),
        ("abdomen", (f"abdomen-mr/images/{3 if first else 33}.nii.gz", (whole, whole, 15))),
        ("heart", (f"cardiac/{71 if first else 79}/fixed.nii.gz",)),
        ("heart", (f"cardiac/{73 if first else 81}/fixed.nii.gz", (whole, whole, 4))),
        ("thigh", (f"pet-ct-mr/{'STS_001' if first else 'STS_003'}/MR_T1_image.nii.gz",)),
        ("thigh", (f"pet-ct-mr/{'STS_001' if first else 'STS_002'}/CT_image.nii.gz", None, (-200, 300))),
        ("prostate", (f"prostate-dce/{1 if first else 3}.nii.gz", (whole, whole, whole, 20))),
    ]
    if first:
        return [*sources, ("kidney", ("molli-kidney/series_xyzt.nii.gz", (whole, whole, 0, 7)))]
    return [*sources, ("chest", ("pet-ct-body/ct.nii.gz", None, (-1000, 400)))]


def draw_random_field(grid, sigma_mm, rng):
    """Draw a Gaussian random field of shape (d, *grid.shape) with a root mean square length of 1."""
    noise = rng.normal(size=(grid.dimension, *grid.shape)).astype(np.float32)
    vectors = np.stack(
        [ndimage.gaussian_filter(component, sigma_mm / grid.spacing, mode="wrap") for component in noise]
    )
    vectors -= vectors.mean(axis=tuple(range(1, vectors.ndim)), keepdims=True)
    return vectors / np.sqrt((vectors**2).sum(axis=0).mean())


def simulate_case(source, kind, seed, amplitude_scale=1.0, moving_source=None):
    """Warp ``source`` by a random field with coarse and fine detail, and degrade the two images as ``kind`` says.

    ``moving_source``, on the same grid, replaces ``source`` as the moving image.
    """
    rng = np.random.default_rng(seed)
    grid, values = Grid.from_image(source), sitk.GetArrayFromImage(source).astype(np.float32)
    voxel_size = np.exp(np.log(grid.spacing).mean())
    extent = np.exp(np.log(grid.spacing * grid.shape).mean())
    amplitude = amplitude_scale * rng.uniform(0.012, 0.035) * extent
    displacement = amplitude * draw_random_field(grid, extent / 8, rng)
    displacement += rng.uniform(0, 0.2) * amplitude * draw_random_field(grid, extent / 24, rng)
    indices = np.indices(grid.shape, np.float32)
    column_shape = (-1, *[1] * grid.dimension)
    if kind == "sliding":  # A core slides along the first axis inside a wall that stays.
        relative = 2 * indices / (np.reshape(grid.shape, column_shape) - 1) - 1
        radius = np.linalg.norm(relative[1:], axis=0) / rng.uniform(0.45, 0.65)
        displacement *= 0.4
        displacement[0] += 2.5 * amplitude / (1 + np.exp(((radius - 1) / 0.012).clip(-50, 50)))
    targets = indices + displacement / grid.spacing.reshape(column_shape)
    fixed_values = ndimage.map_coordinates(values, targets, order=3, mode="nearest")
    is_scored = ndimage.binary_fill_holes(ndimage.gaussian_filter(fixed_values, 1) > 0.12)
    if moving_source is not None:
        values = sitk.GetArrayFromImage(moving_source)
    if kind == "contrast":
        values = np.interp(values, *CONTRAST_CURVES[rng.integers(len(CONTRAST_CURVES))])
    if kind == "lost tissue":  # As in a late echo: the darker tissues fade, by a limit that varies over the image.
        tissue = ndimage.gaussian_filter(values, 0.8)
        limit = np.median(tissue[tissue > 0.12]) + 0.3 * draw_random_field(grid, extent / 20, rng)[0]
        values = values * (0.06 + special.expit((tissue - limit) / 0.1))
    moving_mask = None
    if kind in ("lesion", "masked lesion"):
        centre = rng.choice(np.argwhere(is_scored)).reshape(column_shape)
        distance = np.linalg.norm((indices - centre) * grid.spacing.reshape(column_shape), axis=0)
        is_lesion = distance < rng.uniform(0.08, 0.16) * extent * (1 if kind == "lesion" else 1.5)
        values = np.where(is_lesion, rng.choice([0.1, 1.4]), values)
        moving_mask = None if kind == "lesion" else grid.create_image((~is_lesion).astype(np.uint8))
    images = [grid.create_image(array.astype(np.float32)) for array in (fixed_values, values)]
    if kind == "thick slices":
        spacing = grid.spacing.copy()
        axis = np.argmax(grid.shape) if grid.spacing.max() > 2 * voxel_size else np.argmax(grid.spacing)
        spacing[axis] = min(3 * spacing[axis], max(3 * grid.spacing.min(), 1.5 * spacing[axis]))
        images = [resample_to_spacing(image, spacing) for image in images]
    noise_sigma = rng.uniform(0.03, 0.15) if kind == "noise" else rng.uniform(0.01, 0.06)
    for index, image in enumerate(images):
        array = sitk.GetArrayFromImage(image)
        noisy = array + rng.normal(0, noise_sigma, array.shape)
        images[index] = Grid.from_image(image).create_image(noisy.astype(np.float32))
    targets = targets.reshape(grid.dimension, -1)
    selected = rng.choice(np.flatnonzero(is_scored.ravel() & grid.contains(targets, 0.0)), POINT_COUNT)
    fixed_points = grid.compute_points(indices.reshape(grid.dimension, -1)[:, selected].astype(float)).T
    return Case(
        *images, fixed_points, grid.compute_points(targets[:, selected].astype(float)).T, moving_mask=moving_mask
    )


@functools.cache
def load_source(split, source_index):
    return read_source(*list_sources(split)[source_index][1])


def load_simulated_case(split, source_index, kind, name, amplitude_scale):
    return simulate_case(load_source(split, source_index), kind, zlib.crc32(name.encode()), amplitude_scale)


def load_section_case(split, source_index, name):
    """Warp a slice of a volume, against a parallel slice a few voxels away, in which the anatomy has changed.

    The warp counts as the truth, although an oblique structure also shifts from one slice to the other.
    """
    volume, seed = load_source(split, source_index), zlib.crc32(name.encode())
    rng, spacing = np.random.default_rng(seed), volume.GetSpacing()
    offset = max(1, round(rng.uniform(1, 4) * spacing[0] / spacing[2]))
    index = int(rng.uniform(0.35, 0.6) * (volume.GetDepth() - offset))
    return simulate_case(volume[:, :, index], SECTION_KIND, seed, moving_source=volume[:, :, index + offset])


def load_failure_case(split, source_index, kind, name):
    """Build a case that is made to fail. Where no true match exists, ``moving_points`` are infinitely far."""
    amplitude_scale = {"huge warp": 5, "too smooth": 3}.get(kind.rstrip(" 2"), 1)
    case = load_simulated_case(
        split, source_index, "contrast" if kind.endswith("2") else "noise", name, amplitude_scale
    )
    grid, values = Grid.from_image(case.moving), sitk.GetArrayFromImage(case.moving)
    if kind.startswith("too smooth"):
        return replace(case, options={"smoothness": 100})
    if kind == "drowned in noise":
        noise = np.random.default_rng(source_index).normal(0, 2, values.shape)
        return replace(case, moving=grid.create_image(values + noise))
    if kind == "wrong start":  # A quarter turn about the centre.
        transform = sitk.AffineTransform(grid.dimension)
        transform.SetCenter(grid.centre.tolist())
        transform.Rotate(0, 1, np.pi / 2)
        return replace(case, options={"initial": transform})
    if kind.startswith("other organ"):
        sources = list_sources(split)
        candidates = (index % len(sources) for index in range(source_index + 1, source_index + len(sources)))
        others = [load_source(split, index) for index in candidates if sources[index][0] != sources[source_index][0]]
        other = [image for image in others if image.GetDimension() == grid.dimension][-1 if kind.endswith("2") else 0]
        other_values = sitk.GetArrayFromImage(other)
        other_values = ndimage.zoom(other_values, np.divide(grid.shape, other_values.shape), order=1)
        return replace(case, moving=grid.create_image(other_values), moving_points=case.moving_points + np.inf)
    return case


def list_failure_cases(split):
    """List eight cases that are made to fail for each source of ``split``."""
    specs = []
    for source_index, (organ, _) in enumerate(list_sources(split)):
        for kind in FAILURE_KINDS:
            name = f"{split}-{organ}{source_index}-{kind}"
            specs.append(
                CaseSpec(name, organ, kind, functools.partial(load_failure_case, split, source_index, kind, name))
            )
    return specs


def read_landmark_case(fixed_stem, moving_stem, suffix):
    """Read two images and their manual landmarks, from paths without a suffix."""
    images = [sitk.ReadImage(f"{stem}{suffix}") for stem in (fixed_stem, moving_stem)]
    if suffix == ".jpg":  # The landmarks are in pixels.
        for image in images:
            image.SetSpacing((1.0, 1.0))
    points = [np.loadtxt(f"{stem}.csv", delimiter=",", skiprows=1) for stem in (fixed_stem, moving_stem)]
    return Case(*images, *points, float(np.linalg.norm(images[0].GetSpacing())) / 2)


def list_cases(split, amplitude_scale=1.0):
    """List the cases of ``split``: each kind of known warp on each source, then the pairs with real landmarks."""
    sources, specs = list_sources(split), []
    for source_index, (organ, _) in enumerate(sources):
        for kind in WARP_KINDS:
            name = f"{split}-{organ}{source_index}-{kind}-0-{amplitude_scale:g}"
            load = functools.partial(load_simulated_case, split, source_index, kind, name, amplitude_scale)
            specs.append(CaseSpec(name, organ, kind, load))
        for section in range(SECTION_COUNT if load_source(split, source_index).GetDimension() == 3 else 0):
            name = f"{split}-{organ}{source_index}-{SECTION_KIND}-{section}-{amplitude_scale:g}"
            load = functools.partial(load_section_case, split, source_index, name)
            specs.append(CaseSpec(name, organ, SECTION_KIND, load))
    lesion = get_data_directory("histology") / ("lung-lesion-1" if split == SPLITS[0] else "lung-lesion-3")
    for stain in STAINS:
        load = functools.partial(read_landmark_case, lesion / "HE", lesion / stain, ".jpg")
        specs.append(CaseSpec(f"{split}-histology-{stain}", "histology", "histology landmarks", load))
    if split == SPLITS[1]:
        lung = get_data_directory("lung-followup")
        for sides in (("fixed", "moving"), ("moving", "fixed")):
            load = functools.partial(read_landmark_case, lung / sides[0], lung / sides[1], ".nii.gz")
            specs.append(CaseSpec(f"{split}-lung-{sides[0]}", "lung", "lung landmarks", load))
    return specs
