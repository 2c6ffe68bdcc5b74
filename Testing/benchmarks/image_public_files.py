"""Public test files of other projects, read by RegSure and by an independent reader.

``REGSURE_DATA/public-images`` holds copies of dcm2niix's ``dcm_qa*`` repositories, and of the test data of pydicom,
highdicom, dcmqi, SlicerRT and nibabel. Prints each input that disagrees, and a count for each source.
"""

import logging
import os
import subprocess
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import matplotlib.path
import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk
from scipy.ndimage import map_coordinates

from regsure import InputError
from regsure.files.dicom.detection import is_dicom_file
from regsure.files.image_files import read_raw_image
from regsure.files.label_files import read_label_file
from regsure.files.names import VOLUME_SUFFIXES
from regsure.files.stored_image import get_spatial_grid
from regsure.images.grid import Grid
from regsure.images.image_content import is_label_map

from .common import get_data_directory, print_table

OUTCOMES = ("agrees", "refused", "differs", "no reference")
SAMPLE_COUNT = 4000
MAX_RELATIVE_ERROR = 1e-3  # Of the intensity range, at any sample.
MAX_MEAN_RESAMPLING_ERROR = 1e-2  # Of the intensity range, where RegSure has resampled a sheared grid.


def agrees_with_nibabel(image, path):
    """Compare with the volumes of a file at random voxel centres, in physical space and in time order."""
    reference = nibabel.load(path)
    expected = np.asanyarray(reference.dataobj)
    if expected.dtype.names:
        expected = np.stack([expected[channel] for channel in expected.dtype.names], axis=-1)
    elif isinstance(reference, nibabel.Minc1Image) and expected.ndim == 4:
        expected = np.moveaxis(expected, 0, -1)
    expected = expected.reshape(*(*expected.shape, 1)[:3], -1)
    grid, voxels = get_spatial_grid(Grid.from_image(image)), sitk.GetArrayViewFromImage(image)
    volumes = np.moveaxis(voxels, -1, 0) if voxels.ndim > image.GetDimension() else voxels
    volumes = volumes.reshape(-1, *grid.shape)
    margins = np.array(expected.shape[:3]) > 3
    indices = np.random.default_rng(0).integers(margins, expected.shape[:3] - margins.astype(int), (SAMPLE_COUNT, 3))
    coordinates = grid.compute_indices((nibabel.affines.apply_affine(reference.affine, indices) * [-1, -1, 1]).T)
    is_resampled = np.abs(coordinates - coordinates.round()).max() > 0.1
    actual = np.array([map_coordinates(volume, coordinates, float, int(is_resampled), "nearest") for volume in volumes])
    expected = expected[tuple(indices.T)].T.astype(float)
    # dcm2niix splits some series into several files, so each file is compared with consecutive volumes.
    for start in range(len(actual) - len(expected) + 1):
        errors = np.nan_to_num(np.abs(actual[start : start + len(expected)] - expected))
        errors /= np.nanmax(expected) - np.nanmin(expected) or 1
        if errors.mean() < MAX_MEAN_RESAMPLING_ERROR if is_resampled else errors.max() < MAX_RELATIVE_ERROR:
            return True
    return False


