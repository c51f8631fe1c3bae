//! The pods that an election could choose next. They have no claim, so no backend shows them.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, stream};
use itertools::Itertools;
use kube::api::ListParams;
use kube::core::{Selector, SelectorExt};
use kube::{Api, Client, ResourceExt};

use super::objects::Group;
use super::report::{LockReport, Standby};
use crate::api::DistributedLock;
use crate::cli::cluster;
use crate::lock::Result;
use crate::operator::{Pod, WirePod};

const NAMESPACES_AT_ONCE: usize = 8;

/// The pods that can be elected, in each namespace where they could be listed.
pub struct CandidatePods(HashMap<String, NamespacePods>);

struct NamespacePods {
    /// The best candidate is first.
    pods: Vec<CandidatePod>,
    /// The indices of the pods that have each label, by its name and value. Without this, every
    /// election would be compared with every pod.
    by_label: HashMap<(String, String), Vec<usize>>,
}

impl NamespacePods {
    fn new(pods: Vec<CandidatePod>) -> Self {
        let labelled = pods.iter().enumerate().flat_map(|(index, pod)| {
            pod.labels.clone().into_iter().map(move |label| (label, index))
        });
        Self { by_label: labelled.into_group_map(), pods }
    }

    /// The pods that have the rarest of `labels`, or all pods if there are no labels.
    fn narrowed_by(&self, labels: Option<&BTreeMap<String, String>>) -> Vec<&CandidatePod> {
        let indices = |label| self.by_label.get(&label).map_or(&[][..], Vec::as_slice);
        let labels = labels.cloned().unwrap_or_default();
        match labels.into_iter().map(indices).min_by_key(|indices| indices.len()) {
            Some(indices) => indices.iter().map(|&index| &self.pods[index]).collect(),
            None => self.pods.iter().collect(),
        }
    }
}

struct CandidatePod {
    pod: Pod,
    labels: BTreeMap<String, String>,
}

impl CandidatePods {
    pub async fn list(client: &Client, groups: &[Group], notes: &mut Vec<String>) -> Self {
        let objects = groups.iter().flat_map(|group| &group.objects);
        let elections = objects.filter_map(|object| Some((object.namespace()?, selector(object)?)));
        let namespaces = elections.into_group_map().into_iter().sorted_by(|a, b| a.0.cmp(&b.0));
        let listings = stream::iter(namespaces).map(async |(namespace, selectors)| {
            let pods = list_in(client, &namespace, &selectors).await;
            (namespace, pods)
        });
        let mut candidates = HashMap::new();
        for (namespace, pods) in listings.buffered(NAMESPACES_AT_ONCE).collect::<Vec<_>>().await {
            match pods {
                Ok(pods) => drop(candidates.insert(namespace, NamespacePods::new(pods))),
                Err(error) => {
                    notes.push(format!("the standbys in {namespace} are unknown: {error}"))
                }
            }
        }
        Self(candidates)
    }

    /// The candidates of the group's elections that neither hold `lock` nor wait for it.
    pub fn standbys(&self, group: &Group, lock: &LockReport) -> Option<Vec<Standby>> {
        let mut standbys = Vec::new();
        for object in &group.objects {
            let Some(selector) = selector(object) else { continue };
            let name = object.name_any();
            // A claim must match both the pod's name and the object, since a pod in another cluster
            // may have the same name.
            let has_claim = |pod: &Pod| {
                let mut claims = lock.holders.iter().chain(&lock.queue);
                pod.is_marked_for_object(&name)
                    || claims.any(|c| c.object.as_ref() == Some(&name) && c.name == pod.id.name)
            };
            let required = object.spec.pod_selector.as_ref()?.match_labels.as_ref();
            let pods = self.0.get(&object.namespace()?)?;
            for CandidatePod { pod, labels } in pods.narrowed_by(required) {
                if selector.matches(labels) && !has_claim(pod) {
                    standbys.push(Standby { name: pod.id.name.to_string(), object: name.clone() });
                }
            }
        }
        Some(standbys)
    }
}

fn selector(object: &DistributedLock) -> Option<Selector> {
    object.spec.pod_selector.clone()?.try_into().ok()
}

/// One listing serves all of a namespace's elections, however many there are.
async fn list_in(
    client: &Client,
    namespace: &str,
    selectors: &[Selector],
) -> Result<Vec<CandidatePod>> {
    let params = match selectors {
        [only] => ListParams::default().labels_from(only),
        _ => ListParams::default(),
    };
    let api = Api::<WirePod>::namespaced(client.clone(), namespace);
    let pods = cluster::list_all(&api, params).await?;
    let pods = pods.into_iter().map(|pod| pod.compact(crate::host::now()));
    let pods = pods.filter(Pod::can_be_elected).sorted_by(|a, b| a.rank().cmp(&b.rank()));
    let candidate = |pod: Pod| {
        let labels = pod.labels.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        CandidatePod { labels: labels.collect(), pod }
    };
    Ok(pods.map(candidate).collect())
}
