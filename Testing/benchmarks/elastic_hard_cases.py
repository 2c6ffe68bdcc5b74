"""Hard pairs: other contrasts, weak structure and large motion.

Every function takes ``is_held_out``. The engine's constants were tuned on the pairs for which it is false.
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.common import get_data_directory
from benchmarks.elastic_cases import (
    LabelledPair,
    LandmarkPair,
    add_rician_noise,
    list_subject_files,
    load_labelled_pair,
    read_data_image,
    read_data_labels,
    read_kidney_slice,
    simulate_breathing_pair,
)
from regsure.images.grid import Grid
from regsure.transforms.matrices import build_field_transform, map_points

BODY_THRESHOLD_HU = -300


def load_hard_hippocampus_pairs(is_held_out):
    """Return the pairs with the lowest initial Dice among 150 random pairs of a split's subjects."""
    names = list_subject_files("hippocampus")
    names = names[:40] + names[84:] if is_held_out else names[40:84]
    rng = np.random.default_rng(0)
    draws = (rng.choice(len(names), 2, replace=False) for _ in range(150))
    pairs = [load_labelled_pair("hippocampus", names[fixed], names[moving]) for fixed, moving in draws]
    return sorted(pairs, key=lambda pair: pair.compute_score(sitk.AffineTransform(3)))[: 20 if is_held_out else 14]


def load_abdomen_pairs(is_held_out):
    names = list_subject_files("abdomen-mr")[slice(5, None) if is_held_out else slice(5)]
    return [load_labelled_pair("abdomen-mr", *pair) for pair in zip(names, names[1:] + names[:1], strict=True)]


def load_heart_pairs(is_held_out):
    subjects = sorted((path.name for path in get_data_directory("cardiac").iterdir()), key=int)[int(is_held_out) :: 2]
    return [
        LabelledPair(
            *(read_data_image("cardiac", f"{subject}/{side}.nii.gz") for side in ("fixed", "moving")),
            *(read_data_labels("cardiac", f"{subject}/{side}-labels.nii.gz") for side in ("fixed", "moving")),
        )
        for subject in subjects
    ]


def load_histology_pairs(is_held_out):
    """Return one lesion's H&E section against each other stain, in pixels."""
    directory = get_data_directory("histology") / f"lung-lesion-{1 if is_held_out else 3}"

    def read_section(stain):
        colours = sitk.GetArrayFromImage(sitk.ReadImage(directory / f"{stain}.jpg"))
        return sitk.GetImageFromArray((colours @ [0.299, 0.587, 0.114]).astype(np.float32))

    return [
        LandmarkPair(*map(read_section, stains), *(read_landmarks(directory / f"{stain}.csv") for stain in stains))
        for stains in (("HE", stain) for stain in ("CD31", "Cc10", "Ki67", "proSPC"))
    ]


def load_lung_pairs(is_held_out):
    """Return the one lung pair. Its held-out version only exchanges the fixed and the moving image."""
    sides = ("moving", "fixed") if is_held_out else ("fixed", "moving")
    images = (read_data_image("lung-followup", f"{side}.nii.gz") for side in sides)
    return [
        LandmarkPair(*images, *(read_landmarks(get_data_directory("lung-followup") / f"{side}.csv") for side in sides))
    ]


def simulate_liver_pairs(is_held_out):
    subjects = (21, 33) if is_held_out else (1, 3)
    return [simulate_breathing_pair(*case) for case in zip(subjects, (25, 35), strict=True)]


def simulate_deep_breathing_pairs(is_held_out):
    subjects = (36, 38) if is_held_out else (1, 3)
    return [simulate_breathing_pair(*case) for case in zip(subjects, (55, 65), strict=True)]


