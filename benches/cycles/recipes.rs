//! Ways to take a lock and release it at once. Every lease is 15 seconds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use dlock::Client;
use dlock::store::Config;
use parking_lot::Mutex;
use sqlx::{Connection, MySql, Postgres};
use zookeeper_client::{Acls, CreateMode, LockOptions, LockPrefix};

/// The shortest sleep that Tokio has, which gives a polling peer its shortest waits.
const POLL: Duration = Duration::from_millis(1);

#[async_trait]
pub trait Recipe: Send + Sync {
    /// Acquires and releases, and says when it was granted.
    async fn cycle(&self, key: &str) -> Instant;
}

pub async fn connect(recipe: &str, url: &str) -> Arc<dyn Recipe> {
    let direct = async |shape| Arc::new(Dlock(Client::connect(url).await.unwrap(), shape));
    if let Some((kind, table)) =
        recipe.strip_prefix("dlock-compat:").and_then(|r| r.split_once(':'))
    {
        let table = Some(table.to_owned()).filter(|table| !table.is_empty());
        let config =
            Config { compatibility: kind.parse().ok(), table, ..Config::new(url.parse().unwrap()) };
        let client = Client::new(dlock::engine::connect(&config).await.unwrap());
        return Arc::new(Dlock(client, |lock| lock));
    }
    match recipe {
        "dlock-dropping" => Arc::new(Dropping(Client::connect(url).await.unwrap())),
        "dlock" => direct(|lock| lock).await,
        "dlock-semaphore" => direct(|lock| lock.permits(4)).await,
        "dlock-shared" => direct(|lock| lock.shared()).await,
        "dlock-api" => Arc::new(Tags(Client::from_env().await.unwrap(), url.to_owned())),
        "set-nx" => Arc::new(SetNx::connect(url).await),
        "postgres-table" => Arc::new(LockTable::<Postgres>::connect(url).await),
        "mysql-table" => Arc::new(LockTable::<MySql>::connect(url).await),
        "postgres-advisory" => Arc::new(Advisory::<Postgres>(Pool::new(url))),
        "mysql-advisory" => Arc::new(Advisory::<MySql>(Pool::new(url))),
        "zookeeper-client" => {
            let (hosts, _) = url.trim_start_matches("zk://").split_once('/').unwrap();
            let connector =
                zookeeper_client::Client::connector().with_session_timeout(Duration::from_secs(15));
            Arc::new(connector.connect(hosts).await.unwrap())
        }
        _ => panic!("there is no recipe {recipe}"),
    }
}

struct Dlock(Client, fn(dlock::Lock) -> dlock::Lock);

#[async_trait]
impl Recipe for Dlock {
    async fn cycle(&self, key: &str) -> Instant {
        cycle(self.1(self.0.lock(key))).await
    }
}

/// Releases by dropping the guard, which does not wait for the answer.
struct Dropping(Client);

#[async_trait]
impl Recipe for Dropping {
    async fn cycle(&self, key: &str) -> Instant {
        let _guard = self.0.lock(key).acquire().await.unwrap();
        Instant::now()
    }
}

/// Keys as tags of one lock, which is how a program has many through the operator.
struct Tags(Client, String);

#[async_trait]
impl Recipe for Tags {
    async fn cycle(&self, key: &str) -> Instant {
        cycle(self.0.lock(&self.1).tag(key)).await
    }
}

async fn cycle(lock: dlock::Lock) -> Instant {
    let guard = lock.acquire().await.unwrap();
    let granted = Instant::now();
    guard.release().await.unwrap();
    granted
}

struct SetNx {
    connection: redis::aio::MultiplexedConnection,
    release: redis::Script,
}

impl SetNx {
    async fn connect(url: &str) -> Self {
        let connection =
            redis::Client::open(url).unwrap().get_multiplexed_async_connection().await.unwrap();
        let release =
            "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";
        Self { connection, release: redis::Script::new(release) }
    }
}

#[async_trait]
impl Recipe for SetNx {
    async fn cycle(&self, key: &str) -> Instant {
        let (mut connection, owner) = (self.connection.clone(), rand::random::<u64>());
        let mut set = redis::cmd("SET");
        set.arg(key).arg(owner).arg("NX").arg("PX").arg(15_000);
        while !set.query_async::<bool>(&mut connection).await.unwrap() {
            tokio::time::sleep(POLL).await;
        }
        let granted = Instant::now();
        self.release.key(key).arg(owner).invoke_async::<()>(&mut connection).await.unwrap();
        granted
    }
}

