# shellcheck shell=bash
# Sourced by every launcher: takes DIRECTORY and PORT off the arguments, and enters the directory.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

(($# >= 2)) || die "usage: ${0##*/} DIRECTORY PORT [OPTION...]"
mkdir -p "$1"
cd "$1"
# shellcheck disable=SC2034 # the launchers use these
directory=$PWD port=$2
shift 2

# Fills $unprivileged with a command prefix for servers that refuse to run as root.
# A user namespace comes first because it leaves root's files readable.
drop_root() {
  unprivileged=()
  ((EUID == 0)) || return 0
  unprivileged=(unshare --user --map-user=65534 --map-group=65534)
  "${unprivileged[@]}" true 2>/dev/null && return
  unprivileged=(setpriv --reuid=65534 --regid=65534 --clear-groups --pdeathsig keep)
  chown -R 65534:65534 "$directory"
  "${unprivileged[@]}" test -x "$tools/bin" -a -w "$directory" ||
    die "as root without user namespaces, the user nobody must be able to reach $tools" \
      "and $directory: run as another user, or move them (XDG_CACHE_HOME moves the first)"
}

# seed_data NAME INITIALISE: copies ./data from a cached template, which INITIALISE DIRECTORY makes once.
seed_data() {
  [[ -d data ]] && return
  local digest template
  digest=$({ declare -f "$2" && realpath "$tools/bin/$1"; } | sha256sum)
  template=$tools/templates/$1-${digest:0:8}
  mkdir -p "$tools/templates"
  {
    flock 9
    if [[ ! -d $template ]]; then
      rm -rf "$template.new"
      "$2" "$template.new"
      mv "$template.new" "$template"
    fi
  } 9>"$template.lock"
  rm -rf data.new
  cp -a --sparse=always "$template" data.new
  mv data.new data
}
