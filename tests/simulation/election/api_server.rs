//! A simulated API server: versioned objects, conditional writes and watches, behind a real
//! `kube::Client`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::handler::HandlerWithoutStateExt;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::witness::Witness;
use crate::machine::{Machine, World};
use crate::network::{self, Path};

pub const NAMESPACE: &str = "team";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pod,
    Lock,
    Backend,
    ConfigMap,
    Namespace,
    Secret,
    Event,
}

impl Kind {
    fn of(plural: &str) -> Self {
        match plural {
            "pods" => Self::Pod,
            "distributedlocks" => Self::Lock,
            "lockbackends" => Self::Backend,
            "configmaps" => Self::ConfigMap,
            "namespaces" => Self::Namespace,
            "secrets" => Self::Secret,
            "events" => Self::Event,
            other => panic!("the simulation has no {other}"),
        }
    }
}

pub struct ApiServer {
    world: Arc<World>,
    pub witness: Witness,
    objects: Mutex<BTreeMap<(Kind, String), Value>>,
    /// Every change as a line of a watch. The first has version 1.
    changes: Mutex<Vec<(Kind, Bytes)>>,
    changed: [Notify; Kind::Event as usize],
}

impl ApiServer {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        let (witness, objects, changes, changed) = Default::default();
        Arc::new(Self { world: world.clone(), witness, objects, changes, changed })
    }

    pub fn client(self: &Arc<Self>, machine: &Arc<Machine>) -> kube::Client {
        let (server, machine) = (self.clone(), machine.clone());
        let handler = move |method, uri, body| server.exchange(machine, method, uri, body);
        kube::Client::new(handler.into_service(), NAMESPACE)
    }

    pub fn read<T>(&self, kind: Kind, name: &str, read: impl FnOnce(&Value) -> T) -> Option<T> {
        self.objects.lock().get(&(kind, name.to_owned())).map(read)
    }

    /// Returns the object's UID.
    pub fn create(&self, kind: Kind, name: &str, mut object: Value) -> String {
        let uid = format!("uid-{}", self.changes.lock().len());
        let created = jiff::Timestamp::from_second(1_800_000_000).unwrap() + self.world.now();
        let metadata = json!({"metadata": {
            "name": name,
            "namespace": NAMESPACE,
            "uid": uid,
            "generation": 1,
            "creationTimestamp": format!("{created:.0}"),
        }});
        json_patch::merge(&mut object, &metadata);
        self.commit(kind, name, "ADDED", object);
        uid
    }

    /// A strategic merge patch, in which only a pod's conditions are merged one by one.
    pub fn patch(&self, kind: Kind, name: &str, mut patch: Value) {
        self.edit(kind, name, |object| {
            if let Some(Value::Array(new)) = patch.pointer_mut("/status/conditions") {
                let old = object["status"]["conditions"].as_array().unwrap();
                let kept = old.iter().filter(|old| new.iter().all(|c| c["type"] != old["type"]));
                new.extend(kept.cloned().collect::<Vec<_>>());
                new.sort_by(|a, b| a["type"].as_str().cmp(&b["type"].as_str()));
            }
            json_patch::merge(object, &patch);
        });
    }

    pub fn delete(&self, kind: Kind, name: &str) {
        if let Some(object) = self.read(kind, name, Value::clone) {
            self.commit(kind, name, "DELETED", object);
        }
    }

    /// Waits until `check` has an answer, asking again when an object of this kind changes.
    pub async fn until<T>(&self, kind: Kind, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            match check() {
                Some(answer) => return answer,
                None => self.changed[kind as usize].notified().await,
            }
        }
    }

    /// As on a real server, a write that changes nothing keeps the version, and so fences nobody.
    fn edit(&self, kind: Kind, name: &str, edit: impl FnOnce(&mut Value)) {
        let Some(mut object) = self.read(kind, name, Value::clone) else { return };
        edit(&mut object);
        if self.read(kind, name, |old| *old != object) == Some(true) {
            self.commit(kind, name, "MODIFIED", object);
        }
    }

    fn commit(&self, kind: Kind, name: &str, verb: &str, mut object: Value) {
        let mut changes = self.changes.lock();
        object["metadata"]["resourceVersion"] = (changes.len() + 1).to_string().into();
        changes.push((kind, format!("{{\"type\":\"{verb}\",\"object\":{object}}}\n").into()));
        let exists = verb != "DELETED";
        self.witness.see(kind, &object, exists, &self.world);
        let (mut objects, key) = (self.objects.lock(), (kind, name.to_owned()));
        drop(if exists { objects.insert(key, object) } else { objects.remove(&key) });
        self.changed[kind as usize].notify_waiters();
    }

    async fn exchange(
        self: Arc<Self>,
        machine: Arc<Machine>,
        method: Method,
        uri: Uri,
        body: Bytes,
    ) -> Response {
        // A watch on a connection that died in silence would take a minute and a half to end.
        let is_watch =
            uri.query().is_some_and(|query| query.contains("watch=") || query.contains("limit="));
        let reset_after = if is_watch {
            Duration::from_millis(self.world.pick(500..2000))
        } else {
            Duration::MAX
        };
        let caller = machine.clone();
        let serve = move || std::future::ready(Ok(self.serve(&caller, &method, &uri, &body)));
        let answer = timeout(reset_after, network::call(&machine, Path::ApiServer, serve)).await;
        let unavailable = || refusal(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable");
        answer.ok().and_then(Result::ok).unwrap_or_else(unavailable)
    }

    fn serve(
        self: &Arc<Self>,
        caller: &Arc<Machine>,
        method: &Method,
        uri: &Uri,
        body: &[u8],
    ) -> Response {
        let path: Vec<_> = uri.path().split('/').skip_while(|s| !s.starts_with("v1")).collect();
        let path = match &path[1..] {
            ["namespaces", _, inside @ ..] if !inside.is_empty() => inside,
            path => path,
        };
        let parameter = |name: &str| {
            let mut pairs = uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
            pairs.find_map(|(key, value)| (key == name).then_some(value))
        };
        match (method.as_str(), Kind::of(path[0]), path.get(1)) {
            ("GET", kind, None) if parameter("watch").is_some() => {
                let version = parameter("resourceVersion").unwrap().parse().unwrap();
                self.clone().watch(caller.clone(), kind, version).into_response()
            }
            ("GET", kind, None) => self.list(kind),
            ("GET", kind, Some(name)) => self.get(kind, name),
            ("POST", Kind::Event, None) => r#"{"metadata":{}}"#.into_response(),
            ("POST", kind, None) => {
                let object: Value = serde_json::from_slice(body).unwrap();
                let name = object["metadata"]["name"].as_str().unwrap();
                if self.read(kind, name, |_| ()).is_some() {
                    return refusal(StatusCode::CONFLICT, "AlreadyExists");
                }
                self.create(kind, name, object.clone());
                self.get(kind, name)
            }
            ("PUT" | "PATCH", kind, Some(name)) => {
                self.update(kind, name, serde_json::from_slice(body).unwrap())
            }
            _ => panic!("the simulation does not serve {method} {uri}"),
        }
    }

    fn get(&self, kind: Kind, name: &str) -> Response {
        let found = self.read(kind, name, |object| object.to_string().into_response());
        found.unwrap_or_else(|| refusal(StatusCode::NOT_FOUND, "NotFound"))
    }

    fn list(&self, kind: Kind) -> Response {
        let (version, objects) = (self.changes.lock().len().to_string(), self.objects.lock());
        let items: Vec<_> = objects.iter().filter(|(key, _)| key.0 == kind).map(|o| o.1).collect();
        json!({"metadata": {"resourceVersion": version}, "items": items})
            .to_string()
            .into_response()
    }

    fn update(&self, kind: Kind, name: &str, mut sent: Value) -> Response {
        let expected = &sent["metadata"]["resourceVersion"];
        let is_stale = |object: &Value| object["metadata"]["resourceVersion"] != *expected;
        if !expected.is_null() && self.read(kind, name, is_stale) == Some(true) {
            return refusal(StatusCode::CONFLICT, "Conflict");
        }
        match kind {
            Kind::Pod => self.patch(kind, name, sent),
            Kind::Lock => self.edit(kind, name, |lock| lock["status"] = sent["status"].take()),
            Kind::ConfigMap => self.edit(kind, name, |map| map["data"] = sent["data"].take()),
            _ => self.edit(kind, name, |backend| {
                let operations: json_patch::Patch = serde_json::from_value(sent).unwrap();
                json_patch::patch(backend, &operations).unwrap();
            }),
        }
        self.get(kind, name)
    }

    /// Changes come in order. A lost one is sent again, or breaks the watch, which may then find
    /// that its version has expired.
    fn watch(self: Arc<Self>, watcher: Arc<Machine>, kind: Kind, version: usize) -> Body {
        const EXPIRED: &str = r#"{"type":"ERROR","object":{"code":410,"reason":"Expired"}}"#;
        let lines = futures::stream::unfold(Some(version), move |version| {
            let (server, watcher) = (self.clone(), watcher.clone());
            async move {
                let version = version?;
                let news = || {
                    let changes = server.changes.lock();
                    let news = changes[version..].iter().filter(|change| change.0 == kind);
                    let lines: Vec<_> = news.map(|change| change.1.clone()).collect();
                    (!lines.is_empty()).then(|| (lines.concat(), changes.len()))
                };
                let (lines, version) = server.until(kind, news).await;
                while !network::carry(&watcher, Path::ApiServer, false).await {
                    match server.world.pick(0..20) {
                        0 => return None,
                        1 => {
                            return Some((
                                Ok::<_, Infallible>(format!("{EXPIRED}\n").into()),
                                None,
                            ));
                        }
                        _ => sleep(Duration::from_millis(400)).await,
                    }
                }
                Some((Ok(lines), Some(version)))
            }
        });
        Body::from_stream(lines)
    }
}

fn refusal(code: StatusCode, reason: &str) -> Response {
    let status =
        json!({"status": "Failure", "code": code.as_u16(), "reason": reason, "message": reason});
    (code, status.to_string()).into_response()
}
