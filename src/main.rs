//! The `dlock` binary.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    resolve_names_without_plugins();
    dlock::main()
}

/// The static binary is copied into other images. Their `nsswitch.conf` may name plug-ins, which
/// were built for another glibc and would crash this one.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn resolve_names_without_plugins() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are C strings, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
