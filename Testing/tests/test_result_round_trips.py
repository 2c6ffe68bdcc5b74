"""Every command saves the files of its library call, and its result is picklable and loads whole."""

import json
import pickle

import pytest
import SimpleITK as sitk

import regsure
from commands import STORED_DIRECTORY, read_result_files
from regsure.cli import main
from regsure.files.records import encode_record
from regsure.jobs.registry import JOB_FUNCTIONS
from scans import simulate_head

IMAGES = [f"image{index}.nii.gz" for index in range(3)]
LABELS = [f"head{index}.nii.gz" for index in range(3)]  # As in the stored sample, whose columns have these names.
SHIFTS = ["shift.tfm"] * 3
IMAGE_LIST, LABEL_LIST, SHIFT_LIST = map(" ".join, (IMAGES, LABELS, SHIFTS))
PAIR = " ".join(IMAGES[:2])
QUALITY = f"quality {IMAGE_LIST} --template {IMAGES[0]} --samples 10 --transforms {SHIFT_LIST}"

# A command line and the equivalent call. A name that ends in a version is that of a stored sample of the same kind.
CASES = {
    "rigid-1": (
        f"rigid {PAIR} --targets points.csv",
        lambda: regsure.register_rigid(*IMAGES[:2], targets="points.csv"),
    ),
    "affine-1": (f"affine {PAIR}", lambda: regsure.register_affine(*IMAGES[:2])),
    "elastic-1": (f"elastic {PAIR}", lambda: regsure.register_elastic(*IMAGES[:2])),
    "evaluation": (f"evaluate {PAIR} shift.tfm", lambda: regsure.evaluate_registration(*IMAGES[:2], "shift.tfm")),
    "group-elastic-1": (
        f"group {IMAGE_LIST} --aligned --labels {LABEL_LIST}",
        lambda: regsure.register_group(IMAGES, labels=LABELS, aligned=True),
    ),
    "group-rigid-1": (f"group {IMAGE_LIST} --model rigid", lambda: regsure.register_group(IMAGES, "rigid")),
    "extension": (f"extend-group group {IMAGES[2]}", lambda: regsure.extend_group("group", IMAGES[2:])),
    "motion-elastic-1": (f"motion {IMAGE_LIST}", lambda: regsure.correct_motion(IMAGES)),
    "motion-rigid-1": (f"motion {IMAGE_LIST} --model rigid", lambda: regsure.correct_motion(IMAGES, model="rigid")),
    "curves": (f"curves motion {LABELS[0]}", lambda: regsure.measure_time_curves("motion", LABELS[0])),
    "overlap-1": (
        f"overlap {LABELS[0]} {LABELS[1]} --distances",
        lambda: regsure.overlap(LABELS[:2], distances=True),
    ),
    "overlap-group-1": (f"overlap {LABEL_LIST}", lambda: regsure.overlap(LABELS)),
    "fusion": (f"fuse {LABEL_LIST}", lambda: regsure.fuse_labels(LABELS)),
    "segmentation": (
        f"segment {IMAGES[2]} --atlas-images {PAIR} --atlas-labels {LABELS[0]} {LABELS[1]}",
        lambda: regsure.segment_from_atlases(IMAGES[2], IMAGES[:2], LABELS[:2]),
    ),
    "quality-1": (QUALITY, lambda: regsure.model_quality(IMAGES, SHIFTS, IMAGES[0], samples=10)),
    "ranking-1": (
        f"{QUALITY} {SHIFT_LIST} --registrations a b",
        lambda: regsure.rank_registrations(IMAGES, {"a": SHIFTS, "b": SHIFTS}, IMAGES[0], samples=10),
    ),
    "apply-1": (
        f"apply shift.tfm {IMAGES[1]} --reference {IMAGES[0]}",
        lambda: regsure.apply_transform("shift.tfm", IMAGES[1], reference=IMAGES[0]),
    ),
    "points": ("apply shift.tfm points.csv", lambda: regsure.apply_transform("shift.tfm", "points.csv")),
    "prior-1": (f"learn-prior {IMAGES[0]} {IMAGES[0]}", lambda: regsure.learn_prior([(IMAGES[0], IMAGES[0])])),
}
REPLACED_KEYS = {"mismatch", "normal"}  # Version 2 of the linear format has them inside `error_model`.


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    for seed, (image_name, labels_name) in enumerate(zip(IMAGES, LABELS, strict=True)):
        image = sitk.BinShrink(simulate_head(2, seed=seed), (2, 2))
        sitk.WriteImage(image, directory / image_name)
        sitk.WriteImage(sitk.OtsuMultipleThresholds(image, 2), directory / labels_name)
    sitk.WriteTransform(sitk.TranslationTransform(2, (0.5, 0)), directory / "shift.tfm")
    (directory / "points.csv").write_text("label,x,y\ntumour,10,20\n")
    pair = [directory / name for name in IMAGES[:2]]
    regsure.register_group(pair, "rigid").save(directory / "group")
    regsure.correct_motion(pair, model="rigid").save(directory / "motion")
    return directory


def describe_result(result):
    """Return the class, the findings, the record and the names of the outputs, in a comparable form."""
    output_names = [(output.file_name, output.key) for output in result.list_outputs() if output.file_name]
    return type(result), result.findings, json.loads(encode_record(result.to_record())), output_names


def list_key_paths(value, prefix=()):
    """List the path of every key in nested JSON. The items of an array share its path."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        return {path for key in value for path in ((*prefix, key), *list_key_paths(value[key], (*prefix, key)))}
    return set()


def assert_layout_is_kept(directory, sample_directory):
    """Assert that ``directory`` has the top-level files of the sample, its JSON keys and its CSV columns."""
    for sample_path in sample_directory.iterdir():
        path = directory / sample_path.name
        assert path.exists()
        if path.suffix == ".csv":
            header, expected_header = (file.read_text("utf-8").splitlines()[0] for file in (path, sample_path))
            assert set(expected_header.split(",")) <= set(header.split(","))
        elif path.suffix == ".json":
            keys, expected_keys = (list_key_paths(json.loads(file.read_bytes())) for file in (path, sample_path))
            assert {key for key in expected_keys - keys if key[0] not in REPLACED_KEYS} == set()


def test_every_command_that_saves_a_result_has_a_case():
    command_names = {command_line.split()[0] for command_line, _ in CASES.values()}
    assert set(JOB_FUNCTIONS) - command_names == {"convert-transform", "demo"}


@pytest.mark.parametrize("name", CASES)
def test_a_result_round_trips_and_saves_the_files_of_its_command(name, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(input_directory)
    command_line, compute_result = CASES[name]
    assert main([*command_line.split(), "-o", str(tmp_path / "command")]) == 0
    result = compute_result()
    directory = result.save(tmp_path / "library")
    assert read_result_files(directory) == read_result_files(tmp_path / "command")
    for original in (result, regsure.load_result(directory)):
        assert describe_result(pickle.loads(pickle.dumps(original))) == describe_result(result)
    if name.endswith("-1"):
        assert_layout_is_kept(directory, STORED_DIRECTORY / name)
