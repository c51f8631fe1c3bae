//! The flags that name the operator's claim API, for every command that can talk to it.

use clap::ValueHint::FilePath;

use super::claim::variable;
use crate::client::{Remote, RemoteConfig};
use crate::lock::{Error, Result};

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The operator's URL
    #[arg(long, value_name = "URL", env = "DLOCK_SERVER")]
    server: Option<String>,
    /// A ServiceAccount token with the audience "dlock"
    #[arg(long, value_name = "FILE", env = "DLOCK_TOKEN_FILE", value_hint = FilePath)]
    token_file: Option<String>,
    /// The certificates to trust [default: the system's]
    #[arg(long, value_name = "FILE", env = "DLOCK_CA_FILE", value_hint = FilePath)]
    ca_file: Option<String>,
}

impl ServerArgs {
    /// The URL as it was given, unless it is blank.
    pub fn url(&self) -> Option<&str> {
        unless_blank(&self.server)
    }

    /// Whether the URL comes from the flag, and not from the variable.
    pub fn is_typed(&self) -> bool {
        self.url().is_some() && self.url() != variable("DLOCK_SERVER").as_deref()
    }

    /// A client for the operator at `url`. It reads the files, and does not connect.
    pub fn remote(&self, url: &str) -> Result<Remote> {
        let token_file = unless_blank(&self.token_file)
            .ok_or_else(|| Error::Invalid("--server needs --token-file".into()))?;
        Remote::new(RemoteConfig {
            server: url.to_owned(),
            token_file: token_file.into(),
            ca_file: unless_blank(&self.ca_file).map(Into::into),
        })
    }
}

fn unless_blank(value: &Option<String>) -> Option<&str> {
    value.as_deref().map(str::trim).filter(|value| !value.is_empty())
}
