# shellcheck shell=bash
# Ways to install packages into $prefix without root, and to put their programs on PATH.
: "${tools:?}" "${scripts:?}"
prefix=

# from INSTALLER PACKAGE...: sets $prefix, and fills it unless that has been done.
# The directory is named after the packages, so a changed pin installs afresh.
from() {
  local installer=$1 digest
  shift
  digest=$(sha256sum <<<"$installer $*")
  prefix=$tools/packages/${1%%=*}-${digest:0:8}
  [[ -e $prefix/.complete ]] && return
  echo "Installing $*" >&2
  rm -rf "$prefix"
  "install_from_$installer" "$@"
  touch "$prefix/.complete"
}

install_from_conda() {
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --root-prefix "$tools/mamba" --prefix "$prefix" \
      --override-channels --channel conda-forge "$@" >/dev/null
  else
    local target=$prefix
    local prefix
    from pypi py-rattler==0.30.0
    "$prefix/bin/python" "$scripts/lib/conda_install.py" "$target" "$@"
  fi
}

install_from_pypi() {
  python3 -m venv "$prefix" || die "needs Python 3 with venv (Debian: apt-get install python3-venv)"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Unpacks the packages, and what they need that the system lacks. Nothing is started.
# The arguments may begin with `-o` options for apt-get.
install_from_debian() {
  command -v apt-get >/dev/null ||
    die "these come from Debian or Ubuntu, and there is no apt-get here: $*"
  local apt=$prefix/.apt archive
  local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt"
    -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$apt/lists/partial" "$apt/archives/partial"
  while [[ $1 == -o ]]; do
    options+=("$1" "$2")
    shift 2
  done
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --download-only --reinstall --no-install-recommends "$@"
  for archive in "$apt"/archives/*.deb; do
    dpkg --extract "$archive" "$prefix"
  done
  rm -rf "$apt"
}

# Unpacks the packages and all that they need, as the root of another system.
install_from_debian_root() {
  install_from_debian -o Dir::State::status=/dev/null "$@"
}

# Unpacks packages of Debian 13, whatever this system is. On Ubuntu it needs debian-archive-keyring.
install_from_debian_13() {
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  mkdir -p "$prefix"
  echo "deb [signed-by=$keyring] http://deb.debian.org/debian trixie main" >"$prefix/sources.list"
  install_from_debian_root -o "Dir::Etc::SourceList=$prefix/sources.list" -o Dir::Etc::SourceParts=- "$@"
}

# link PROGRAM...: puts programs from $prefix/bin on PATH.
link() {
  local program
  for program; do
    link_as "bin/$program" "bin/$program"
  done
}

# link_as PATH_IN_PREFIX PATH_IN_TOOLS
link_as() {
  [[ -e $prefix/$1 ]] || die "$prefix has no $1"
  [[ $prefix/$1 -ef $tools/$2 ]] || ln -sfn "$prefix/$1" "$tools/$2"
}

# wrap NAME PATH_IN_PREFIX [VARIABLE=VALUE...]: for programs that a symbolic link would break.
wrap() {
  local wrapper=$tools/bin/$1 text
  text="#!/usr/bin/env bash"$'\n'"exec env $(printf '%q ' "${@:3}" "$prefix/$2")\"\$@\""
  [[ -e $wrapper && $(<"$wrapper") == "$text" ]] && return
  echo "$text" >"$wrapper.new"
  chmod +x "$wrapper.new"
  mv "$wrapper.new" "$wrapper"
}

# wrap_debian PATH_IN_PREFIX...: unpacked programs need to be told where their libraries are.
wrap_debian() {
  local program libraries=lib/$HOSTTYPE-linux-gnu
  for program; do
    wrap "${program##*/}" "$program" "LD_LIBRARY_PATH=$prefix/usr/$libraries:$prefix/$libraries"
  done
}

# link_jars DIRECTORY NAME...: gathers a class path from $prefix and from the system.
link_jars() {
  local directory=$tools/jars/$1 name jar
  mkdir -p "$directory"
  for name in "${@:2}"; do
    jar=$prefix/usr/share/java/$name.jar
    [[ -e $jar ]] || jar=/usr/share/java/$name.jar
    [[ -e $jar ]] || die "found no $name.jar"
    [[ $jar -ef $directory/$name.jar ]] || ln -sfn "$jar" "$directory/$name.jar"
  done
}
