# shellcheck shell=bash
# Sourced by every script: strict mode, and the installed tools first on PATH.
set -euo pipefail

tools=${XDG_CACHE_HOME:-$HOME/.cache}/dlock
export PATH=$tools/bin:$PATH

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}
