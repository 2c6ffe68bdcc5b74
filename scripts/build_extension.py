"""Builds the archive for Slicer's "Install from file". It needs only the standard library."""

from __future__ import annotations

import argparse
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "RegSure"
SLICER_VERSIONS = ("5.10", "5.12")
_CMAKE_TEXT = (ROOT / "CMakeLists.txt").read_text("utf-8")


def list_shipped_files() -> dict[str, Path]:
    """Return the source of each file in Slicer's directory of scripted modules, by its path there."""
    files = {"regsure/LICENSE": ROOT / "LICENSE"}
    patterns_by_directory = {"src": ["regsure/**/*.py", "regsure/**/*.ui", "regsure/**/*.js"]}
    for module in re.findall(r"^add_subdirectory\((\w+)\)", _CMAKE_TEXT, re.MULTILINE):
        patterns_by_directory[module] = ["*.py", "Resources/Icons/*.svg", "Resources/UI/*.ui"]
    for directory, patterns in patterns_by_directory.items():
        paths = (path for pattern in patterns for path in (ROOT / directory).glob(pattern))
        files.update({path.relative_to(ROOT / directory).as_posix(): path for path in paths})
    return dict(sorted(files.items()))


def read_version() -> str:
    """Return the library's version."""
    return (ROOT / "src" / "regsure" / "version.py").read_text("utf-8").rsplit('"', 2)[1]


def build_description() -> str:
    """Build the ``.s4ext`` file from CMakeLists.txt and the catalog entry."""
    metadata = {
        key.lower(): text for key, text in re.findall(r'^set\(EXTENSION_(\w+) "(.*)"\)$', _CMAKE_TEXT, re.MULTILINE)
    }
    catalog = json.loads((ROOT / f"{NAME}.json").read_text("utf-8"))
    origin = {"scm": catalog["scm_type"], "scmurl": catalog["scm_url"] or "NA", "scmrevision": read_version()}
    entries = {**origin, "category": catalog["category"], **metadata, "enabled": "1"}
    return "".join(f"{key} {text}\n" for key, text in entries.items() if text)


def build_archive(output_directory: Path, mac_revisions: Sequence[str] = ()) -> Path:
    """Write one archive for all supported versions of Slicer, each of which reads only its own directory."""
    contents = {name: path.read_bytes() for name, path in list_shipped_files().items()}
    roots = [
        NAME,
        *(f"{NAME}/Slicer.app/Contents/Extensions-{revision}/{NAME}" for revision in dict.fromkeys(mac_revisions)),
    ]
    entries = {}
    for root in roots:
        for version in SLICER_VERSIONS:
            # Slicer takes the top directory from the first entry, and the extension's name from the first description.
            entries[f"{root}/share/Slicer-{version}/{NAME}.s4ext"] = build_description().encode()
            for name, content in contents.items():
                entries[f"{root}/lib/Slicer-{version}/qt-scripted-modules/{name}"] = content
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{NAME}-{read_version()}.zip"
    partial_path = path.with_suffix(".partial")
    try:
        with zipfile.ZipFile(partial_path, "w") as archive:
            for name, content in entries.items():
                entry = zipfile.ZipInfo(name)  # Its date is fixed, so equal sources give an equal archive.
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist", metavar="DIRECTORY", help="default: dist")
    parser.add_argument(
        "--mac-revision",
        type=int,
        nargs="+",
        default=[],
        metavar="NUMBER",
        help="also serve these builds of Slicer for macOS: slicer.app.revision in its Python console",
    )
    arguments = parser.parse_args()
    path = build_archive(arguments.output, [str(number) for number in arguments.mac_revision])
    systems = "Windows, Linux and macOS" if arguments.mac_revision else "Windows and Linux (for macOS: --mac-revision)"
    print(f"{path}\nFor Slicer {' and '.join(SLICER_VERSIONS)} on {systems}.")


if __name__ == "__main__":
    main()
