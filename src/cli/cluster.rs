//! The flags that choose a cluster and a namespace, as kubectl has them.

use std::path::PathBuf;

use itertools::Itertools;
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::api::DistributedLock;
use crate::client::variable;
use crate::lock::{Error, Result};

/// How many objects one request lists.
const PAGE: u32 = 500;

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// The kubeconfig to use [default: as kubectl, or else the pod's ServiceAccount]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Kubeconfig {
    /// Whether a flag chooses the cluster.
    pub fn is_typed(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub async fn load(&self) -> Result<kube::Config> {
        crate::store::kubernetes::load_cluster(self.kubeconfig.as_deref(), self.context.as_deref())
            .await
    }
}

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The lock's namespace [default: DLOCK_NAMESPACE, or else the kubeconfig's, which a backend's URL does not use]
    #[arg(short = 'n', short_alias = 'N', long, value_parser = namespace)]
    pub namespace: Option<String>,
    #[command(flatten)]
    pub kubeconfig: Kubeconfig,
}

impl ClusterArgs {
    /// The namespace that the flag or the variable names.
    pub fn chosen_namespace(&self) -> Result<Option<String>> {
        self.namespace.clone().map_or_else(namespace_variable, |typed| Ok(Some(typed)))
    }

    /// Loads the kubeconfig, with any chosen namespace as its default.
    pub async fn config(&self) -> Result<kube::Config> {
        let mut config = self.kubeconfig.load().await?;
        if let Some(namespace) = self.chosen_namespace()? {
            config.default_namespace = namespace;
        }
        Ok(config)
    }

    /// Makes a client, with any chosen namespace as its default.
    pub async fn client(&self) -> anyhow::Result<kube::Client> {
        Ok(crate::store::kubernetes::client(self.config().await?)?)
    }
}

/// Parses a namespace. The check is strict because the name goes into keys and request paths.
pub fn namespace(typed: &str) -> Result<String, &'static str> {
    let name = typed.trim().to_ascii_lowercase();
    let is_label = (1..=63).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && name.trim_matches('-') == name;
    is_label.then_some(name).ok_or("a namespace has 1 to 63 letters, digits and inner hyphens")
}

/// `DLOCK_NAMESPACE`, read as `--namespace` is.
pub fn namespace_variable() -> Result<Option<String>> {
    let name = variable("DLOCK_NAMESPACE").map(|name| namespace(&name));
    name.transpose().map_err(|fault| Error::Invalid(format!("DLOCK_NAMESPACE: {fault}")))
}

/// The name in `dlock/NAME`, or in any other way that kubectl has to name a DistributedLock.
pub fn object_name(typed: &str) -> Option<&str> {
    let (kind, name) = typed.trim().split_once('/')?;
    let kind = kind.to_ascii_lowercase();
    let (kind, group) = kind.split_once('.').unwrap_or((&kind, "dlock.dev"));
    let is_kind = matches!(kind, "dlock" | "dlocks" | "distributedlock" | "distributedlocks");
    (is_kind && matches!(group, "dlock.dev" | "v1alpha1.dlock.dev")).then_some(name)
}

/// The DistributedLock in the client's namespace with this name, or else one with this key.
pub async fn find_lock(client: &kube::Client, typed: &str) -> Result<DistributedLock> {
    let found = look_for_lock(client, typed).await?;
    found.ok_or_else(|| no_such_lock(typed, Some(client.default_namespace())))
}

/// Like [`find_lock`], for a command that can do without the lock.
pub async fn look_for_lock(client: &kube::Client, typed: &str) -> Result<Option<DistributedLock>> {
    let name = object_name(typed).unwrap_or(typed);
    // The name goes into a request's path, so only text that is safe there is looked up as a name.
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let api = Api::<DistributedLock>::default_namespaced(client.clone());
    if is_name && let Some(lock) = api.get_opt(name).await.map_err(explain)? {
        return Ok(Some(lock));
    }
    let mut locks = list_all(&api, ListParams::default()).await?;
    locks.retain(|lock| lock.has_key(typed));
    // Objects with the same backend and key are interchangeable, except for a handover, which moves
    // the lock among one object's pods. So an object with a `podSelector` is preferred, and two of
    // those are ambiguous.
    let election = |lock: &DistributedLock| lock.spec.pod_selector.is_some();
    if !locks.iter().map(|lock| (&lock.spec.backend_ref, lock.key())).all_equal()
        || locks.iter().filter(|lock| election(lock)).count() > 1
    {
        let names = locks.iter().map(ResourceExt::name_any).join(", ");
        return Err(Error::Invalid(format!("{names} have the key \"{typed}\": name one of them")));
    }
    Ok(locks.into_iter().max_by_key(election))
}

/// The error for a lock that was not found. A `namespace` of `None` means that all were searched.
pub fn no_such_lock(typed: &str, namespace: Option<&str>) -> Error {
    let place = namespace.map_or("any namespace".into(), |name| format!("namespace {name}"));
    Error::refused(format!(
        "there is no DistributedLock with the name or key \"{typed}\" in {place}; for a key in a backend, give --backend"
    ))
}

/// Lists all matching objects, page by page.
pub async fn list_all<K>(api: &Api<K>, params: ListParams) -> Result<Vec<K>>
where
    K: Resource + Clone + DeserializeOwned + std::fmt::Debug,
{
    let (mut objects, mut params) = (Vec::new(), params.limit(PAGE));
    loop {
        let mut page = api.list(&params).await.map_err(explain)?;
        // No command reads the managed fields, and they would take most of the memory.
        page.items.iter_mut().for_each(|object| object.meta_mut().managed_fields = None);
        objects.extend(page.items);
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(objects),
        }
    }
}

/// Converts a kube error. For a refusal it keeps only the API server's message.
pub fn explain(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => Error::refused(status.message.trim()),
        error => Error::unreachable(format!("{:#}", anyhow::Error::from(error))),
    }
}

/// Refuses an ambiguous name with a slash. The user may mean `shop/billing` as a whole key, or
/// `dlock/billing` as an object. Putting a namespace in front would silently take another lock.
/// `is_typed` says that the namespace came from the command line.
pub fn check_one_namespace(
    lock: &str,
    namespace: Option<&str>,
    is_typed: bool,
) -> Result<(), Error> {
    let Some((namespace, (prefix, _))) = namespace.zip(lock.split_once('/')) else {
        return Ok(());
    };
    if is_typed && prefix != namespace && object_name(lock).is_none() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "\"{lock}\" in the namespace {namespace} would be the key \"{namespace}/{lock}\": \
         give the namespace once, with -N, and the name without it"
    )))
}
