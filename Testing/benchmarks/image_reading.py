"""Reading time of a 600-slice DICOM series and of NIfTI files, against SimpleITK. The files are synthetic."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pydicom
import SimpleITK as sitk

import regsure
from regsure.files.image_formats import nifti

from .common import print_table, time_call

SLICE_COUNT = 600
REPEAT_COUNT = 3
PRIVATE_ELEMENT_COUNT = 120  # With the standard elements, about as many as a scanner writes.


def simulate_slice(length):
    """Return a noisy disc, which compresses about as well as a scan."""
    radii = np.hypot(*(np.indices((length, length)) - length / 2))
    return ((radii < 0.4 * length) * np.random.default_rng(0).normal(1000, 30, radii.shape)).astype(np.int16)


def write_series(directory, length, compressor):
    """Write a CT series from one slice that SimpleITK has encoded."""
    directory.mkdir()
    template_path = directory.with_suffix(".dcm")
    image = sitk.GetImageFromArray(simulate_slice(length)[None])
    sitk.WriteImage(image, template_path, useCompression=bool(compressor), compressor=compressor)
    dataset = pydicom.dcmread(template_path)
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = pydicom.uid.CTImageStorage
    dataset.Modality, dataset.RescaleSlope, dataset.RescaleIntercept = "CT", 1, -1024
    dataset.ImageOrientationPatient, dataset.PixelSpacing, dataset.SliceThickness = [1, 0, 0, 0, 1, 0], [0.7, 0.7], 1
    private_block = dataset.private_block(0x0019, "BENCHMARK", create=True)
    for index in range(PRIVATE_ELEMENT_COUNT):
        private_block.add_new(index, "DS", index)
    for index in range(SLICE_COUNT):
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = f"2.25.{index + 1}"
        dataset.InstanceNumber, dataset.ImagePositionPatient = index + 1, [0, 0, index]
        dataset.save_as(directory / f"{index}.dcm")


def read_series_with_itk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def read_nifti_with_numpy(path):
    with mock.patch.object(nifti, "_is_exact_in_itk", return_value=False):
        return regsure.read_image(path)


def compare_readers(path, *readers):
    """Return each reader's shortest wall time in seconds, after checking that all give the same voxels."""
    if len({sitk.Hash(read(path)) for read in readers}) > 1:
        raise AssertionError(f"The readers disagree on {path.name}.")
    return [min(time_call(read, path)[1] for _ in range(REPEAT_COUNT)) for read in readers]


def measure_dicom(directory):
    for length, compressor in ((512, ""), (256, ""), (256, "JPEG")):
        series_directory = directory / f"series-{length}{compressor}"
        write_series(series_directory, length, compressor)
        seconds, itk_seconds = compare_readers(series_directory, regsure.read_image, read_series_with_itk)
        encoding = "JPEG Lossless" if compressor else "uncompressed"
        yield f"{SLICE_COUNT} × {length}², {encoding}", seconds, itk_seconds, seconds / itk_seconds


def measure_nifti(directory):
    for pixel_type in (np.int16, np.float32):
        path = directory / "image.nii.gz"
        sitk.WriteImage(sitk.GetImageFromArray(np.tile(simulate_slice(256).astype(pixel_type), (160, 1, 1))), path)
        yield (
            f"160 × 256², {pixel_type.__name__}",
            *compare_readers(path, regsure.read_image, read_nifti_with_numpy, sitk.ReadImage),
        )


def main():
    with tempfile.TemporaryDirectory() as directory:
        print_table(["DICOM series", "RegSure, s", "SimpleITK, s", "Ratio"], measure_dicom(Path(directory)))
        print_table([".nii.gz", "RegSure, s", "numpy path, s", "SimpleITK, s"], measure_nifti(Path(directory)))


if __name__ == "__main__":
    main()