def simulate_echo_pairs(is_held_out):
    """Warp a real kidney slice by 4.6 mm, against a late echo in which only one range of its intensities is left."""
    image = read_kidney_slice(int(is_held_out))
    grid, early = Grid.from_image(image), sitk.GetArrayFromImage(image)
    early = early / np.percentile(early, 99)
    tissue = ndimage.gaussian_filter(early, 0.8)
    bright_only = 0.05 + 1 / (1 + np.exp((0.75 - tissue) / 0.06))
    dark_only = 0.08 + 0.9 * np.exp(-(((tissue - 0.3) / 0.09) ** 2))
    pairs = []
    for index, (attenuation, noise) in enumerate(((bright_only, 0.06), (dark_only, 0.06), (dark_only, 0.12))):
        rng = np.random.default_rng(index + (10 if is_held_out else 0))
        truth = draw_smooth_transform(grid, tissue > 0.1, 4.6, 25, rng)
        warped = sitk.GetArrayFromImage(sitk.Resample(grid.create_image(early), truth, sitk.sitkBSpline))
        late = early * attenuation
        images = add_rician_noise(warped, 0.02, rng), add_rician_noise(late / np.percentile(late, 99), noise, rng)
        points = sample_points(grid, ndimage.binary_erosion(np.ones(grid.shape), iterations=10) & (warped > 0.1))
        pairs.append(LandmarkPair(*map(grid.create_image, images), points, map_points(truth, points)))
    return pairs


def load_thigh_pet_pairs(is_held_out):
    """Return CT and PET from one scanner, for which the identity is right."""
    pairs = []
    for patient in ("STS_003",) if is_held_out else ("STS_001", "STS_002"):
        ct = sitk.BinShrink(read_data_image("pet-ct-mr", f"{patient}/CT_image.nii.gz"), [2, 2, 1])
        points = sample_body_points(ct)
        pairs.append(LandmarkPair(ct, read_data_image("pet-ct-mr", f"{patient}/PET_image.nii.gz"), points, points))
    return pairs


def load_body_pet_pairs(is_held_out):
    """Return the one aligned chest PET/CT. Its held-out version only exchanges the fixed and the moving image."""
    ct, pet = (read_data_image("pet-ct-body", f"{name}.nii.gz") for name in ("ct", "pet"))
    points = sample_body_points(ct)
    return [LandmarkPair(*((pet, ct) if is_held_out else (ct, pet)), points, points)]


def simulate_warped_body_pet_pairs(is_held_out):
    """Warp the chest CT by 10 mm on average. The held-out version has another warp of the same images."""
    [pair] = load_body_pet_pairs(False)
    coarse_ct = sitk.BinShrink(pair.fixed, [2, 2, 1])
    is_body = sitk.GetArrayFromImage(coarse_ct) > BODY_THRESHOLD_HU
    truth = draw_smooth_transform(Grid.from_image(coarse_ct), is_body, 10, 50, np.random.default_rng(int(is_held_out)))
    ct = sitk.Resample(pair.fixed, truth, sitk.sitkLinear, -1000.0)
    points = sample_body_points(ct)
    return [LandmarkPair(ct, pair.moving, points, map_points(truth, points))]


def read_landmarks(path):
    return np.loadtxt(path, delimiter=",", skiprows=1).T


def draw_smooth_transform(grid, region, mean_length, sigma, rng):
    """Draw a Gaussian random field of smoothness ``sigma`` mm, with ``mean_length`` mm over the boolean ``region``."""
    noise = rng.normal(size=(grid.dimension, *grid.shape))
    vectors = np.stack([ndimage.gaussian_filter(component, sigma / grid.spacing, mode="wrap") for component in noise])
    vectors -= vectors[:, region].mean(axis=1).reshape(-1, *[1] * grid.dimension)
    return build_field_transform(vectors * mean_length / np.linalg.norm(vectors[:, region], axis=0).mean(), grid)


def sample_points(grid, region, point_count=1500):
    indices = np.random.default_rng(0).permutation(np.argwhere(region))[:point_count]
    return grid.compute_points(indices.T.astype(float))


def sample_body_points(ct):
    is_body = ndimage.binary_opening(sitk.GetArrayFromImage(ct) > BODY_THRESHOLD_HU, iterations=2)
    return sample_points(Grid.from_image(ct), is_body)


HARD_CASES = {
    "hard-hippocampus": load_hard_hippocampus_pairs,
    "abdomen": load_abdomen_pairs,
    "heart": load_heart_pairs,
    "histology": load_histology_pairs,
    "lung": load_lung_pairs,
    "liver": simulate_liver_pairs,
    "deep-breathing": simulate_deep_breathing_pairs,
    "echoes": simulate_echo_pairs,
    "thigh-pet": load_thigh_pet_pairs,
    "body-pet": load_body_pet_pairs,
    "warped-body-pet": simulate_warped_body_pet_pairs,
}
