use std::path::Path;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Standard output if kubectl succeeds, and standard error if not.
pub async fn run(kubeconfig: &Path, args: &[&str], stdin: &str) -> Result<String, String> {
    let mut child = Command::new("kubectl")
        .env("KUBECONFIG", kubeconfig)
        // The default cache is keyed by port, which another cluster may get later.
        .env("KUBECACHEDIR", kubeconfig.with_file_name("kubectl-cache"))
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("start kubectl");
    let mut pipe = child.stdin.take().expect("a piped stdin");
    // If kubectl stops reading, its own message says why.
    let feed = async move { pipe.write_all(stdin.as_bytes()).await };
    let (_, output) = tokio::join!(feed, child.wait_with_output());
    let output = output.expect("wait for kubectl");
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}
