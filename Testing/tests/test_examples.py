"""Every example in the manual and in the public docstrings runs as written, on phantom scans.

A page's blocks run in order, in one directory. Examples that need Slicer's scene run in ``slicer_layer``, and a block
that needs a cluster or the application is fenced as ``sh not-run``.
"""

import doctest
import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
import SimpleITK as sitk

import regsure
from example_files import write_example_files
from regsure.cli import expand_wildcards, main

PROJECT_DIRECTORY = Path(__file__).parents[2]


def list_examples(path):
    blocks = re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", path.read_text("utf-8"))
    return [(language, code) for language, code in blocks if "slicer." not in code and "regsure.scene" not in code]


PAGES = [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]
PAGES = [path for path in PAGES if path.name != "slicer.md" and list_examples(path)]
DOCUMENTED_NAMES = [name for name in regsure.__all__ if ">>>" in (getattr(regsure, name).__doc__ or "")]


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("example-files")
    write_example_files(directory)
    return directory


@pytest.fixture(autouse=True)
def working_directory(example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "work"))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples_of_a_page_run(page):
    variables = {}
    for language, code in list_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), variables)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program in ("regsure", "./run.sh"), line
            assert main(expand_wildcards(arguments)) == 0, line


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_docstring_example_gives_its_output(name):
    docstring = inspect.getdoc(getattr(regsure, name))
    example = doctest.DocTestParser().get_doctest(docstring, {"regsure": regsure, "sitk": sitk}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_public_function_and_result_has_an_example():
    members = {name: getattr(regsure, name) for name in regsure.__all__}
    expected_names = [
        name
        for name, member in members.items()
        if inspect.isfunction(member) or (inspect.isclass(member) and issubclass(member, regsure.Result))
    ]
    assert sorted(set(expected_names) - set(DOCUMENTED_NAMES)) == []
