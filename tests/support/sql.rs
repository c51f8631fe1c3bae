//! SQL, as an administrator.

use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection};

/// Runs a script, and counts the rows that it selects.
pub async fn try_sql(url: &str, script: &str) -> sqlx::Result<usize> {
    let script = || sqlx::raw_sql(AssertSqlSafe(script.to_owned()));
    Ok(if url.starts_with("postgres") {
        PgConnection::connect(url).await?.fetch_all(script()).await?.len()
    } else {
        MySqlConnection::connect(url).await?.fetch_all(script()).await?.len()
    })
}

pub async fn sql(url: &str, script: &str) -> usize {
    try_sql(url, script).await.unwrap_or_else(|error| panic!("{script}: {error}"))
}
