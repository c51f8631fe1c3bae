# shellcheck shell=bash
# What the scripts that package dlock share. They set `scripts` first.

crate_version() {
  sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "${scripts:?}/../Cargo.toml"
}

# pack DIRECTORY NAME...: prints a tar archive that has no times or owners, and so is repeatable.
pack() {
  tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=go=u-w --directory "$@"
}
