//! Where the operator is, and how to authenticate to it.

use std::path::PathBuf;

/// How to reach the operator.
#[derive(Clone, Debug)]
pub struct RemoteConfig {
    /// The operator's URL, or several URLs with commas between them.
    pub server: String,
    /// A file with a ServiceAccount token for the audience `dlock`.
    pub token_file: PathBuf,
    /// A file with the certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
}
