import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The test modules that depend most on the versions of numpy, scipy, SimpleITK, Pillow and pydicom.
LIBRARY_SENSITIVE_MODULES = {
    "test_dicom_images",
    "test_dicom_objects",
    "test_displacement_field",
    "test_image_formats",
    "test_image_operations",
    "test_label_fusion",
    "test_output_resampling",
    "test_overlap_geometry",
    "test_pair_logic",
    "test_result_round_trips",
    "test_series_files",
    "test_slicer_files",
    "test_stored_formats",
    "test_stored_scene",
    "test_transform_reading",
}


def pytest_itemcollected(item):
    if item.path.stem in LIBRARY_SENSITIVE_MODULES:
        item.add_marker(pytest.mark.library_sensitive)
