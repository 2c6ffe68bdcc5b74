#!/usr/bin/env bash
# Lint, types and tests, in three environments. Arguments go to pytest, as in `./test.sh -k overlap`.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
cd "$project_directory"
default_python=$(find_python "$default_python_version")
slicer_python=$(find_python "$slicer_python_version")
log_directory=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null || true; rm -rf "$log_directory"' EXIT
export OPENBLAS_NUM_THREADS=1

# run_tests NAME PYTEST_ARGUMENTS...: pytest's status 5 means that the arguments select no test in this environment.
run_tests() {
  echo "== $1"
  ".venv-$1/bin/python" -m pytest -q -p no:cacheprovider --basetemp "$log_directory/$1" "${@:2}" || [ $? = 5 ]
}

check_latest() {
  create_environment .venv-latest "$default_python" -e ".[test,lint]"
  .venv-latest/bin/ruff check .
  .venv-latest/bin/ruff format --check .
  .venv-latest/bin/mypy
  run_tests latest --ignore Testing/tests/slicer_layer "$@"
}

# check_slicer VERSION PYTEST_ARGUMENTS...
check_slicer() {
  create_environment ".venv-slicer-$1" "$slicer_python" -e ".[test]" -r "Testing/requirements/slicer-$1.txt"
  run_tests "slicer-$1" "${@:2}"
}

check_latest "$@" > "$log_directory/0.log" 2>&1 &
process_ids=($!)
check_slicer 5.12 "$@" > "$log_directory/1.log" 2>&1 &
process_ids+=($!)
check_slicer 5.10 -m library_sensitive "$@" > "$log_directory/2.log" 2>&1 &
process_ids+=($!)
status=0
for index in "${!process_ids[@]}"; do
  wait "${process_ids[index]}" || status=1
  cat "$log_directory/$index.log"
done
echo "== Types with the numpy of Slicer 5.12"
.venv-latest/bin/mypy --config-file "" --cache-dir .mypy_cache/slicer --python-executable .venv-slicer-5.12/bin/python \
  --ignore-missing-imports --warn-unused-ignores src || status=1
exit $status
