//! The settings that every injection uses.

/// Parses the arguments of `dlock run` or `dlock sidecar`, and returns the lock's name or an error.
pub type UsageCheck = fn(&[String]) -> Result<String, String>;

/// All that a mutation depends on, besides the pod.
pub struct InjectionSettings {
    pub image: String,
    pub pull_policy: String,
    pub server_url: String,
    pub usage_check: Option<UsageCheck>,
}
