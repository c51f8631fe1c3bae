//! The statements on rows of another program's table.

use std::time::Duration;

use itertools::Itertools;

use super::flavor::Flavor;
use super::layout::{TableLayout, TimeColumn};
use super::setting::Zone;
use crate::store::ForeignHolder;

/// Added to each expiry, because the column or the other program's clock may round to whole
/// seconds.
const ROUNDING: Duration = Duration::from_secs(1);
/// How far ahead of the server's clock the other program's may be.
const CLOCK_SKEW: Duration = Duration::from_secs(60);
/// A row whose time is ahead by an amount in this range shows that the zone is wrong. The end of
/// summer time explains up to an hour, and no two zones differ by more than the upper bound.
const AHEAD_BY_A_ZONE: [Duration; 2] = [Duration::from_mins(75), Duration::from_hours(27)];

/// A lock's name, and the owner value with which dlock holds it.
#[derive(Clone)]
pub struct ForeignLock {
    pub name: String,
    pub owner_value: String,
}

impl ForeignLock {
    pub fn new(name: &str, owner_value: &str) -> Self {
        Self { name: name.to_owned(), owner_value: owner_value.to_owned() }
    }

    /// dlock generates the owner value, so it needs no escaping.
    fn owner_literal(&self) -> String {
        format!("'{}'", self.owner_value)
    }
}

pub struct Statements<'a> {
    pub flavor: &'a Flavor,
    pub layout: &'a TableLayout,
    pub locks: &'a [ForeignLock],
}