/// A connection for every client, so that the peer's commits are grouped as well as they can be.
/// sqlx's own pool would cost it a third round trip, to ping each connection that it gets back.
struct Pool<Db: sqlx::Database> {
    url: String,
    idle: Mutex<Vec<Db::Connection>>,
}

impl<Db: sqlx::Database> Pool<Db> {
    fn new(url: &str) -> Self {
        Self { url: url.to_owned(), idle: Mutex::default() }
    }

    async fn take(&self) -> Db::Connection {
        let idle = self.idle.lock().pop();
        match idle {
            Some(connection) => connection,
            None => Db::Connection::connect(&self.url).await.unwrap(),
        }
    }

    fn give_back(&self, connection: Db::Connection) {
        self.idle.lock().push(connection);
    }
}

struct LockTable<Db: sqlx::Database>(Pool<Db>);
struct Advisory<Db: sqlx::Database>(Pool<Db>);

macro_rules! sql_recipes {
    ($db:ty, insert: $insert:literal, delete: $delete:literal, lock: $lock:literal, unlock: $unlock:literal) => {
        impl LockTable<$db> {
            async fn connect(url: &str) -> Self {
                let pool = Pool::<$db>::new(url);
                let create = "CREATE TABLE IF NOT EXISTS bench_lock (tag VARCHAR(200) PRIMARY KEY, expire_at TIMESTAMP)";
                sqlx::query::<$db>(create).execute(&mut pool.take().await).await.unwrap();
                Self(pool)
            }
        }

        #[async_trait]
        impl Recipe for LockTable<$db> {
            async fn cycle(&self, key: &str) -> Instant {
                let mut connection = self.0.take().await;
                let taken = |result: sqlx::Result<<$db as sqlx::Database>::QueryResult>| {
                    // Racing inserts can deadlock in MySQL, which counts as busy.
                    result.is_ok_and(|result| result.rows_affected() == 1)
                };
                while !taken(sqlx::query($insert).bind(key).execute(&mut connection).await) {
                    tokio::time::sleep(POLL).await;
                }
                let granted = Instant::now();
                while !taken(sqlx::query($delete).bind(key).execute(&mut connection).await) {}
                self.0.give_back(connection);
                granted
            }
        }

        #[async_trait]
        impl Recipe for Advisory<$db> {
            async fn cycle(&self, key: &str) -> Instant {
                let mut connection = self.0.take().await;
                sqlx::query($lock).bind(key).execute(&mut connection).await.unwrap();
                let granted = Instant::now();
                sqlx::query($unlock).bind(key).execute(&mut connection).await.unwrap();
                self.0.give_back(connection);
                granted
            }
        }
    };
}

sql_recipes!(
    Postgres,
    insert: "INSERT INTO bench_lock VALUES ($1, now() + interval '15 seconds') ON CONFLICT DO NOTHING",
    delete: "DELETE FROM bench_lock WHERE tag = $1",
    lock: "SELECT pg_advisory_lock(hashtextextended($1, 0))",
    unlock: "SELECT pg_advisory_unlock(hashtextextended($1, 0))"
);
sql_recipes!(
    MySql,
    insert: "INSERT IGNORE INTO bench_lock VALUES (?, NOW() + INTERVAL 15 SECOND)",
    delete: "DELETE FROM bench_lock WHERE tag = ?",
    lock: "SELECT GET_LOCK(?, 60)",
    unlock: "SELECT RELEASE_LOCK(?)"
);

#[async_trait]
impl Recipe for zookeeper_client::Client {
    async fn cycle(&self, key: &str) -> Instant {
        let parents = CreateMode::Container.with_acls(Acls::anyone_all());
        let options = LockOptions::new(Acls::anyone_all()).with_ancestor_options(parents).unwrap();
        let directory = format!("/peer/{key}");
        let lock = self
            .lock(LockPrefix::new_curator(&directory, "lock-").unwrap(), b"", options)
            .await
            .unwrap();
        let granted = Instant::now();
        // Its only release is this one, which does not wait for the answer.
        drop(lock);
        granted
    }
}
