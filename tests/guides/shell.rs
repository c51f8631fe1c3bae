//! The reader's shell, with `dlock` on its path and a kubeconfig for one namespace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use kube::config::Kubeconfig;
use serde_json::json;
use tempfile::TempDir;

use crate::support::env::repository_path;
use crate::support::{Namespace, Process, env, eventually, sql, unique};
use crate::tools::output;
use crate::{DLOCK, TIMEOUT};

/// How the guides write the URL of the reader's database.
pub const DATABASE_URL: &str = "postgres://dlock:PASSWORD@db/locks";

pub struct Shell {
    home: TempDir,
}

impl Shell {
    pub fn new(kubeconfig: &Path, namespace: &Namespace) -> Self {
        let shell = Self { home: TempDir::with_prefix("dlock-shell-").unwrap() };
        let mut kubeconfig = json!(Kubeconfig::read_from(kubeconfig).unwrap());
        kubeconfig["contexts"][0]["context"]["namespace"] = json!(namespace.name());
        shell.write("kubeconfig", &kubeconfig.to_string());
        symlink(repository_path("charts"), shell.home.path().join("charts")).unwrap();
        shell
    }

    /// Saves a file in the working directory.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.home.path().join(name), text).unwrap();
    }

    /// The script's standard output. It must succeed.
    pub async fn run(&self, script: &str) -> String {
        let outcome = output(&mut self.command(script).into()).await;
        outcome.unwrap_or_else(|error| panic!("{script} failed:\n{error}"))
    }

    /// Repeats the script until one line of its output has all of `words`.
    pub async fn wait_for_line(&self, script: &str, words: &[&str]) -> String {
        eventually(&format!("{words:?} from {script}"), TIMEOUT, async || {
            let text = output(&mut self.command(script).into()).await?;
            let found = text.lines().any(|line| words.iter().all(|word| line.contains(word)));
            if found { Ok(text) } else { Err(text) }
        })
        .await
    }

    pub fn start(&self, script: &str) -> Process {
        Process::spawn(script, self.command(script))
    }

    fn command(&self, script: &str) -> Command {
        let built = Path::new(DLOCK).parent().unwrap().display();
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.home).env_clear();
        command.env("PATH", format!("{built}:{}", std::env::var("PATH").unwrap()));
        command.env("HOME", self.home.path());
        command.env("KUBECONFIG", self.home.path().join("kubeconfig"));
        command
    }
}

/// The URL of a new, empty database on the shared PostgreSQL server.
pub async fn new_database() -> String {
    let (url, name) = (env::postgres_url(), unique("guide").replace('-', "_"));
    sql(&url, &format!("CREATE DATABASE {name}")).await;
    let mut url = reqwest::Url::parse(&url).unwrap();
    url.set_path(&name);
    url.into()
}
