"""Image pairs with a known correspondence, for the deformable benchmarks."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.common import get_data_directory
from regsure.images.grid import Grid
from regsure.transforms.matrices import map_grid, map_points


@dataclass
class LabelledPair:
    """Two images with label maps. The score is the mean Dice over the labels that both have."""

    fixed: sitk.Image
    moving: sitk.Image
    fixed_labels: sitk.Image
    moving_labels: sitk.Image

    def compute_score(self, transform):
        warped_labels = sitk.Resample(self.moving_labels, self.fixed_labels, transform, sitk.sitkNearestNeighbor)
        fixed, warped, moving = (
            sitk.GetArrayFromImage(labels).ravel() for labels in (self.fixed_labels, warped_labels, self.moving_labels)
        )
        label_count = max(fixed.max(), moving.max()) + 1
        fixed_counts, warped_counts, moving_counts, intersections = (
            np.bincount(labels, minlength=label_count)[1:] for labels in (fixed, warped, moving, fixed[fixed == warped])
        )
        is_shared = (fixed_counts > 0) & (moving_counts > 0)
        return float(np.mean(2 * intersections[is_shared] / (fixed_counts + warped_counts)[is_shared]))


@dataclass
class KnownPair:
    """A pair with the true moving point ``(dimension, voxel_count)`` of every fixed voxel, in LPS mm.

    The score is the mean error in mm over the voxels where the flat boolean array ``is_scored`` is true.
    """

    fixed: sitk.Image
    moving: sitk.Image
    truth: np.ndarray
    is_scored: np.ndarray

    def compute_errors(self, transform):
        return np.linalg.norm(map_grid(transform, Grid.from_image(self.fixed)) - self.truth, axis=0)[self.is_scored]

    def compute_score(self, transform):
        return float(self.compute_errors(transform).mean())


@dataclass
class LandmarkPair:
    """A pair with corresponding points ``(dimension, n)`` in LPS mm. The score is the mean TRE."""

    fixed: sitk.Image
    moving: sitk.Image
    fixed_points: np.ndarray
    moving_points: np.ndarray

    def compute_errors(self, transform):
        return np.linalg.norm(map_points(transform, self.fixed_points) - self.moving_points, axis=0)

    def compute_score(self, transform):
        return float(self.compute_errors(transform).mean())


def read_data_image(data_set, path):
    return sitk.ReadImage(get_data_directory(data_set) / path, sitk.sitkFloat32)


def read_data_labels(data_set, path):
    return sitk.Cast(sitk.ReadImage(get_data_directory(data_set) / path), sitk.sitkInt32)


def list_subject_files(data_set):
    """List the file names of a labelled data set in numeric order."""
    names = (path.name for path in (get_data_directory(data_set) / "images").iterdir())
    return sorted(names, key=lambda name: (len(name), name))


def load_labelled_pair(data_set, *file_names):
    images = [read_data_image(data_set, f"images/{name}") for name in file_names]
    return LabelledPair(*images, *(read_data_labels(data_set, f"labels/{name}") for name in file_names))


def load_labelled_pairs(data_set, pair_count=None):
    """Yield subjects 1 and 2, 3 and 4, and so on."""
    file_names = list_subject_files(data_set)
    for pair_names in list(zip(file_names[::2], file_names[1::2], strict=True))[:pair_count]:
        yield load_labelled_pair(data_set, *pair_names)


def read_kidney_slice(slice_index):
    """Read a coronal abdominal slice at its longest inversion time."""
    return read_data_image("molli-kidney", "series_xyzt.nii.gz")[:, :, slice_index, 7]


def simulate_sliding_pair(image, amplitude, slice_thickness, seed, noise=0.03, slide=True):
    """Slide the core of ``image`` by up to ``amplitude`` mm along its first array axis, inside a static wall.

    Both images are resampled from the original, to slices of ``slice_thickness`` mm in 3D, with independent Rician
    noise of ``noise`` times the 99th percentile. If ``slide`` is false, the deformation is smooth and random.
    """
    rng = np.random.default_rng(seed)
    source_grid, values = Grid.from_image(image), sitk.GetArrayFromImage(image).astype(np.float32)
    values -= values.min()
    spacing = np.array([slice_thickness, 1.3, 1.3]) if source_grid.dimension == 3 else source_grid.spacing
    step = spacing / source_grid.spacing
    grid = source_grid.regrid((source_grid.shape * source_grid.spacing / spacing).astype(int), (step - 1) / 2, step)
    indices = np.indices(grid.shape, np.float64)
    coordinates = [2 * index / (length - 1) - 1 for index, length in zip(indices, grid.shape, strict=True)]
    radius = np.sqrt(sum(coordinate**2 for coordinate in coordinates[1:])) / (0.72 if grid.dimension == 3 else 0.55)
    displacements = np.stack(
        [ndimage.gaussian_filter(rng.normal(size=grid.shape), 22 / spacing, mode="wrap") for _ in spacing]
    )
    displacements *= 0.06 * amplitude / displacements.std()
    if slide:
        core = 1 / (1 + np.exp(((radius - 1) / 0.012).clip(-50, 50)))
        displacements[0] += core * (0.75 + 0.25 * coordinates[0]) * (1 - 0.25 * radius.clip(0, 1) ** 2) * amplitude
        displacements[1] += 0.12 * amplitude * (1 + coordinates[1]) / 2
    displacements *= amplitude / np.linalg.norm(displacements, axis=0).max()
    targets = (indices + displacements / spacing.reshape(-1, *[1] * grid.dimension)).reshape(grid.dimension, -1)
    values = ndimage.gaussian_filter(values, np.sqrt(np.maximum(step**2 - 1, 0) / 12))
    peak = np.percentile(values, 99)

    def acquire_image(voxel_indices):
        source_indices = source_grid.compute_indices(grid.compute_points(voxel_indices.reshape(grid.dimension, -1)))
        signal = ndimage.map_coordinates(values, source_indices, order=3, mode="mirror").reshape(grid.shape)
        return signal, grid.create_image(add_rician_noise(signal, noise * peak, rng))

    (fixed_signal, fixed), (_, moving) = acquire_image(targets), acquire_image(indices)
    is_body = ndimage.binary_fill_holes(ndimage.gaussian_filter(fixed_signal, 2 / spacing) > 0.08 * peak)
    return KnownPair(fixed, moving, grid.compute_points(targets), is_body.ravel() & grid.contains(targets, 1.0))


def add_rician_noise(signal, sigma, rng):
    real, imaginary = rng.normal(0, sigma, (2, *signal.shape))
    return np.hypot(signal + real, imaginary).astype(np.float32)


def simulate_sliding_pairs():
    """Yield sliding motion in two thigh MR images, a CT in a soft-tissue window, and a pelvic MR."""
    cases = [
        ("STS_001/MR_T1", 25, 4.0),
        ("STS_003/MR_T1", 20, 5.0),
        ("STS_001/CT", 15, 4.5),
        ("STS_002/MR_T1", 12, 4.0),
    ]
    for seed, (name, amplitude, slice_thickness) in enumerate(cases):
        image = read_data_image("pet-ct-mr", f"{name}_image.nii.gz")
        if name.endswith("CT"):
            image = sitk.Clamp(image, sitk.sitkFloat32, -200, 300)
        yield simulate_sliding_pair(image, amplitude, slice_thickness, seed)


def simulate_breathing_pair(subject, amplitude):
    """Simulate sliding motion of ``amplitude`` mm in an abdominal MR image, with 5 mm slices."""
    image = read_data_image("abdomen-mr", f"images/{subject}.nii.gz")[20:236, 40:220, 4:32]
    return simulate_sliding_pair(image, amplitude, 5.0, subject, noise=0.05)