def agrees_with_slice_positions(image, paths):
    """Compare the central pixels of each slice with the image at their stated positions.

    This is the reference for gantry tilt, where dcm2niix's slice step is shorter than the distance between positions.
    """
    grid, voxels = Grid.from_image(image), sitk.GetArrayViewFromImage(image)
    order = 0 if is_label_map(image) else 1  # As RegSure interpolated. Series of constant slices count as labels.
    errors = []
    for dataset in map(pydicom.dcmread, paths):
        frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
        rows, columns = np.mgrid[tuple(slice(length // 4, 3 * length // 4) for length in frames.shape[1:])]
        for index, pixels in enumerate(frames):
            groups = [
                *dataset.get("SharedFunctionalGroupsSequence", []),
                *dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
            ]
            values = {
                element.keyword: element.value
                for element in [*dataset, *(element for group in groups for element in group.iterall())]
            }
            steps = np.reshape(values["ImageOrientationPatient"], (2, 3)).astype(float).T * values["PixelSpacing"][::-1]
            points = steps @ [columns.ravel(), rows.ravel()] + np.array(values["ImagePositionPatient"], float)[:, None]
            expected = pixels[rows, columns].ravel() * values.get("RescaleSlope", 1.0) + values.get(
                "RescaleIntercept", 0.0
            )
            actual = map_coordinates(voxels, grid.compute_indices(points), float, order, "nearest")
            errors.append(np.abs(actual - expected).mean())
    return max(errors) < MAX_MEAN_RESAMPLING_ERROR * np.ptp(voxels)


def read_every_selection(source):
    """Yield the image of each selector that RegSure lists for ``source``, or ``None`` where it refuses."""
    try:
        yield read_raw_image(source, "image")
    except InputError as error:
        selectors = [line.split()[0] for line in str(error).splitlines()[1:]]
        if not selectors:
            yield None
        for selector in selectors:
            yield from read_every_selection(f"{source}{selector}")


def check_series(directory):
    """Compare each DICOM image series under ``directory`` with dcm2niix's conversion."""
    paths_by_series = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        if path.is_file() and is_dicom_file(path):
            dataset = pydicom.dcmread(path, force=True, specific_tags=["SeriesInstanceUID", "Rows"])
            if "Rows" in dataset:
                paths_by_series[dataset.SeriesInstanceUID].append(path)
    for paths in paths_by_series.values():
        with tempfile.TemporaryDirectory() as input_directory, tempfile.TemporaryDirectory() as output_directory:
            for index, path in enumerate(paths):
                os.symlink(path, Path(input_directory, f"{index}.dcm"))
            # "-p n" applies the standard rescale to Philips images, instead of the private one.
            command = ["dcm2niix", "-p", "n", "-b", "n", "-o", output_directory, input_directory]
            subprocess.run(command, capture_output=True, check=False)
            references = sorted(Path(output_directory).glob("*.nii"))
            for image in read_every_selection(input_directory):
                if image is None:
                    yield paths[0], "refused"
                else:
                    agrees = any(agrees_with_nibabel(image, reference) for reference in references)
                    if not agrees and any("_Tilt" in reference.name for reference in references):
                        agrees = agrees_with_slice_positions(image, paths)
                    yield paths[0], "agrees" if agrees else "differs"


def agrees_with_pydicom(image, dataset):
    """Compare the pixels up to a rescale. Sorting them makes the comparison independent of the frame order."""
    expected = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        expected = pydicom.pixels.apply_color_lut(expected, dataset)
    actual = sitk.GetArrayViewFromImage(image)
    if actual.size != expected.size:
        return False
    if dataset.get("PerFrameFunctionalGroupsSequence"):
        actual, expected = np.sort(actual, axis=None), np.sort(expected, axis=None)
    return np.ptp(expected) == np.ptp(actual) == 0 or np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.999


def agrees_with_segment_frames(label_file, dataset):
    """Compare each stored frame of a SEG, as pydicom decodes it, with the slice at its position."""
    channels = list(label_file.channels)
    numbers = [item.SegmentNumber for item in dataset.SegmentSequence]
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    for item, expected in zip(dataset.PerFrameFunctionalGroupsSequence, frames, strict=True):
        position = np.array(item.PlanePositionSequence[0].ImagePositionPatient, float)
        slice_index = round(label_file.grid.compute_indices(position[:, None])[0, 0])
        if dataset.SegmentationType == "LABELMAP":
            actual, expected = channels[0][slice_index] > 0, expected != dataset.get("PixelPaddingValue", 0)
        else:
            groups = item if "SegmentIdentificationSequence" in item else dataset.SharedFunctionalGroupsSequence[0]
            index = numbers.index(groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber)
            expected = expected / dataset.get("MaximumFractionalValue", 1)
            if label_file.segments is None:
                actual = channels[index][slice_index]
            else:
                _, layer, label_value = label_file.segments[index]
                actual = channels[layer][slice_index] == label_value
        if not np.allclose(actual, expected):
            return False
    return True


def agrees_with_matplotlib(label_file, dataset):
    """Compare random pixels in the middle contour plane of each ROI with matplotlib's point-in-polygon test."""
    layers, segments = list(label_file.channels), {segment.name: segment for segment in label_file.segments}
    names = {item.ROINumber: item.ROIName for item in dataset.StructureSetROISequence}
    mismatches = []
    for item in dataset.ROIContourSequence:
        contours = [
            label_file.grid.compute_indices(
                np.array(contour.get_item("ContourData").value.rstrip(b"\0").split(b"\\"), float).reshape(-1, 3).T
            )
            for contour in item.get("ContourSequence", [])
            if contour.ContourGeometricType == "CLOSED_PLANAR"
        ]
        if not contours or names[item.ReferencedROINumber] not in segments:
            continue
        depth = contours[len(contours) // 2][0].mean()
        polygons = [contour[1:].T for contour in contours if abs(contour[0].mean() - depth) < 0.1]
        vertices = np.concatenate(polygons).astype(int)
        pixels = np.random.default_rng(0).integers(vertices.min(axis=0), vertices.max(axis=0) + 2, (SAMPLE_COUNT, 2))
        expected = sum(matplotlib.path.Path(polygon).contains_points(pixels) for polygon in polygons) % 2
        _, layer, label_value = segments[names[item.ReferencedROINumber]]
        mismatches.append((layers[layer][round(depth)][tuple(pixels.T)] == label_value) != expected)
    return np.mean(mismatches) < 0.01  # The two differ for pixel centres exactly on an edge.


def check_dicom_file(path):
    dataset = pydicom.dcmread(path, force=True)
    compare_labels = {"SEG": agrees_with_segment_frames, "RTSTRUCT": agrees_with_matplotlib}.get(
        dataset.get("Modality")
    )
    content = read_label_file(path, "labels") if compare_labels else read_raw_image(path, "image")
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    try:
        return "agrees" if (compare_labels or agrees_with_pydicom)(content, dataset) else "differs"
    except (AttributeError, RuntimeError, ValueError):  # pydicom cannot decode the file, or it has no geometry.
        return "no reference"


def check_files(directory):
    """Compare each DICOM file under ``directory`` with pydicom, and each other volume with nibabel."""
    for path in sorted(directory.rglob("*")):
        try:
            if path.is_file() and is_dicom_file(path):
                yield path, check_dicom_file(path)
            elif path.name.lower().endswith(VOLUME_SUFFIXES) and directory.name == "nibabel":
                yield path, "agrees" if agrees_with_nibabel(read_raw_image(path, "image"), path) else "differs"
        except InputError:
            yield path, "refused"


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts_by_source = defaultdict(Counter)
    root = get_data_directory("public-images")
    for directory in sorted(root.iterdir()):
        is_series_set = directory.name.startswith("dcm_qa")
        for path, outcome in (check_series if is_series_set else check_files)(directory):
            counts_by_source["dcm_qa series" if is_series_set else directory.name][outcome] += 1
            if outcome in OUTCOMES[2:]:
                print(f"{outcome}: {path.relative_to(root)}", flush=True)
    rows = [(source, *(counts[outcome] for outcome in OUTCOMES)) for source, counts in counts_by_source.items()]
    print_table(["Source", *OUTCOMES], rows)


if __name__ == "__main__":
    main()
