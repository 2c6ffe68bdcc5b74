"""A peer's groupwise registration: greedy registers every image to the mean, several times."""

import numpy as np
import SimpleITK as sitk

from regsure.images.grid import Grid

from .common import get_data_directory
from .elastic_peers import run_greedy


def list_subjects(data_set, subject_count):
    """Return the paths of the first images of a data set, and those of their label maps."""
    image_paths = (get_data_directory(data_set) / "images").iterdir()
    image_paths = sorted(image_paths, key=lambda path: (len(path.name), path.name))[:subject_count]
    return image_paths, [path.parents[1] / "labels" / path.name for path in image_paths]


def build_greedy_template(images, round_count=3, iterations="100x50x10"):
    """Return the template, the transforms from its points to each image's, and the seconds spent in greedy."""
    images = [image / float(np.percentile(sitk.GetArrayViewFromImage(image), 99)) for image in images]
    images = [sitk.Cast(image, sitk.sitkFloat32) for image in images]
    template, total_seconds = images[0], 0.0
    for _ in range(round_count):
        transforms, seconds = zip(
            *(run_greedy(template, image, iterations=iterations) for image in images), strict=True
        )
        aligned = [
            sitk.Resample(image, template, transform) for image, transform in zip(images, transforms, strict=True)
        ]
        template = sitk.Cast(sitk.NaryAdd(aligned) / len(images), sitk.sitkFloat32)
        total_seconds += sum(seconds)
    return template, transforms, total_seconds


def cache_greedy_template(data_set, subject_count, cache_directory, suffix=".h5", **options):
    """Return the paths of greedy's template and transforms, which are computed only if they are not cached."""
    directory = cache_directory / f"{data_set}-{subject_count}"
    template_path = directory / "template.nrrd"
    transform_paths = [directory / f"{index}{suffix}" for index in range(subject_count)]
    if not template_path.exists():
        images = [sitk.ReadImage(path, sitk.sitkFloat32) for path in list_subjects(data_set, subject_count)[0]]
        template, transforms, _ = build_greedy_template(images, **options)
        directory.mkdir(parents=True, exist_ok=True)
        for transform, path in zip(transforms, transform_paths, strict=True):
            if suffix == ".h5":
                sitk.WriteTransform(transform, str(path))
            else:
                geometry = Grid.from_image(template).get_itk_geometry()
                sitk.WriteImage(sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *geometry), path)
        sitk.WriteImage(template, template_path)
    return template_path, transform_paths
