"""Validation, flags and help follow from one declaration on the public function."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pytest

import regsure
from regsure.api.inputs import PairedPoints
from regsure.api.options import Option, validate_options
from regsure.files.image_files import ImageSource
from regsure.files.point_files import PointSource
from regsure.jobs.job_spec import JobSpec
from regsure.jobs.registry import JOB_FUNCTIONS, load_job


@validate_options
def echo_arguments(
    images: Sequence[ImageSource],
    *,
    metric: Annotated[str, Option(choices=("ncc", "local-ncc"))] | None = None,
    weight: Annotated[float, Option(minimum=0, maximum=1, exclusive=True)] = 0.5,
    count: Annotated[int, Option(minimum=1)] = 1,
    debias: bool = True,
    landmarks: PairedPoints | None = None,
    targets: PointSource | None = None,
) -> dict:
    """Return the arguments.

    Parameters
    ----------
    images : sequence of images
        The ``images``, over
        two lines. A second sentence.
    debias : bool
        Remove the bias.
    """
    return locals()


JOB = JobSpec("echo", echo_arguments)


def test_flags_follow_from_the_signature_and_the_docstring():
    flags = {flag.name: flag for flag in JOB.flags}
    assert {name: (flag.kind, flag.many, flag.positional) for name, flag in flags.items()} == {
        "images": ("image", True, True),
        "metric": ("text", False, False),
        "weight": ("float", False, False),
        "count": ("int", False, False),
        "no_debias": ("flag", False, False),
        "fixed_landmarks": ("file", False, False),
        "moving_landmarks": ("file", False, False),
        "targets": ("file", False, False),
    }
    assert flags["images"].help == "The images, over two lines."
    assert flags["no_debias"].help == "Do not remove the bias."


def test_flag_values_become_keyword_arguments():
    flag_values = {"no_debias": True, "fixed_landmarks": "a", "moving_landmarks": "b", "count": None, "weight": 0.25}
    assert JOB.convert_flags(flag_values) == {"debias": False, "landmarks": ("a", "b"), "weight": 0.25}


def test_values_are_normalised_and_an_iterator_is_not_consumed():
    arguments = echo_arguments(iter(["a", "b"]), metric="Local NCC", count=np.int64(2))
    assert (arguments["images"], arguments["metric"]) == (["a", "b"], "local-ncc")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "mi"}, "`metric` is 'mi'.*ncc, local-ncc"),
        ({"weight": 1}, "`weight` is 1. Give a number above 0 and below 1."),
        ({"weight": float("nan")}, "`weight` is nan"),
        ({"weight": "0.5"}, "`weight` is '0.5'"),
        ({"count": 1.5}, "Give an integer of at least 1."),
        ({"count": 0}, "`count` is 0"),
        ({"landmarks": "points.csv"}, "must be a pair"),
    ],
)
def test_invalid_values_are_refused(options, message):
    with pytest.raises(regsure.InputError, match=message):
        echo_arguments([], **options)


def test_an_unknown_keyword_names_the_function():
    with pytest.raises(TypeError, match=r"register_affine\(\).*'metrik'"):
        regsure.register_affine("a", "b", metrik="mi")


@pytest.mark.parametrize("name", JOB_FUNCTIONS)
def test_every_flag_has_a_help_text(name):
    assert [flag.name for flag in load_job(name).flags if not flag.help] == []
