"""The rigid model of ``correct_motion``: its speed and error beside greedy on real fMRI, and its coverage.

Usage: motion_rigid [fmri] [phantoms]
"""

import sys
import time

import numpy as np
import SimpleITK as sitk

import regsure
from regsure.images.grid import Grid, apply_affine
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.transforms.matrices import build_linear_transform, map_points

from .common import get_data_directory, print_table, time_call
from .elastic_peers import register_to_one_frame
from .group_cases import draw_rigid_motion
from .peers import register_with_greedy

FIRST_FRAME_INDEX = 20  # The constants were chosen on the frames before it.


def run_regsure(frames):
    result, seconds = time_call(regsure.correct_motion, frames, model="rigid", reference=0)
    return result.transforms, seconds


def score_fmri():
    """Correct the frames as they are and under known poses. The error is the difference between the two results."""
    image = sitk.ReadImage(get_data_directory("fmri-repeats") / "bold_first60.nii.gz", sitk.sitkFloat32)
    frames = [image[..., index] for index in range(FIRST_FRAME_INDEX, image.GetSize()[3])]
    grid, rng = Grid.from_image(frames[0]), np.random.default_rng(0)
    poses = [np.eye(4)] + [draw_rigid_motion(rng, grid.centre, 1.5, 2) for _ in frames[1:]]
    moved = [
        sitk.Resample(frame, build_linear_transform(np.linalg.inv(pose)), sitk.sitkBSpline)
        for frame, pose in zip(frames, poses, strict=True)
    ]
    values = sitk.GetArrayViewFromImage(frames[0]).ravel()
    points, rows = grid.compute_voxel_centres()[:, values > values.mean()][:, ::100], []
    for name, run_method in {
        "RegSure": run_regsure,
        "greedy": lambda series: register_to_one_frame(register_with_greedy, series, 0),
    }.items():
        start = time.process_time()
        transforms, seconds = run_method(frames)
        cpu_seconds = time.process_time() - start
        moved_transforms, moved_seconds = run_method(moved)
        errors = [
            np.linalg.norm(map_points(actual, points) - apply_affine(pose, map_points(expected, points)), axis=0).mean()
            for actual, expected, pose in zip(moved_transforms, transforms, poses, strict=True)
        ]
        rows.append([name, np.mean(errors[1:]), seconds, moved_seconds, cpu_seconds])
    print_table([f"{len(frames)} fMRI volumes", "Error, mm", "Seconds", "Seconds, moved", "CPU seconds"], rows)


def score_phantoms():
    rng, is_covered, errors = np.random.default_rng(0), [], []
    for organ in ("heart", "kidney"):
        static_frames = simulate_perfusion_series(organ, size=128, breathing=0).frames
        poses = [
            sitk.Euler2DTransform((0, 0), rng.normal(0, 0.04), rng.normal(0, 3, 2).tolist()) for _ in static_frames
        ]
        frames = [
            sitk.Resample(frame, pose.GetInverse(), sitk.sitkBSpline)
            for frame, pose in zip(static_frames, poses, strict=True)
        ]
        result = regsure.correct_motion(frames, model="rigid", reference=-1)
        points = result.grid.compute_corners() / 3
        for fit, pose in zip(result.fits[:-1], poses[:-1], strict=True):
            expected = map_points(sitk.CompositeTransform([pose, poses[-1].GetInverse()]), points)
            errors.append(np.linalg.norm(map_points(fit.transform, points) - expected, axis=0))
            is_covered.append(errors[-1] <= fit.error_radius(points.T))
        print(f"{organ}: {len(result.doubtful)} of {len(frames)} frames are doubtful.")
    print(f"Enhancing phantoms: error {np.mean(errors):.2f} mm, and the 95% radius covers {np.mean(is_covered):.0%}.")


STUDIES = {"fmri": score_fmri, "phantoms": score_phantoms}

if __name__ == "__main__":
    for study_name in sys.argv[1:] or STUDIES:
        STUDIES[study_name]()
