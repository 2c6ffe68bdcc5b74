"""The public names are typed, exported and explicit about their options."""

import ast
import inspect
import os
import runpy
import subprocess
import sys
from pathlib import Path

import regsure

PACKAGE_FILE = Path(regsure.__file__)
USER_SCRIPT = """\
import regsure
result = regsure.register_rigid("a", "b", metric="mi")
verdict: regsure.Verdict = regsure.load_result("out", regsure.LinearResult).verdict
regsure.no_such_function()
regsure.register_rigid("a", "b", metrik="mi")
regsure.register_elastic("a", "b", smoothnes=2)
result.no_such_member
"""


def test_the_typed_names_are_the_names_that_load():
    imports = (
        node for node in ast.walk(ast.parse(PACKAGE_FILE.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
    )
    module_by_name = {alias.name: node.module for node in imports if node.level for alias in node.names}
    assert sorted(module_by_name) == sorted(regsure.__all__)
    for name, module in module_by_name.items():
        assert getattr(regsure, name) is getattr(sys.modules[f"regsure.{module}"], name)


def test_no_public_function_takes_unnamed_options():
    functions = [value for name in regsure.__all__ if inspect.isfunction(value := getattr(regsure, name))]
    assert len(functions) > 10
    assert [function.__name__ for function in functions if "**" in str(inspect.signature(function))] == []


def test_the_reference_has_the_current_signatures():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "update_reference.py"))
    generated_part = script["REFERENCE_PATH"].read_text("utf-8").partition(script["MARKER"])[2]
    assert generated_part == script["generate_reference"](), "Run scripts/update_reference.py."


def test_mypy_rejects_unknown_names_and_misspelt_keywords(tmp_path):
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    # Without the third-party packages, mypy takes a fraction of the time.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--no-incremental"]
    environment = os.environ | {"MYPYPATH": str(PACKAGE_FILE.parents[1])}
    command = [sys.executable, "-m", "mypy", *options, "script.py"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    error_lines = {int(line.split(":")[1]) for line in process.stdout.splitlines() if ": error:" in line}
    assert error_lines == {4, 5, 6, 7}, process.stdout + process.stderr
