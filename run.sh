#!/usr/bin/env bash
# Runs the `regsure` command from this checkout. The first call installs its dependencies into .venv.
# PYTHON selects another interpreter than that of .python-version; it must be 3.12 or later.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
interpreter=${PYTHON:-$(find_python "$default_python_version")}
create_environment .venv "$interpreter" -e .
exec "$project_directory/.venv/bin/regsure" "$@"
