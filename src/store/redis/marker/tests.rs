use super::*;
use crate::fuzz;
use crate::lock::Instant;
use crate::store::failover::FencingEvidence;
use crate::store::redis::survey::Survey;

/// One process, and the server whose marker it updates.
#[derive(Default)]
struct MarkerScenario {
    survey: Survey,
    remembered: Option<Marker>,
    timer: PauseTimer,
    now: Instant,
    looks: u32,
    has_converted: bool,
    evidence: FencingEvidence,
    is_asynchronous: bool,
}

impl MarkerScenario {
    fn prepared(max_lease: u64) -> Self {
        let mut scenario = Self::default();
        scenario.survey.server.run_id = "a".into();
        assert_eq!(scenario.look(Some(max_lease), true), None);
        scenario
    }

    /// Updates the marker, and returns the seconds of pause that are left.
    fn look(&mut self, wanted: Option<u64>, init: bool) -> Option<u64> {
        self.looks += 1;
        let view = MarkerInput {
            remembered: self.remembered.as_ref(),
            highest_version: 0,
            wanted_max_lease: wanted.map(Duration::from_secs),
            init,
            has_converted: self.has_converted,
            takes_locks: true,
            evidence: &self.evidence,
            is_synchronous: &|_| !self.is_asynchronous,
            new_id: &self.looks.to_string(),
            timer: &self.timer,
            now: self.now,
        };
        let marker = Marker::due(&self.survey, &view);
        self.survey.marker = Some(marker.clone());
        if marker.lineage.is_unfenced() {
            return Some(u64::MAX);
        }
        marker.next_change(&self.timer, self.now);
        let ends = marker.pause_ends(&self.timer, self.now);
        self.remembered = Some(marker);
        ends.map(|ends| (ends - self.now).as_secs())
    }

    fn pause_after(&mut self, seconds: u64) -> Option<u64> {
        self.now = self.now + Duration::from_secs(seconds);
        self.look(None, false)
    }

    fn promote(&mut self, run_id: &str) {
        let server = &mut self.survey.server;
        server.run_id = run_id.into();
        server.former_replication_id = Some(server.replication_id.clone());
        server.replication_id.push('+');
        server.has_replicated = Some(true);
    }
}

#[test]
fn init_ends_only_the_pause_of_first_use() {
    let mut scenario = MarkerScenario::default();
    assert_eq!(scenario.pause_after(0), Some(30));
    assert_eq!(scenario.look(None, true), None);
    scenario.survey.marker = None;
    assert_eq!(scenario.pause_after(0), Some(30));
    scenario.remembered = None;
    assert_eq!(scenario.look(None, true), Some(30));
}

#[test]
fn a_promotion_pauses_for_the_limit_and_a_restart_for_30_seconds() {
    let mut scenario = MarkerScenario::prepared(5);
    scenario.promote("b");
    assert_eq!([0, 4, 1].map(|seconds| scenario.pause_after(seconds)), [Some(5), Some(1), None]);
    scenario.survey.server.run_id = "c".into();
    scenario.survey.server.has_replicated = Some(false);
    assert_eq!(scenario.pause_after(0), Some(30));
    scenario.promote("d");
    assert_eq!(scenario.pause_after(1), Some(30));
}

#[test]
fn one_asynchronous_client_makes_the_next_primary_wait_for_a_confirmation() {
    let mut scenario = MarkerScenario::prepared(5);
    for is_asynchronous in [true, false] {
        scenario.is_asynchronous = is_asynchronous;
        scenario.pause_after(0);
    }
    scenario.promote("b");
    assert_eq!([0, 99].map(|seconds| scenario.pause_after(seconds)), [Some(u64::MAX); 2]);
    scenario.evidence.confirmed = true;
    assert_eq!([9, 4, 1].map(|seconds| scenario.pause_after(seconds)), [Some(5), Some(1), None]);
}