impl Statements<'_> {
    pub fn insert(&self, ttl: Duration) -> String {
        let TableLayout { table, name, id, .. } = self.layout;
        let (mut columns, times): (Vec<_>, Vec<_>) = self.times(ttl).into_iter().unzip();
        columns.extend([self.owner_column(), name]);
        columns.extend(id.iter().map(|(column, _)| column));
        let values = |lock: &ForeignLock| {
            let mut values = times.clone();
            values.extend([lock.owner_literal(), self.flavor.text(&lock.name)]);
            values.extend(id.iter().map(|(_, id)| id.draw()));
            values.join(", ")
        };
        format!(
            "INSERT INTO {table} ({}) VALUES ({}) {};",
            columns.iter().join(", "),
            self.locks.iter().map(values).join("), ("),
            self.flavor.unless_present(name),
        )
    }

    pub fn take_expired(&self, ttl: Duration) -> String {
        let (mut values, owner) = (self.times(ttl), self.owner_column());
        // The ELSE is never reached. It gives the literals the column's type.
        let owners = self.by_name(|_, lock| lock.owner_literal());
        values.push((owner, format!("CASE {owners} ELSE {owner} END")));
        let values = values.iter().map(|(column, value)| format!("{column} = {value}")).join(", ");
        let (table, named, free) = (self.by_index(), self.is_named(), self.is_free());
        format!("UPDATE {table} SET {values} WHERE {named} AND {free};")
    }

    pub fn extend(&self, ttl: Duration) -> String {
        let until = &self.layout.until.column;
        self.end_at(&format!("GREATEST({until}, {})", self.expiry(ttl + ROUNDING)))
    }

    pub fn release(&self, after: Duration) -> String {
        // A ShedLock row must not be deleted: ShedLock remembers which rows exist, and never
        // inserts one again.
        if after.is_zero() && self.layout.owner.is_none() {
            return format!("DELETE FROM {} WHERE {};", self.layout.table, self.is_ours());
        }
        self.end_at(&self.expiry(after))
    }

    /// Selects whether the row has expired, its owner value, and its age in milliseconds.
    pub fn select(&self) -> String {
        let TableLayout { table, since, owner, .. } = self.layout;
        format!(
            "SELECT COALESCE({}, FALSE), {}, {} FROM {table} WHERE {};",
            self.is_free(),
            owner.clone().unwrap_or_else(|| self.flavor.to_the_second(&since.column)),
            self.flavor.milliseconds_between(&since.column, &self.now(since)),
            self.is_named(),
        )
    }

    /// Selects each row's index among the locks, and whether it is ours for at least `ttl` more.
    pub fn select_ours_for(&self, ttl: Duration) -> String {
        format!(
            "SELECT CASE {} END, COALESCE({} AND {} >= {}, FALSE) FROM {} WHERE {};",
            self.by_name(|index, _| index.to_string()),
            self.has_our_owner_value(),
            self.layout.until.column,
            self.expiry(ttl),
            self.layout.table,
            self.is_named(),
        )
    }

    /// A statement that makes its script fail at once if another transaction has locked one of the
    /// rows, so that one row cannot hold up the others.
    pub fn refuse_to_wait(&self) -> String {
        match self.flavor {
            Flavor::Postgres(_) => "SET LOCAL lock_timeout = '20ms';".to_owned(),
            Flavor::MySql => format!(
                "SELECT max({}) FROM {} WHERE {} FOR UPDATE NOWAIT;",
                self.layout.until.column,
                self.by_index(),
                self.is_named()
            ),
        }
    }

    /// Selects the age in milliseconds of any row that ShedLock took in what seems the future.
    pub fn select_any_ahead(&self) -> Option<String> {
        let TableLayout { table, since, .. } = self.layout;
        let [from, to] = AHEAD_BY_A_ZONE.map(|by| self.flavor.time(since.zone.as_ref(), by));
        Some(format!(
            "SELECT {} FROM {table} WHERE {} AND {} BETWEEN {from} AND {to} LIMIT 1;",
            self.flavor.milliseconds_between(&since.column, &self.now(since)),
            self.is_shedlocks()?,
            since.column,
        ))
    }

    fn end_at(&self, time: &str) -> String {
        let TableLayout { since: TimeColumn { column: since, .. }, until, .. } = self.layout;
        let table = self.by_index();
        // Assigning `since` to itself stops ON UPDATE CURRENT_TIMESTAMP from changing it.
        format!(
            "UPDATE {table} SET {} = {time}, {since} = {since} WHERE {} AND NOT ({});",
            until.column,
            self.is_ours(),
            self.is_expired(),
        )
    }

    /// The table, for a statement that locks the named rows. Given many names and a small table,
    /// MySQL would otherwise scan it, and so wait for other locks' rows and lock them.
    fn by_index(&self) -> String {
        let TableLayout { table, index, .. } = self.layout;
        match matches!(self.flavor, Flavor::MySql) && self.locks.len() > 1 {
            true => format!("{table} FORCE INDEX ({index})"),
            false => table.clone(),
        }
    }

    /// The times that taking a lock sets, by their columns.
    fn times(&self, ttl: Duration) -> Vec<(&String, String)> {
        let TableLayout { since, until, owner, .. } = self.layout;
        let mut times = vec![(&until.column, self.expiry(ttl + ROUNDING))];
        times.extend(owner.iter().map(|_| (&since.column, self.now(since))));
        times
    }

    /// The column that holds dlock's owner value.
    fn owner_column(&self) -> &String {
        self.layout.owner.as_ref().unwrap_or(&self.layout.since.column)
    }

    /// The inside of a CASE that gives `value` for each lock's row. If two names are equal by the
    /// column's collation, the first one counts.
    fn by_name(&self, value: impl Fn(usize, &ForeignLock) -> String) -> String {
        let case = |(index, lock): (usize, &ForeignLock)| {
            format!("WHEN {} THEN {}", self.flavor.text(&lock.name), value(index, lock))
        };
        format!("{} {}", self.layout.name, self.locks.iter().enumerate().map(case).join(" "))
    }

    /// An expression for the expiry `after` from now. It is the later of two calculations, so that
    /// the lock does not expire early if the zone's clocks go forward or back meanwhile.
    fn expiry(&self, after: Duration) -> String {
        let until = &self.layout.until;
        let then = self.flavor.time(until.zone.as_ref(), after);
        format!("GREATEST({then}, {} + {})", self.now(until), self.flavor.interval(after))
    }

    fn now(&self, time: &TimeColumn) -> String {
        self.flavor.time(time.zone.as_ref(), Duration::ZERO)
    }

    fn is_named(&self) -> String {
        let mut names = self.locks.iter().map(|lock| self.flavor.text(&lock.name));
        format!("{} IN ({})", self.layout.name, names.join(", "))
    }

    fn has_our_owner_value(&self) -> String {
        let column = self.owner_column();
        format!(
            "CASE {} END",
            self.by_name(|_, lock| format!("{column} = {}", lock.owner_literal()))
        )
    }

    fn is_ours(&self) -> String {
        format!("{} AND {}", self.is_named(), self.has_our_owner_value())
    }

    /// The condition that ShedLock, and not dlock, wrote the row. `None` unless the table is
    /// ShedLock's.
    fn is_shedlocks(&self) -> Option<String> {
        let any_owner_value = ForeignHolder::owner_value_of(0).replace('0', "_");
        Some(format!(
            "RTRIM(COALESCE({}, '')) NOT LIKE '{any_owner_value}'",
            self.layout.owner.as_ref()?
        ))
    }

    /// The condition that the row may be taken. Several of ShedLock's settings write UTC whatever
    /// the JVM's zone is. So a row of ShedLock's that is still held when read as UTC counts as
    /// held, whichever zone was configured.
    fn is_free(&self) -> String {
        let (TableLayout { since, until, .. }, expired) = (self.layout, self.is_expired());
        let Some(is_theirs) = self.is_shedlocks().filter(|_| until.zone.is_some()) else {
            return expired;
        };
        let [now, soon] =
            [Duration::ZERO, CLOCK_SKEW].map(|after| self.flavor.time(Some(&Zone::utc()), after));
        let (since, until) = (&since.column, &until.column);
        format!(
            "{expired} AND NOT ({is_theirs} AND {until} > {now} \
               AND COALESCE({since} <= {soon}, FALSE))"
        )
    }

    fn is_expired(&self) -> String {
        format!("{} <= {}", self.layout.until.column, self.now(&self.layout.until))
    }
}
