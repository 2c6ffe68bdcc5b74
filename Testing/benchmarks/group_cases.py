"""The groups that the benchmarks register, and their scores."""

import itertools

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from regsure.images.grid import Grid, apply_affine, build_homogeneous_matrix

from .common import get_data_directory

# The shape of the views of a mosaic, and the index of each view's first voxel. Consecutive views overlap by half.
LAYOUTS = {
    "square": ((84, 62, 60), [(3, 3, 22), (3, 3, 52), (3, 34, 52), (3, 34, 22)]),
    "row": ((84, 38, 84), [(3, 3, 24), (3, 22, 24), (3, 41, 24), (3, 60, 24)]),
}
LABEL_VALUE_COUNT = 1 << 16


def compute_pairwise_dice(label_paths, template, transforms):
    """Return the mean over pairs of the mean Dice of their common labels, resampled by nearest neighbour."""
    label_maps, has_label = [], []
    for path, transform in zip(label_paths, transforms, strict=True):
        labels = sitk.Cast(sitk.ReadImage(path), sitk.sitkUInt16)
        has_label.append(np.bincount(sitk.GetArrayViewFromImage(labels).ravel(), minlength=LABEL_VALUE_COUNT) > 0)
        resampled = sitk.Resample(labels, template, transform, sitk.sitkNearestNeighbor)
        label_maps.append(sitk.GetArrayFromImage(resampled).ravel())
    foreground = np.flatnonzero(np.any(label_maps, axis=0))
    label_maps = [labels[foreground] for labels in label_maps]
    volumes = [np.bincount(labels, minlength=LABEL_VALUE_COUNT) for labels in label_maps]
    scores = []
    for i, j in itertools.combinations(range(len(label_maps)), 2):
        common_labels = np.flatnonzero(has_label[i] & has_label[j])[1:]
        intersections = np.bincount(label_maps[i][label_maps[i] == label_maps[j]], minlength=LABEL_VALUE_COUNT)
        scores.append(np.mean((2 * intersections / np.maximum(1, volumes[i] + volumes[j]))[common_labels]))
    return float(np.mean(scores))


def draw_rigid_motion(rng, centre, max_degrees, max_mm):
    rotation = Rotation.from_euler("xyz", rng.uniform(-max_degrees, max_degrees, 3), degrees=True).as_matrix()
    return build_homogeneous_matrix(rotation, centre - rotation @ centre + rng.uniform(-max_mm, max_mm, 3))


def simulate_ultrasound_views(seed, layout="square", max_degrees=5.0, max_mm=3.0):
    """Return four overlapping views of the ultrasound phantom, and the true matrix from the phantom to each.

    Each view is sampled on a randomly rotated grid and gets independent Rayleigh speckle. Its header is then wrong by
    up to ``max_degrees`` about each axis and ``max_mm`` along it.
    """
    rng = np.random.default_rng(seed)
    image = sitk.ReadImage(next(get_data_directory("ultrasound").glob("*.mha")), sitk.sitkFloat32)
    source_grid, values = Grid.from_image(image), sitk.GetArrayFromImage(image)
    views, true_matrices = [], []
    shape, start_indices = LAYOUTS[layout]
    for start_index in start_indices:
        box = source_grid.regrid(shape, start_index, 1.0)
        grid = Grid(shape, draw_rigid_motion(rng, box.centre, 4, 0.5) @ box.to_physical)
        indices = source_grid.compute_indices(grid.compute_voxel_centres())
        noise_free = ndimage.map_coordinates(values, indices, order=1).reshape(shape)
        speckle = np.hypot(*ndimage.gaussian_filter(rng.normal(size=(2, *shape)), (0, 0.7, 0.7, 0.7), mode="wrap"))
        true_matrices.append(draw_rigid_motion(rng, grid.centre, max_degrees, max_mm))
        noisy = (noise_free + 4) * speckle / speckle.mean()
        views.append(Grid(shape, true_matrices[-1] @ grid.to_physical).create_image(noisy.astype(np.float32)))
    return views, np.array(true_matrices)


def compute_mosaic_error(matrices, true_matrices, views):
    """Return the mean error of the views' points in voxels, after a rigid fit of the whole mosaic to the truth."""
    view_points = [Grid.from_image(view).crop([slice(None, None, 8)] * 3).compute_voxel_centres() for view in views]

    def map_to_mosaic(view_matrices):
        pairs = zip(view_matrices, view_points, strict=True)
        points = np.hstack([apply_affine(np.linalg.inv(matrix), points) for matrix, points in pairs]).T
        return points - points.mean(axis=0)

    actual, expected = map_to_mosaic(matrices), map_to_mosaic(true_matrices)
    rotation = Rotation.align_vectors(expected, actual)[0]
    return float(np.linalg.norm(rotation.apply(actual) - expected, axis=1).mean() / min(views[0].GetSpacing()))


def simulate_warped_group(image, rms_mm, noise_fraction, rng, member_count=6):
    """Return warped, noisy copies of ``image``, and the transform from each copy's points to those of ``image``."""
    grid, values = Grid.from_image(image), sitk.GetArrayFromImage(image)
    members, transforms = [], []
    for _ in range(member_count):
        sigma = [*(np.array(grid.shape) / 12), 0]
        vectors = ndimage.gaussian_filter(rng.normal(size=(*grid.shape, grid.dimension)), sigma, mode="wrap")
        vectors *= rms_mm / np.sqrt((vectors**2).sum(axis=-1).mean())
        transforms.append(sitk.DisplacementFieldTransform(grid.create_image(vectors)))
        warped = sitk.GetArrayFromImage(sitk.Resample(image, transforms[-1], sitk.sitkBSpline))
        noise = rng.normal(0, noise_fraction * np.percentile(values, 99), grid.shape)
        members.append(grid.create_image((warped + noise).astype(np.float32)))
    return members, transforms
