/// A name that no other test or run uses. It is a valid DNS label if `prefix` is.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:010x}", rand::random::<u64>() >> 24)
}
