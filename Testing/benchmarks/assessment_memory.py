"""Peak memory of the overlap of 20 fuzzy maps of 100 labels and 10 million voxels, each case in its own process."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk

import regsure
from regsure.images.grid import Grid
from regsure.transforms.matrices import build_field_transform

from .common import print_table, run_in_new_process, time_call
from .peer_groups import list_subjects

MAP_COUNT = 20
SHAPE = (160, 256, 256)
BLOCK_COUNTS = (4, 5, 5)  # Labels along each axis of the probability maps.
EDGE_WIDTH_VOXELS = 6


def build_resampled_case(_directory):
    """Use ten brains twice, made fuzzy by partial volume: under rigid transforms, and under displacement fields."""
    paths, rng = list_subjects("brains", 10)[1], np.random.default_rng(0)
    grid = Grid.from_image(sitk.ReadImage(paths[0]))
    field_grid = grid.regrid((11, 17, 17), (0, 0, 0), 16.0)
    transforms = [sitk.Euler3DTransform(grid.centre, *rng.normal(0, 0.03, 3), rng.normal(size=3)) for _ in paths]
    transforms += [build_field_transform(rng.normal(size=(3, *field_grid.shape)), field_grid) for _ in paths]
    return {"label_maps": paths * 2, "transforms": transforms, "reference": paths[0]}


def compute_block_profile(length, block_count, block_index, shift):
    distances = np.abs(np.arange(length) - shift - (block_index + 0.5) * length / block_count)
    return np.clip(0.5 + (length / block_count / 2 - distances) / EDGE_WIDTH_VOXELS, 0, 1)


def build_probability_case(directory):
    """Write two 4D files of 1 GB, each of 100 fuzzy blocks that fill the volume, and use each ten times."""
    header = nibabel.Nifti1Header()
    header.set_data_shape((*SHAPE[::-1], np.prod(BLOCK_COUNTS)))
    header.set_data_dtype(np.uint8)
    header.set_data_offset(352)
    paths = [directory / f"{shift}.nii" for shift in range(2)]
    for shift, path in enumerate(paths):
        with path.open("wb") as stream:
            header.write_to(stream)
            for block_index in np.ndindex(BLOCK_COUNTS):
                z, y, x = map(compute_block_profile, SHAPE, BLOCK_COUNTS, block_index, [shift] * 3)
                channel = np.zeros(SHAPE, np.uint8)
                channel[np.ix_(z > 0, y > 0, x > 0)] = 255 * z[z > 0, None, None] * y[y > 0, None] * x[x > 0]
                stream.write(channel.data)
    return {"label_maps": paths * (MAP_COUNT // 2)}


def run_case(build_case):
    """Return the number of labels and the seconds."""
    with tempfile.TemporaryDirectory() as directory:
        result, seconds = time_call(regsure.overlap, **build_case(Path(directory)), pairwise=True, disagreement=True)
    return len(result.labels), seconds


def main():
    rows = []
    for name, build_case in (("resampled labels", build_resampled_case), ("probability maps", build_probability_case)):
        (label_count, seconds), peak_megabytes = run_in_new_process(run_case, build_case)
        dense_megabytes = 4 * MAP_COUNT * label_count * np.prod(SHAPE) / 1e6
        rows.append([name, label_count, seconds, round(peak_megabytes), round(dense_megabytes)])
    print_table(["Input", "Labels", "Seconds", "Peak, MB", "As dense float32, MB"], rows)


if __name__ == "__main__":
    main()
