"""Writers of synthetic DICOM files. They use only what pydicom 2.4 and 3 have in common."""

import itertools
import math
import struct

import numpy as np
import pydicom
from pydicom import uid

from image_cases import AXIAL, VOXELS

PATIENT_NAME = "Confidential^Patient"
_UID_NUMBERS = itertools.count(1)


def create_uid():
    return f"2.25.{next(_UID_NUMBERS)}"


def create_item(**attributes):
    """Create a dataset. Arrays become lists, with decimals short enough for a decimal string."""
    item = pydicom.Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value.round(7).ravel().tolist() if isinstance(value, np.ndarray) else value)
    return item


def create_instance(sop_class=uid.MRImageStorage, pixels=None, **attributes):
    """Create an instance. ``pixels`` has shape (rows, columns) or (frames, rows, columns); bool is packed to 1 bit."""
    defaults = {"SOPInstanceUID": create_uid(), "SeriesInstanceUID": "2.25.0", "SeriesNumber": 1, "Modality": "MR"}
    if pixels is not None:
        bit_count = 1 if pixels.dtype == bool else 8 * pixels.itemsize
        content = (np.packbits(pixels, bitorder="little") if bit_count == 1 else pixels).tobytes()
        defaults |= {"Rows": pixels.shape[-2], "Columns": pixels.shape[-1], "SamplesPerPixel": 1}
        defaults |= {"BitsAllocated": bit_count, "BitsStored": bit_count, "HighBit": bit_count - 1}
        defaults |= {"PixelRepresentation": int(pixels.dtype.kind == "i"), "PhotometricInterpretation": "MONOCHROME2"}
        defaults["PixelData"] = content + bytes(len(content) % 2)
        if pixels.ndim == 3:
            defaults["NumberOfFrames"] = len(pixels)
    return create_item(SOPClassUID=sop_class, PatientName=PATIENT_NAME, **defaults | attributes)


def save_instance(dataset, path, transfer_syntax=uid.ExplicitVRLittleEndian):
    dataset.preamble = bytes(128)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.FileMetaInformationGroupLength = 0
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset)
    return path


def describe_plane(affine, slice_index=0):
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    return {
        "ImagePositionPatient": affine[:3, 3] + slice_index * affine[:3, 2],
        "ImageOrientationPatient": (affine[:3, :2] / spacing[:2]).T,
        "PixelSpacing": spacing[1::-1],
        "SliceThickness": round(spacing[2], 6),
    }


def write_slices(directory, voxels=VOXELS, affine=AXIAL, first_number=1, **attributes):
    """Write one file for each slice, under names that are not in slice order, and return the paths.

    An attribute may be a function of the slice index.
    """
    paths = []
    for index, pixels in enumerate(voxels):
        values = {keyword: value(index) if callable(value) else value for keyword, value in attributes.items()}
        dataset = create_instance(
            pixels=pixels, **{"InstanceNumber": first_number + index} | describe_plane(affine, index) | values
        )
        paths.append(save_instance(dataset, directory / f"{index * 7 % 5}-{dataset.SOPInstanceUID}"))
    return paths


def describe_functional_groups(affine, slice_indices, frame_groups, states_spacing=True):
    """Return the functional groups of an enhanced instance. ``frame_groups`` has {sequence: attributes} by frame."""
    plane = describe_plane(affine)
    measures = create_item(PixelSpacing=plane["PixelSpacing"], SliceThickness=plane["SliceThickness"])
    if states_spacing:
        measures.SpacingBetweenSlices = plane["SliceThickness"]
    orientation = create_item(ImageOrientationPatient=plane["ImageOrientationPatient"])
    frame_items = []
    for slice_index, groups in zip(slice_indices, frame_groups, strict=True):
        position = {"ImagePositionPatient": describe_plane(affine, slice_index)["ImagePositionPatient"]}
        groups = {"PlanePositionSequence": position} | groups
        frame_items.append(create_item(**{keyword: [create_item(**values)] for keyword, values in groups.items()}))
    return {
        "SharedFunctionalGroupsSequence": [
            create_item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
        ],
        "PerFrameFunctionalGroupsSequence": frame_items,
    }


def arrange_tiles(voxels, row_count, column_count):
    tiles = np.zeros((row_count * column_count, *voxels.shape[1:]), voxels.dtype)
    tiles[: len(voxels)] = voxels
    return np.vstack([np.hstack(row) for row in np.split(tiles, row_count)])


def create_siemens_mosaic(voxels, affine, has_csa_header=True, **attributes):
    tiles_per_side = math.ceil(math.sqrt(len(voxels)))
    pixels = arrange_tiles(voxels, tiles_per_side, tiles_per_side)
    plane = describe_plane(affine)
    plane["ImagePositionPatient"] -= affine[:3, :2] @ np.subtract(pixels.shape, voxels.shape[1:])[::-1] / 2
    dataset = create_instance(pixels=pixels, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"], **plane, **attributes)
    if not has_csa_header:
        dataset.private_block(0x0019, "SIEMENS MR HEADER", create=True).add_new(0x0A, "US", len(voxels))
        return dataset
    elements = {"NumberOfImagesInMosaic": [len(voxels)], "SliceNormalVector": affine[:3, 2] / plane["SliceThickness"]}
    content = b"SV10\4\3\2\1" + struct.pack("<2I", len(elements), 77)
    for name, values in elements.items():
        content += struct.pack("<64si4s3i", name.encode(), len(values), b"FD", 4, len(values), 77)
        for value in values:
            text = f"{value}\0".encode()
            content += struct.pack("<4i", len(text), len(text), 77, len(text)) + text + bytes(-len(text) % 4)
    dataset.private_block(0x0029, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", content)
    return dataset


def write_segmentation(path, masks, affine, names, states_spacing=True, **attributes):
    """Write ``masks[segment, k, j, i]`` without its empty frames: BINARY if it is bool, or else FRACTIONAL."""
    frames = [frame for frame in np.ndindex(masks.shape[:2]) if masks[frame].any()]
    frame_groups = [
        {"SegmentIdentificationSequence": {"ReferencedSegmentNumber": segment + 1}} for segment, _ in frames
    ]
    defaults = {
        "SegmentationType": "BINARY" if masks.dtype == bool else "FRACTIONAL",
        "SegmentSequence": [
            create_item(SegmentNumber=number, SegmentLabel=name) for number, name in enumerate(names, 1)
        ],
        "SeriesInstanceUID": create_uid(),
        "SeriesNumber": 300,
        **describe_functional_groups(affine, [index for _, index in frames], frame_groups, states_spacing),
    }
    pixels = np.array([masks[frame] for frame in frames])
    return save_instance(
        create_instance(uid.SegmentationStorage, pixels, Modality="SEG", **defaults | attributes), path
    )


def write_structure_set(path, contours_by_name):
    """Write contours of shape (n, 3) in LPS mm. A contour of one point is a POINT."""
    roi_items, contour_items = [], []
    for number, (name, contours) in enumerate(contours_by_name.items(), 1):
        roi_items.append(create_item(ROINumber=number, ROIName=name))
        items = [
            create_item(
                ContourGeometricType="POINT" if len(points) == 1 else "CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=points,
            )
            for points in contours
        ]
        contour_items.append(create_item(ReferencedROINumber=number, ContourSequence=items))
    dataset = create_instance(
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesInstanceUID=create_uid(),
        SeriesNumber=400,
        StructureSetROISequence=roi_items,
        ROIContourSequence=contour_items[::-1],
    )
    return save_instance(dataset, path, uid.ImplicitVRLittleEndian)
