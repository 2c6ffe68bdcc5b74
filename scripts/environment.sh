# Functions for the shell scripts of this project. Source this file.
project_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
default_python_version=$(cat "$project_directory/.python-version")
slicer_python_version=3.12

# find_python VERSION: print the path of that interpreter, from PATH, pyenv or uv, or say what to install.
find_python() {
  local print_path='import sys; print(sys.executable)'
  PYENV_VERSION=$1 "python$1" -c "$print_path" 2> /dev/null && return
  command -v uv > /dev/null && uv run --quiet --no-project --python "$1" python -c "$print_path" && return
  echo "Python $1 was not found. Put python$1 on PATH, or install uv, which downloads it." >&2
  return 1
}

# create_environment NAME INTERPRETER PIP_ARGUMENTS...: create the virtual environment NAME in the checkout,
# unless it was already created from the same interpreter, arguments and requirements.
create_environment() {
  local directory="$project_directory/$1" interpreter=$2 checksum
  shift 2
  checksum=$(cat - "$project_directory"/{pyproject.toml,Testing/requirements/*.txt} <<< "$directory $interpreter $*" | cksum)
  [ "$(cat "$directory/checksum" 2> /dev/null)" = "$checksum" ] && return
  echo "Setting up $directory" >&2
  "$interpreter" -m venv --clear "$directory"
  (cd "$project_directory" && "$directory/bin/python" -m pip install --quiet --no-compile "$@" >&2)
  echo "$checksum" > "$directory/checksum"
}
