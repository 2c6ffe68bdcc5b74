"""DICOM input through pydicom: images, segmentations, structure sets and spatial registrations."""
