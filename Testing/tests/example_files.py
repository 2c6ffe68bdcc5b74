"""Small phantom scans under the file names that the manual's examples use."""

import shutil

import numpy as np
import SimpleITK as sitk

from dicom_files import write_slices
from regsure.images.grid import Grid
from regsure.phantoms.brain import T1, T2, compute_tissue_fractions, create_centred_grid, render_intensities
from regsure.phantoms.perfusion import simulate_perfusion_series
from regsure.phantoms.scanners import simulate_mr

GRID = create_centred_grid((24, 30, 26), 7.0)
PET_UPTAKE = {"grey": 1.0, "white": 0.25}
COPIES = {
    "images/0.nii.gz": ["fixed.nii.gz", "template.nii.gz", "mr.nii.gz"],
    "images/1.nii.gz": ["moving.nii.gz"],
    "images/2.nii.gz": ["new.nii.gz"],
    "labels/0.nii.gz": ["fixed-labels.nii.gz", "mask.nii.gz"],
    "labels/1.nii.gz": ["moving-labels.nii.gz"],
}


def write_example_files(directory):
    """Write every input that an example names into ``directory``."""
    generator = np.random.default_rng(0)

    def write_image(image, name):
        (directory / name).parent.mkdir(exist_ok=True)
        sitk.WriteImage(image, directory / name)

    def simulate_scan(fractions, intensities):
        return GRID.create_image(simulate_mr(400 * render_intensities(fractions, intensities), 3.0, generator))

    heads, scans = [], []
    for index in range(3):
        pose = np.eye(4)
        pose[:3, 3] = shift = index * np.array([3.0, -2.0, 1.0])
        heads.append(compute_tissue_fractions(GRID, pose))
        scans.append(simulate_scan(heads[-1], T1))
        labels = GRID.create_image(np.digitize(heads[-1][1:3].sum(axis=0), [0.3, 0.8]).astype(np.uint8))
        write_image(scans[-1], f"images/{index}.nii.gz")
        write_image(scans[-1], f"view{index + 1}.mha")
        write_image(labels, f"labels/{index}.nii.gz")
        write_image(GRID.create_image(np.tile(shift, (*GRID.shape, 1))), f"warps/{index}.nii.gz")
        for segment_index, name in enumerate(["GTV", "CTV"]):
            for key, value in {"ID": name, "Name": name, "LabelValue": segment_index + 1, "Layer": 0}.items():
                labels.SetMetaData(f"Segment{segment_index}_{key}", str(value))
        write_image(labels, f"reader{index + 1}.seg.nrrd")
    for suffix, head in zip(["", "_a", "_b"], heads, strict=True):
        write_image(simulate_scan(head, T1), f"t1{suffix}.nrrd")
        write_image(simulate_scan(head, T2), f"t2{suffix}.nrrd")
    for source, names in COPIES.items():
        for name in names:
            shutil.copy(directory / source, directory / name)

    pet = simulate_scan(heads[1], PET_UPTAKE)
    write_image(pet, "pet.nii.gz")
    for name, image in {"mr": scans[0], "ct": scans[1], "pet": pet}.items():
        index_to_point = Grid.from_image(image).to_physical[:, [2, 1, 0, 3]]
        write_slices(directory / name, sitk.GetArrayFromImage(image).astype(np.int16), index_to_point)

    series = simulate_perfusion_series(size=48, frames=8, breathing=3.0)
    write_image(sitk.JoinSeries(series.frames), "dce.nii.gz")
    write_image(sitk.JoinSeries(series.frames), "molli.nii.gz")
    write_image(series.organ, "kidney-mask.nii.gz")
    write_image(sitk.JoinSeries(scans), "bold.nii.gz")
    sitk.WriteTransform(sitk.TranslationTransform(3, (3, -2, 1)), directory / "transform.tfm")
    (directory / "tumour.csv").write_text("label,x,y,z\ntumour,10,-25,30\n")
    (directory / "pairs.csv").write_text("fixed,moving\nfixed.nii.gz,moving.nii.gz\n")
