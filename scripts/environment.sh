# Sourced by the other scripts. `use_environment NAME [EXTRAS]` installs this checkout into
# .venvs/NAME, unless that is up to date, and puts it first on PATH. Set PYTHON to choose a Python.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  local check='
import ensurepip, os, sys, sysconfig
assert sys.version_info >= (3, 11) and os.path.exists(sysconfig.get_path("include") + "/Python.h")
print(sys.executable)'
  local release
  if [ -n "${PYTHON:-}" ]; then
    "$PYTHON" -c "$check" 2>/dev/null && return
  else
    # Newest is not best: TensorFlow lags behind Python. 3.11 gets an older jax-tpu-embedding.
    for release in 3.12 3.13 3.11; do
      PYENV_VERSION=$release "python$release" -c "$check" 2>/dev/null && return
    done
    python3 -c "$check" 2>/dev/null && return
  fi
  echo "tpuinput needs Python 3.11 or later, with its venv module and its headers" \
    "(on Debian and Ubuntu, python3-venv and python3-dev). Set PYTHON to one." >&2
  return 1
}

# Keeps the build tools and the object files in the environment, so that the next install, and the
# wheel that the tests build, compile only what has changed.
install_checkout() {
  local folder=$1 extras=$2 pip=("$1/bin/python" -m pip install --quiet)
  local list='
import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], "cmake", "ninja", sep="\n")'
  "$folder/bin/python" -c "$list" <"$root/pyproject.toml" >"$folder/build-requirements.txt"
  "${pip[@]}" --requirement "$folder/build-requirements.txt"
  "${pip[@]}" --no-build-isolation --config-settings "build-dir=$folder/build" \
    --editable "$root$extras"
  # An extra may have replaced NumPy, and so its headers.
  "$folder/bin/cmake" --build "$folder/build" >/dev/null
}

use_environment() {
  local folder=$root/.venvs/$1 extras=${2:+[$2]} python stamp
  python=$(find_python) || exit 1
  export PATH=$folder/bin:$PATH
  # Python files are used where they lie. A change to anything that is compiled installs again.
  stamp=$(
    cd "$root" && echo "$python $root $extras" &&
      cksum pyproject.toml && find CMakeLists.txt tpuinput -type f \
      \( -name '*.cc' -o -name '*.h' -o -name CMakeLists.txt \) -exec cksum {} + | sort
  )
  if [ "$(cat "$folder/stamp" 2>/dev/null)" != "$stamp" ]; then
    echo "Installing tpuinput$extras into $folder. This takes a few minutes the first time." >&2
    if [ "$(head -n 1 "$folder/stamp" 2>/dev/null)" != "$python $root $extras" ]; then
      "$python" -m venv --clear "$folder"
    fi
    install_checkout "$folder" "$extras" >&2
    echo "$stamp" >"$folder/stamp"
  fi
}
