//! The shared servers, as `target/services/env` describes them.

use std::path::{Path, PathBuf};

pub fn postgres_url() -> String {
    required("POSTGRES_URL")
}

pub fn pgbouncer_url() -> String {
    required("PGBOUNCER_URL")
}

pub fn mysql_url() -> String {
    required("MYSQL_URL")
}

pub fn mariadb_url() -> String {
    required("MARIADB_URL")
}

pub fn redis_url() -> String {
    required("REDIS_URL")
}

pub fn valkey_url() -> String {
    required("VALKEY_URL")
}

pub fn zookeeper_url() -> String {
    required("ZOOKEEPER_URL")
}

pub fn kubeconfig() -> PathBuf {
    // A developer's own KUBECONFIG may name a real cluster. Only the env file sets both.
    required("ETCD_URL");
    required("KUBECONFIG").into()
}

pub fn zookeeper_classpath() -> String {
    required("ZOOKEEPER_CLASSPATH")
}

pub fn curator_classpath() -> String {
    required("CURATOR_CLASSPATH")
}

/// The library to name in `LD_PRELOAD` to change a process's clock.
pub fn libfaketime() -> String {
    required("LIBFAKETIME")
}

/// Resolves a path from the root of the repository.
pub fn repository_path(relative: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// The `dlock` in `DLOCK_TEST_BINARY`, or else the one built beside this test or benchmark.
pub fn dlock_binary() -> PathBuf {
    let beside_this = || std::env::current_exe().unwrap().with_file_name("dlock");
    let built = || option_env!("CARGO_BIN_EXE_dlock").map_or_else(beside_this, PathBuf::from);
    std::env::var_os("DLOCK_TEST_BINARY").map_or_else(built, PathBuf::from)
}

fn required(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("{variable} is not set: run `make services-up`, then `source target/services/env`")
    })
}