#[test]
fn a_fail_back_pauses_and_a_first_replica_does_not() {
    let mut scenario = MarkerScenario::prepared(5);
    scenario.survey.server.replication_id = "with a replica".into();
    assert_eq!(scenario.pause_after(0), None);
    for _ in 0..2 {
        scenario.promote("a");
        assert_eq!([0, 5].map(|seconds| scenario.pause_after(seconds)), [Some(5), None]);
    }
}

#[test]
fn a_lowered_limit_shortens_the_pause_only_when_older_leases_have_run_out() {
    for (seconds, pause) in [(19, 20), (20, 2)] {
        let mut scenario = MarkerScenario::prepared(20);
        scenario.look(Some(2), false);
        scenario.pause_after(seconds);
        scenario.promote("b");
        assert_eq!(scenario.pause_after(0), Some(pause));
    }
}

#[test]
fn an_upgrade_keeps_the_epoch_and_is_not_ended_by_work_that_a_promotion_may_have_lost() {
    let mut scenario = MarkerScenario::prepared(5);
    let current = scenario.remembered.clone().unwrap();
    let old = Marker { format: OLD_FORMAT, lineage: Lineage::default(), ..current.clone() };
    scenario.survey.marker = Some(Marker::decode(old.encode().as_bytes()).unwrap());
    assert_eq!(scenario.pause_after(0), None);
    assert_eq!(scenario.survey.marker, Some(Marker { upgrading: true, ..current }));

    scenario.has_converted = true;
    scenario.promote("b");
    for upgrading in [true, false] {
        scenario.pause_after(0);
        assert_eq!(scenario.remembered.as_ref().unwrap().upgrading, upgrading);
    }
}

#[test]
fn a_newer_or_damaged_marker_is_an_error() {
    for (json, fault) in [(r#"{"format":3}"#, "format 3"), (r#"{"format":2}"#, "damaged")] {
        assert!(Marker::decode(json.as_bytes()).unwrap_err().to_string().contains(fault));
    }
}

#[test]
fn a_replica_with_a_slow_clock_leaves_room_for_the_versions_that_it_missed() {
    let mut scenario = MarkerScenario::prepared(5);
    scenario.survey.version = 1_000_000_000;
    scenario.promote("b");
    scenario.pause_after(0);
    assert_eq!(scenario.remembered.unwrap().epoch_start, 1_005_000_001);
}

#[test]
fn a_fuzzed_marker_is_refused_or_can_be_used_and_read_back() {
    let sample = serde_json::json!({
        "format": 2, "upgrading": false, "storage_id": "s", "run_id": "", "replication_id": "", "epoch_start": 5,
        "first_use": false, "max_lease_ms": 5000, "promised_ms": 9000, "replicas": 1,
        "pause": {"id": "p", "ms": 5000}, "lowering": {"id": "l", "ms": 9000},
    });
    assert!(Marker::decode(sample.to_string().as_bytes()).is_ok());
    fuzz::documents(&[sample], |json| {
        let marker = match Marker::decode(json.to_string().as_bytes()) {
            Ok(marker) => marker,
            Err(error) => return assert!(matches!(error, Error::Corrupt(_))),
        };
        assert_eq!(Marker::decode(marker.encode().as_bytes()).as_ref(), Ok(&marker));
        for run_id in ["", "promoted"] {
            let server = ServerInfo {
                run_id: run_id.into(),
                has_replicated: Some(true),
                ..ServerInfo::default()
            };
            let survey = Survey { server, marker: Some(marker.clone()), ..Survey::default() };
            let view = MarkerInput {
                remembered: None,
                highest_version: 0,
                wanted_max_lease: None,
                init: false,
                has_converted: false,
                takes_locks: true,
                evidence: &FencingEvidence::default(),
                is_synchronous: &|_| true,
                new_id: "new",
                timer: &PauseTimer::default(),
                now: Instant::default(),
            };
            assert!(Marker::due(&survey, &view).version_floor(&survey) < 1 << 53);
        }
    });
}
