"""The series that the motion benchmarks correct, and their scores."""

import json

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from regsure.images.grid import Grid
from regsure.phantoms.perfusion import PerfusionSeries, Tissue
from regsure.transforms.matrices import map_points

from .common import get_data_directory

MOLLI_SPACING_MM = 1.5
# The enhancement parameters of each intensity class of the simulated abdomen, as `Tissue` takes them.
ABDOMEN_TISSUES = [(6, 3.5, 0.9, 0.3), (10, 5, 0.8, 0.4), (16, 8, 0.1, 0.6), (20, 8, 0.05, 0.1), (20, 8, 0, 0.02)]


def read_molli_slices():
    """Return the frames of each of the two kidney slices, and their inversion times in ms."""
    directory = get_data_directory("molli-kidney")
    series = sitk.ReadImage(directory / "series_xyzt.nii.gz", sitk.sitkFloat32)
    times = np.array(json.loads((directory / "meta.json").read_text())["TI"])
    return [[series[:, :, slice_index, index] for index in range(len(times))] for slice_index in range(2)], times


def compute_t1_residual(frames, times, body_mask):
    """Return the RMS residual of ``|A - B exp(-t/T1)|`` in ``body_mask``, as a percentage of the mean signal.

    A and B are fitted linearly for every T1 on a fine grid and every possible time of the zero crossing.
    """
    signal = np.array([sitk.GetArrayFromImage(frame)[body_mask] for frame in frames], np.float64)
    explained = np.zeros(signal.shape[1])
    for negative_count in range(len(times) // 2 + 1):
        signed = signal * np.where(np.arange(len(times)) < negative_count, -1, 1)[:, None]
        for t1 in np.geomspace(100, 4000, 60):
            basis = np.linalg.qr(np.column_stack([np.ones(len(times)), np.exp(-times / t1)]))[0]
            explained = np.maximum(explained, ((basis.T @ signed) ** 2).sum(axis=0))
    return float(100 * np.sqrt(((signal**2).sum(axis=0) - explained).clip(0) / len(times)).mean() / signal.mean())


def compute_body_mask(frames):
    mean = ndimage.gaussian_filter(np.mean([sitk.GetArrayFromImage(frame) for frame in frames], axis=0), 2)
    return (mean > 0.15 * np.percentile(mean, 99)) & np.pad(np.ones(np.array(mean.shape) - 24, bool), 12)


def compute_lesion_volume_change(series, transforms):
    """Return the largest change, in percent, of the true tissue volume inside the corrected lesion."""
    grid = Grid.from_image(series.lesion)
    points = grid.compute_voxel_centres()[:, sitk.GetArrayViewFromImage(series.lesion).ravel() > 0]
    offsets, volumes = np.eye(grid.dimension)[:, :, None], []
    for index, transform in enumerate(transforms):
        forward, backward = (
            [series.compute_rest_positions(index, map_points(transform, points + sign * offset)) for offset in offsets]
            for sign in (1, -1)
        )
        volumes.append(np.linalg.det(np.subtract(forward, backward).T / 2).mean())
    return float(100 * np.abs(np.array(volumes) / np.mean(volumes) - 1).max())


def simulate_abdomen_series(breathing, seed=0, frame_count=30):
    """Return a real coronal abdomen under simulated enhancement and a known smooth motion of ``breathing`` mm.

    Tissues are intensity classes of the real slice, each with its own curve and a spatially varying arrival time.
    """
    rng = np.random.default_rng(seed)
    image = read_molli_slices()[0][1][7]
    grid, baseline = Grid.from_image(image), sitk.GetArrayFromImage(image)
    baseline = baseline / np.percentile(baseline, 99)
    smoothed = ndimage.gaussian_filter(baseline, 0.8)
    knots = np.quantile(smoothed[smoothed > 0.08], [0.05, 0.25, 0.45, 0.65, 0.85])
    fractions = np.array([np.interp(smoothed, knots, row) for row in np.eye(5)]) * (smoothed / knots[0]).clip(0, 1)
    y, x = (np.indices(grid.shape) - np.array([105, 128])[:, None, None]) * MOLLI_SPACING_MM
    perfused = np.exp(-((y / 110) ** 4) - (x / 130) ** 4)
    delays = ndimage.gaussian_filter(rng.normal(size=grid.shape), 10)
    delays *= 2 / delays.std()
    envelope = np.exp(-(y**2 + (x - 60) ** 2) / (2 * 170**2)) * 1.12
    modes = np.array([[0.3 * envelope, envelope], [0.2 * envelope * np.sin(y / 60), 0.2 * envelope * np.sin(x / 70)]])
    times, phases = np.linspace(0, 45, frame_count), 2 * np.pi * np.arange(frame_count) / 4.7
    amplitudes, frames = breathing * np.column_stack([np.sin(phases), np.cos(phases)]), []
    for seconds, amplitude in zip(times, amplitudes, strict=True):
        enhancement = sum(
            fraction * Tissue(0, *parameters).compute_signal(seconds - delays)
            for fraction, parameters in zip(fractions, ABDOMEN_TISSUES, strict=True)
        )
        indices = np.indices(grid.shape) + np.tensordot(amplitude, modes, 1)[::-1] / MOLLI_SPACING_MM
        values = ndimage.map_coordinates(0.35 * baseline + enhancement * perfused, indices, order=1, mode="nearest")
        real, imaginary = rng.normal(0, 0.03, (2, *grid.shape))
        frames.append(grid.create_image(np.hypot(values + real, imaginary).astype(np.float32)))
    organ = grid.create_image(((np.abs(y) < 50) & (np.abs(x - 62) < 28)).astype(np.uint8))
    lesion = grid.create_image((np.hypot(y - 5, x + 108) < 10).astype(np.uint8))
    physical_modes = np.einsum("ij,kj...->ki...", grid.axes, modes[:, ::-1])
    return PerfusionSeries(frames, times, organ, lesion, amplitudes, physical_modes)
