//! A user and password that are given beside a backend's URL.

use std::fmt;
use std::path::PathBuf;

/// Who logs in to a backend. Each part may be left to the URL.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    /// The user's name.
    pub user: Option<String>,
    /// The password.
    pub password: Option<String>,
    /// A file whose text is used in place of `password`. It is read again at each login.
    pub password_file: Option<PathBuf>,
}

impl Credentials {
    /// These credentials, with what they leave out taken from `other`. A password and a password file count
    /// as one part, so that a file in the URL does not outrank a password given here.
    pub fn or(&self, other: Self) -> Self {
        let user = self.user.clone().or(other.user);
        if self.password.is_some() || self.password_file.is_some() {
            Self { user, ..self.clone() }
        } else {
            Self { user, ..other }
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
