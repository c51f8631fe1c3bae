//! Beside `LockTable` and ShedLock. Neither Java client runs here: a second connection follows
//! their protocols, with times from its own clock.

use std::any::Any;
use std::path::Path;
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use jiff::tz::Offset;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::database::{Database, is_postgres};
use crate::site::{LEASE, PATIENCE, Program, ROUNDS, Site, increment};
use crate::support::{Kind, eventually, try_sql, unique};

/// Repeats a statement that lost a race: these databases default to serializable transactions.
async fn sql(url: &str, script: &str) -> usize {
    loop {
        match try_sql(url, script).await {
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("40001") => {}
            result => return result.unwrap_or_else(|error| panic!("{script}: {error}")),
        }
    }
}

#[derive(Clone)]
struct Table {
    url: String,
    table: &'static str,
    /// The name, when it was taken, and when it expires.
    columns: [&'static str; 3],
    /// Hours east of Greenwich, or none for columns that keep a zone.
    zone: Option<i8>,
}

impl Table {
    fn is_shedlock(&self) -> bool {
        self.columns[0] == "name"
    }

    fn time(&self, after: Duration) -> String {
        let wall = Offset::constant(self.zone.unwrap_or(0)).to_datetime(Timestamp::now() + after);
        let zone = if self.zone.is_none() { "+00" } else { "" };
        format!("'{}{zone}'", wall.strftime("%Y-%m-%d %H:%M:%S%.3f"))
    }

    fn text(&self, text: &str) -> String {
        let prefix = if self.url.starts_with("postgres") { "E" } else { "" };
        format!("{prefix}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
    }

    async fn take(&self, name: &str) {
        let (Self { url, table, columns: [key, since, until], .. }, name) = (self, self.text(name));
        loop {
            let (now, end) = (self.time(Duration::ZERO), self.time(LEASE));
            let (column, value, owner) = match self.is_shedlock() {
                true => ("locked_by", "'java-1'".to_owned(), ", locked_by = 'java-1'"),
                false => ("id", rand::random_range(1..i32::MAX).to_string(), ""),
            };
            let insert = format!(
                "INSERT INTO {table} ({key}, {since}, {until}, {column}) \
                 VALUES ({name}, {now}, {end}, {value})"
            );
            let update = format!(
                "UPDATE {table} SET {since} = {now}, {until} = {end}{owner} \
                 WHERE {key} = {name} AND {until} <= {now}"
            );
            let if_updated = match url.starts_with("postgres") {
                true => " RETURNING 1",
                false => "; SELECT 1 FROM DUAL WHERE ROW_COUNT() > 0",
            };
            if try_sql(url, &insert).await.is_ok() || sql(url, &(update + if_updated)).await > 0 {
                return;
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn end(&self, name: &str, after: Duration) {
        let Self { url, table, columns: [key, _, until], .. } = self;
        let (name, end) = (self.text(name), self.time(after));
        sql(url, &format!("UPDATE {table} SET {until} = {end} WHERE {key} = {name}")).await;
    }
}

impl Program for Table {
    type Holder = AbortOnDropHandle<()>;

    async fn count(&self, name: &str, counter: &Path) {
        for _ in 0..ROUNDS {
            self.take(name).await;
            increment(counter).await;
            self.remove(name).await;
            sleep(Duration::from_millis(30)).await;
        }
    }

    async fn hold(&self, name: &str) -> Self::Holder {
        self.take(name).await;
        let (table, name) = (self.clone(), name.to_owned());
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                sleep(Duration::from_millis(500)).await;
                table.end(&name, LEASE).await;
            }
        }))
    }

