"""Groups and series with known motion, and their results, which are cached because several test modules use them."""

import functools

import numpy as np
import SimpleITK as sitk

import regsure
from regsure.images.grid import apply_affine
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.transforms.matrices import map_points
from scans import PROBE_POINTS, build_pose, move_header, simulate_head
from shape_groups import simulate_group

POSES = np.array(
    [build_pose(5.0, [3, -2]), build_pose(-4.0, [-4.4, 1.3]), build_pose(1.0, [0.6, 5.2]), build_pose(-7.0, [2, -3])]
)


def create_heads(seed=0):
    return [move_header(simulate_head(2, seed=10 * seed + index), pose) for index, pose in enumerate(POSES)]


def compute_relative_error(result, poses, points=PROBE_POINTS[2]):
    """Return the largest error, in mm, of a point mapped from the first image to any other through the template."""
    template_points = map_points(result.inverses[0], apply_affine(poses[0], points))
    return max(
        np.linalg.norm(map_points(transform, template_points) - apply_affine(pose, points), axis=0).max()
        for transform, pose in zip(result.transforms, poses, strict=False)
    )


@functools.cache
def create_shapes():
    """Return six warped copies of a pattern, their true transforms, the pattern and their label maps."""
    images, true_transforms, pattern = simulate_group((64, 72))
    labels = [sitk.Cast(image > 0.5, sitk.sitkUInt8) + sitk.Cast(image > 1.5, sitk.sitkUInt8) for image in images]
    return images, true_transforms, pattern, labels


@functools.cache
def register_shapes():
    images, *_, labels = create_shapes()
    return regsure.register_group(images, labels=labels, aligned=True)


@functools.cache
def register_heads():
    return regsure.register_group(create_heads(), "rigid")


@functools.cache
def create_phantom(organ="kidney", breathing=8.0, frame_count=16):
    return simulate_perfusion_series(organ, size=96, frames=frame_count, breathing=breathing)


@functools.cache
def correct_phantom(organ, breathing, reference=None):
    return regsure.correct_motion(create_phantom(organ, breathing).frames, reference=reference)


@functools.cache
def create_repeats(frame_count=10):
    """Return noisy scans of one head, as in fMRI, and the true transform from the head to each."""
    rng = np.random.default_rng(0)
    poses = [
        sitk.Euler2DTransform((0, 0), rng.normal(0, 0.02), rng.normal(0, 2, 2).tolist()) for _ in range(frame_count)
    ]
    frames = [
        sitk.Resample(simulate_head(2, seed=seed), pose.GetInverse(), sitk.sitkBSpline)
        for seed, pose in enumerate(poses)
    ]
    return frames, poses


@functools.cache
def correct_repeats():
    return regsure.correct_motion(create_repeats()[0], model="rigid", reference=0)
