"""Distant starting poses: how many are recovered, and whether the verdict identifies the others."""

import argparse
import functools

import numpy as np
import SimpleITK as sitk

import regsure
from benchmarks.common import print_table
from benchmarks.rigid_cases import add_rician_noise, compute_target_errors, draw_pose, move_header, read_two_contrasts
from benchmarks.simulated_scans import MrProtocol, PetProtocol, get_true_pose, simulate_scan
from regsure.images.grid import Grid, build_homogeneous_matrix
from regsure.phantoms.scanners import apply_scanner_resolution

KINDS = MODERATE, EXTREME, DISTANT, HALF, SLAB, ANY_ROTATION = (
    "up to 30° and 30 mm",
    "30° and 30 mm on every axis",
    "origins 500 mm apart",
    "half in common",
    "a 24 mm slab",
    "any rotation",
)
MAX_ERROR = 2.0  # Mean error in mm of a recovered pose.


@functools.cache
def read_brain(subject):
    """Return two contrasts at 2 mm, on grids that share no voxel centres, and points inside the brain."""
    image, inverted, points = read_two_contrasts(subject)
    images = []
    for source in (image, inverted[1:, 1:, 1:]):
        values, grid = apply_scanner_resolution(sitk.GetArrayFromImage(source), Grid.from_image(source), 2, 1.5)
        images.append(grid.create_image(values))
    return *images, points


def make_source_pair(repeat_index, rng):
    """Three pairs in four are real brains. The others are simulated T1 and PET scans of a whole head."""
    if repeat_index % 4 == 3:
        anatomy = repeat_index // 4 % 2
        fixed = simulate_scan(MrProtocol("T1"), 3, anatomy, None, rng)
        moving = simulate_scan(PetProtocol(), 3, anatomy, 0, rng)
        return fixed, moving, get_true_pose(3, anatomy, 0), rng.uniform(-45, 45, (3, 500))
    fixed, moving, points = read_brain(1 + repeat_index % 10)
    return add_rician_noise(fixed, 0.03, rng), add_rician_noise(moving, 0.03, rng), np.eye(4), points


def crop_slices(image, points, axis, start_fraction, stop_fraction):
    """Keep the slices between two fractions of the points' extent along an array axis. ``None`` keeps that end."""
    indices = Grid.from_image(image).compute_indices(points)[axis]
    limits = [
        None if fraction is None else max(0, round(indices.min() + fraction * np.ptp(indices)))
        for fraction in (start_fraction, stop_fraction)
    ]
    return image[tuple(slice(*limits) if index == 2 - axis else slice(None) for index in range(3))]


def make_pair(kind, repeat_index):
    rng = np.random.default_rng([KINDS.index(kind), repeat_index])
    fixed, moving, matrix, points = make_source_pair(repeat_index, rng)
    axis = int(rng.integers(3))
    if kind == HALF:
        fixed, moving = crop_slices(fixed, points, axis, None, 0.75), crop_slices(moving, points, axis, 0.25, None)
    if kind == SLAB:
        extent = np.ptp(Grid.from_image(moving).compute_indices(points)[axis]) * moving.GetSpacing()[0]
        start = rng.uniform(0.3, 0.5)
        moving = crop_slices(moving, points, axis, start, start + 24 / extent)
    header_pose = draw_pose(rng, points.mean(axis=1), 180 if kind == ANY_ROTATION else 30, 30, extreme=kind == EXTREME)
    if kind == DISTANT:
        header_pose = build_homogeneous_matrix(np.eye(3), rng.choice([-290.0, 290.0], 3)) @ header_pose
    return fixed, move_header(moving, header_pose), header_pose @ matrix, points


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="pairs of each kind")
    repeat_count, rows = parser.parse_args().repeats, []
    for kind in KINDS:
        counts = np.zeros(3, int)
        for repeat_index in range(repeat_count):
            fixed, moving, matrix, points = make_pair(kind, repeat_index)
            result = regsure.register_rigid(fixed, moving)
            error = compute_target_errors(result.transform, matrix, points).mean()
            is_recovered, is_ok = error < MAX_ERROR, result.verdict == "ok"
            counts += is_recovered, is_ok and not is_recovered, is_recovered and not is_ok
            if not (is_recovered and is_ok):
                print(f"{kind}, pair {repeat_index}: error {error:.1f} mm, {result.verdict}. {result.reasons[0]}")
        rows.append([kind, repeat_count, *counts])
    print_table(["Start", "Pairs", "Recovered", "Wrong but ok", "False alarms"], rows)


if __name__ == "__main__":
    main()
