"""The manual names every command, option and public name, and the targets of its links exist."""

import re
from pathlib import Path

import pytest

import regsure
from regsure.jobs.registry import JOB_FUNCTIONS, load_job

PROJECT_DIRECTORY = Path(__file__).parents[2]
PAGES = {
    path: path.read_text("utf-8") for path in [*PROJECT_DIRECTORY.glob("*.md"), *PROJECT_DIRECTORY.glob("docs/*.md")]
}


def list_anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", text)}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_link_targets_exist(page):
    for file_name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file_name).resolve() if file_name else page
        assert target.exists(), file_name
        assert not anchor or anchor in list_anchors(target.read_text("utf-8")), f"{file_name}#{anchor}"


def test_the_reference_has_every_command_and_public_name():
    names = [f"regsure {job}" for job in JOB_FUNCTIONS] + [name for name in regsure.__all__ if name != "__version__"]
    assert [name for name in names if f"`{name}" not in PAGES[PROJECT_DIRECTORY / "docs" / "reference.md"]] == []


@pytest.mark.parametrize("job", JOB_FUNCTIONS)
def test_every_flag_has_help_text(job):
    assert [flag.name for flag in load_job(job).flags if not flag.help] == []


def test_the_troubleshooting_page_lists_exactly_the_finding_codes():
    rows = re.findall(r"(?m)^\| (`[^|]+)\|", PAGES[PROJECT_DIRECTORY / "docs" / "troubleshooting.md"])
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == set(regsure.FindingCode)