    async fn remove(&self, name: &str) {
        if self.is_shedlock() {
            return self.end(name, Duration::ZERO).await;
        }
        sql(&self.url, &format!("DELETE FROM {} WHERE tag = {}", self.table, self.text(name)))
            .await;
    }
}

async fn shedlock_in_utc(kind: Kind) -> (Database, Table) {
    let database = Database::create(kind).await;
    let create = "CREATE TABLE shedlock (name varchar(64) PRIMARY KEY, \
        lock_until timestamp(3) NOT NULL, locked_at timestamp(3) NOT NULL, \
        locked_by varchar(255) NOT NULL)";
    database.sql(create).await;
    let columns = ["name", "locked_at", "lock_until"];
    let theirs = Table { url: database.direct_url(), table: "shedlock", columns, zone: Some(0) };
    (database, theirs)
}

/// Callers that come together share statements. Each must still get its own row and its own answer.
async fn serves_many_at_once(site: &Site, theirs: &Table) {
    let Table { url, table, columns: [key, _, until], .. } = theirs;
    let names: Vec<_> = (0..40).map(|index| format!("many '{index}' \\é")).collect();
    let busy = [7, 23];
    for index in busy {
        theirs.take(&names[index]).await;
        theirs.end(&names[index], Duration::from_secs(600)).await;
    }
    let held_rows = async || {
        let soon = theirs.time(Duration::from_secs(2));
        sql(url, &format!("SELECT 1 FROM {table} WHERE {key} LIKE 'many%' AND {until} > {soon}"))
            .await
    };
    // ShedLock's rows are inserted in the first round, and taken over in the second.
    for _ in 0..2 {
        let tries = names.iter().map(async |name| site.client.lock(name).try_acquire().await);
        let tried = join_all(tries).await;
        for (index, tried) in tried.iter().enumerate() {
            let is_busy = matches!(tried, Err(dlock::Error::NotAcquired(_)));
            assert_eq!(
                (is_busy, tried.is_err()),
                (busy.contains(&index), is_busy),
                "caller {index}"
            );
        }
        assert_eq!(held_rows().await, names.len());
        join_all(tried.into_iter().flatten().map(async |guard| guard.release().await.unwrap()))
            .await;
        assert_eq!(held_rows().await, busy.len());
    }
}

async fn shedlock(kind: Kind) {
    let (database, theirs) = shedlock_in_utc(kind).await;
    let zoneless = Site::new(&database.url, "ShedLock", None).await;
    let refusal = zoneless.client.lock(&unique("any")).try_acquire().await.unwrap_err();
    assert!(refusal.to_string().contains("without a time zone"), "{refusal}");
    let site = Site::new(&database.url, "ShedLock", Some("?zone=UTC")).await;
    site.shares_locks_with(&theirs).await;
    serves_many_at_once(&site, &theirs).await;

    // Their minimum hold is a release that leaves `lock_until` ahead.
    theirs.take("nightly").await;
    theirs.end("nightly", Duration::from_secs(600)).await;
    let refusal = site.client.lock("nightly").try_acquire().await.unwrap_err().to_string();
    assert!(refusal.contains("held by ShedLock (java-1)"), "{refusal}");
    site.client.lock("hourly").try_acquire().await.unwrap().release().await.unwrap();
    assert_eq!(database.sql("SELECT 1 FROM shedlock WHERE name = 'hourly'").await, 1);
    let refusal = site.client.lock(&"x".repeat(65)).try_acquire().await.unwrap_err().to_string();
    assert!(refusal.contains("64 characters"), "{refusal}");
    database.remove().await;
}

async fn lock_table(kind: Kind) {
    let database = Database::create(kind).await;
    let url = database.direct_url();
    let (theirs, setting, columns) = if is_postgres(kind) {
        let columns = ["tag", "create_at", "expire_at"];
        let definition = "id bigint PRIMARY KEY, tag text NOT NULL UNIQUE, \
            create_at timestamptz NOT NULL, expire_at timestamptz NOT NULL";
        (Table { url, table: "\"lock\"", columns, zone: None }, None, definition)
    } else {
        let columns = ["tag", "createAt", "expireAt"];
        let definition = "id bigint unsigned AUTO_INCREMENT PRIMARY KEY, \
            tag varchar(255) NOT NULL UNIQUE, createAt datetime NOT NULL, expireAt datetime NOT NULL";
        let theirs = Table { url, table: "`lock`", columns, zone: Some(8) };
        (theirs, Some("lock?zone=+08:00"), definition)
    };
    database.sql(&format!("CREATE TABLE {} ({columns})", theirs.table)).await;
    let site = Site::new(&database.url, "LockTable", setting).await;
    site.shares_locks_with(&theirs).await;
    serves_many_at_once(&site, &theirs).await;
    database.remove().await;
}

#[tokio::test]
async fn shares_locks_with_shedlock() {
    join_all([Kind::Postgres, Kind::Mysql].map(shedlock)).await;
}

#[tokio::test]
async fn a_shedlock_that_writes_utc_keeps_its_locks_when_the_jvms_zone_is_given() {
    for kind in [Kind::Postgres, Kind::Mysql, Kind::Mariadb] {
        let (database, theirs) = shedlock_in_utc(kind).await;
        theirs.take("nightly").await;
        theirs.end("nightly", Duration::from_secs(600)).await;
        let client = async |zone| Site::new(&database.url, "ShedLock", Some(zone)).await.client;

        let east = client("?zone=+08:00").await;
        let refusal = east.lock("nightly").try_acquire().await.unwrap_err().to_string();
        assert!(refusal.contains("held by ShedLock (java-1)"), "{kind:?}: {refusal}");
        let west = client("?zone=-05:00").await;
        let refusal = west.lock("another").try_acquire().await.unwrap_err().to_string();
        assert!(refusal.contains("forceUtcTimeZone"), "{kind:?}: {refusal}");
        assert_eq!(database.sql("SELECT 1 FROM shedlock").await, 1);

        // A ShedLock that does write the given zone hands its lock over at once.
        let theirs = Table { zone: Some(8), ..theirs };
        theirs.take("local").await;
        theirs.remove("local").await;
        east.lock("local").acquire_within(PATIENCE).await.unwrap().release().await.unwrap();
        database.remove().await;
    }
}

/// Keeps the row "stuck" locked until the result is dropped.
async fn lock_row(Table { url, table, columns: [key, ..], .. }: &Table) -> Box<dyn Any> {
    let script = format!("BEGIN; SELECT 1 FROM {table} WHERE {key} = 'stuck' FOR UPDATE");
    let script = sqlx::raw_sql(AssertSqlSafe(script));
    if url.starts_with("postgres") {
        let mut connection = PgConnection::connect(url).await.unwrap();
        script.execute(&mut connection).await.unwrap();
        return Box::new(connection);
    }
    let mut connection = MySqlConnection::connect(url).await.unwrap();
    script.execute(&mut connection).await.unwrap();
    Box::new(connection)
}

async fn works_beside_a_locked_row(kind: Kind, compatibility: &str) {
    let (database, mut theirs) = shedlock_in_utc(kind).await;
    if compatibility == "LockTable" {
        let create = "CREATE TABLE few (id serial PRIMARY KEY, tag varchar(64) UNIQUE, \
            create_at timestamp(3) NULL, expire_at timestamp(3) NULL)";
        database.sql(create).await;
        theirs = Table { table: "few", columns: ["tag", "create_at", "expire_at"], ..theirs };
    }
    let table = format!("{}?zone=UTC", theirs.table);
    let client = Site::new(&database.url, compatibility, Some(&table)).await.client;
    theirs.take("stuck").await;
    theirs.end("stuck", Duration::ZERO).await;
    let names: Vec<_> = (0..20).map(|index| format!("other-{index}")).collect();
    let cycle =
        async |name: &str| client.lock(name).acquire_within(PATIENCE).await?.release().await;
    let others = || try_join_all(names.iter().map(|name| cycle(name)));
    others().await.unwrap();

    let transaction = lock_row(&theirs).await;
    // A statement that waits for the row takes the server's whole time-out, in every try. A slow
    // machine does not. The row is first in the others' batch, and then only in their table.
    let never_waits = async || {
        let both = async { others().await.and(others().await).unwrap() };
        let started = Instant::now();
        tokio::select! {
            biased;
            Ok(()) = cycle("stuck") => panic!("the locked row was taken"),
            _ = both => started.elapsed() < Duration::from_secs(2),
        }
    };
    eventually(&format!("{kind:?}, {compatibility}: no wait for the row"), PATIENCE, never_waits)
        .await;
    drop(transaction);
    database.remove().await;
}

#[tokio::test]
async fn a_row_that_another_transaction_has_locked_holds_up_no_other_lock() {
    for kind in [Kind::Postgres, Kind::Mysql, Kind::Mariadb] {
        works_beside_a_locked_row(kind, "ShedLock").await;
    }
    // On MySQL a LockTable's calls are not batched.
    works_beside_a_locked_row(Kind::Postgres, "LockTable").await;
}

#[tokio::test]
async fn a_name_that_the_column_would_change_is_refused() {
    let (database, _) = shedlock_in_utc(Kind::Postgres).await;
    database.sql("ALTER TABLE shedlock ALTER name TYPE char(64)").await;
    let client = Site::new(&database.url, "ShedLock", Some("?zone=UTC")).await.client;
    let cycle = async |name| client.lock(name).try_acquire().await?.release().await;
    try_join_all(["one", "and another"].map(cycle)).await.unwrap();
    let refusal = cycle("one ").await.unwrap_err().to_string();
    assert!(refusal.contains("ends with a space"), "{refusal}");
    database.remove().await;
}

#[tokio::test]
async fn shares_locks_with_a_lock_table() {
    join_all([Kind::Postgres, Kind::Mysql].map(lock_table)).await;
}

#[tokio::test]
async fn a_table_is_used_as_it_is_made_or_refused_with_the_cause() {
    for kind in [Kind::Pgbouncer, Kind::Mysql, Kind::Mariadb] {
        let database = Database::create(kind).await;
        let odd = if is_postgres(kind) { "\"it's; Odd\"" } else { "`it's; Odd`" };
        let times = "create_at timestamp NULL, expire_at timestamp NULL";
        let tables = [
            format!("{odd} (id varchar(36) PRIMARY KEY, tag varchar(99) UNIQUE, {times})"),
            format!("loose (tag varchar(99), {times})"),
            "numbers (tag varchar(99) UNIQUE, create_at bigint, expire_at bigint)".to_owned(),
        ];
        database.sql(&tables.map(|table| format!("CREATE TABLE {table};")).concat()).await;
        for (table, cause) in [
            ("it's; Odd", "without a time zone"),
            ("it's; Odd?zone=Atlantis/Port", "does not know"),
            ("loose?zone=UTC", "no unique index on tag"),
            ("numbers", "of type bigint"),
            ("absent", "exist"),
        ] {
            let site = Site::new(&database.url, "LockTable", Some(table)).await;
            let refusal = site.client.lock(&unique("any")).try_acquire().await.unwrap_err();
            assert!(refusal.to_string().contains(cause), "{kind:?}, {table}: {refusal}");
        }

        let columns = ["tag", "create_at", "expire_at"];
        let theirs = Table { url: database.direct_url(), table: odd, columns, zone: Some(8) };
        theirs.take("theirs").await;
        theirs.end("theirs", Duration::from_secs(600)).await;
        let named = is_postgres(kind).then_some(("Asia/Shanghai", "held by LockTable"));
        let offsets = [("+08:00", "held by LockTable"), ("UTC", "minutes from now")];
        for (zone, cause) in offsets.into_iter().chain(named) {
            let table = format!("it's; Odd?zone={zone}");
            let client = Site::new(&database.url, "LockTable", Some(&table)).await.client;
            let refusal = client.lock("theirs").try_acquire().await.unwrap_err();
            assert!(refusal.to_string().contains(cause), "{kind:?}, {zone}: {refusal}");
            let cycle = async |name| client.lock(name).try_acquire().await?.release().await;
            try_join_all(["ours", "also ours"].map(cycle)).await.unwrap();
        }
        assert_eq!(database.sql(&format!("SELECT 1 FROM {odd}")).await, 1);
        database.remove().await;
    }
}
