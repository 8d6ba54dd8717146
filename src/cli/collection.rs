//! The flags that take a command's settings from a TimeBoxedCollection, in a cluster or in files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::DeserializeGuard;
use kube::{Api, ResourceExt};

use super::connect::ServerArgs;
use super::values::{DEFAULT_INSTANCE, dns_label};
use crate::api::manifests::Manifests;
use crate::api::resolve::{IdentityNamespaces, Resolver};
use crate::api::{CouchAccount, TimeBoxRestore, TimeBoxedCollection};
use crate::couch::{Couch, Credentials, Settings};
use crate::plan::Policy;
use crate::store::Store;

#[derive(clap::Args)]
#[command(next_help_heading = "Collection")]
pub struct CollectionArgs {
    /// Take the settings from this TimeBoxedCollection and its CouchAccount
    #[arg(long, value_name = "NAME")]
    pub collection: Option<String>,
    /// The collection's namespace [default: the context's; in files, "default"]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig [default: KUBECONFIG, ~/.kube/config or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The --instance of the operator that owns the boxes
    #[arg(long, default_value = DEFAULT_INSTANCE, value_name = "NAME", value_parser = dns_label)]
    pub instance: String,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Collection")]
pub struct FileArgs {
    /// Read the resources from YAML files, directories or - for stdin, and use no cluster
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    pub files: Vec<PathBuf>,
}

/// A collection, with what it takes to reach its server and its bucket.
pub struct Collection {
    pub resource: TimeBoxedCollection,
    pub policy: Policy,
    /// A tenant's files may lack it.
    pub account: Option<CouchAccount>,
    origin: Origin,
}

enum Origin {
    Cluster(Resolver),
    Files {
        design_files: Option<Result<BTreeMap<String, String>, String>>,
        restores: Vec<TimeBoxRestore>,
    },
}

impl CollectionArgs {
    /// The collection that `--collection` names in the cluster, if it is given.
    pub async fn load(&self) -> Result<Option<Collection>> {
        self.load_from(&FileArgs { files: Vec::new() }).await
    }

    /// As [`Self::load`], but from the files if there are any. Those need no `--collection` when
    /// they hold only one.
    pub async fn load_from(&self, files: &FileArgs) -> Result<Option<Collection>> {
        if self.collection.is_none() && files.files.is_empty() {
            return Ok(None);
        }
        match self.load_all(files).await?.into_iter().exactly_one() {
            Ok(collection) => Ok(Some(collection)),
            Err(all) => bail!(
                "the files hold several collections; choose with --collection and -n: {}",
                all.map(|collection| collection.title()).join(", ")
            ),
        }
    }

    /// The named collection, or else all that are in the files or the namespace. Never empty.
    pub async fn load_all(&self, files: &FileArgs) -> Result<Vec<Collection>> {
        if files.files.is_empty() {
            return self.read_cluster().await;
        }
        let mut collections = self.read_files(files)?;
        let titles = collections.iter().map(Collection::title).join(", ");
        collections.retain(|collection| self.chooses(collection));
        if collections.is_empty() {
            bail!("no collection in the files matches --collection and -n; they hold {titles}");
        }
        Ok(collections)
    }

    /// Whether `--collection` names this one, or is not given.
    pub fn chooses(&self, collection: &Collection) -> bool {
        let owner = &collection.policy.owner;
        let in_namespace = self.namespace.iter().all(|it| *it == owner.namespace);
        (self.collection.iter()).all(|name| *name == owner.name && in_namespace)
    }

    /// Every collection in the files, whatever `--collection` says. Never empty.
    pub fn read_files(&self, files: &FileArgs) -> Result<Vec<Collection>> {
        let namespace = self.namespace.as_deref().unwrap_or("default");
        let manifests = Manifests::read(&files.files, namespace)?;
        for ((namespace, name), restore) in &manifests.restores {
            let key = (namespace.clone(), restore.spec.collection_ref.name.clone());
            if let Some(collection) = manifests.collections.get(&key) {
                let slot = restore.slot(&collection.calendar()?);
                slot.with_context(|| format!("TimeBoxRestore {namespace}/{name}"))?;
            }
        }
        if manifests.collections.is_empty() {
            bail!("the files hold no TimeBoxedCollection");
        }
        let collections = manifests.collections.iter();
        let collections = collections.map(|((namespace, name), resource)| {
            let restores = manifests.restores.iter().filter(|(key, restore)| {
                key.0 == *namespace && restore.spec.collection_ref.name == *name
            });
            let origin = Origin::Files {
                design_files: (resource.config_map_name())
                    .map(|config_map| manifests.design_docs(namespace, config_map)),
                restores: restores.map(|(_, restore)| restore.clone()).collect(),
            };
            let account = manifests.accounts.get(&resource.account_key()).cloned();
            self.admit(resource.clone(), account, origin)
        });
        collections.collect()
    }

    async fn read_cluster(&self) -> Result<Vec<Collection>> {
        let client = self.client().await?;
        let namespace = self.namespace.as_deref();
        let namespace = namespace.unwrap_or(client.default_namespace());
        let resolver = Resolver::new(client.clone(), IdentityNamespaces::All);
        let resources: Vec<TimeBoxedCollection> = match &self.collection {
            Some(name) => vec![resolver.get(namespace, name).await?],
            None => list(&resolver, namespace).await?,
        };
        if resources.is_empty() {
            bail!("namespace {namespace} holds no TimeBoxedCollection; name another with -n");
        }
        let mut collections = Vec::new();
        for resource in resources {
            let (namespace, name) = resource.account_key();
            let account = match resolver.get(&namespace, &name).await {
                Ok(account) => Some(account),
                // A tenant may not read the account, and can still give --url.
                Err(error) if Some(&namespace) != resource.metadata.namespace.as_ref() => {
                    tracing::warn!("{error}");
                    None
                }
                Err(error) => return Err(error.into()),
            };
            collections.push(self.admit(resource, account, Origin::Cluster(resolver.clone()))?);
        }
        Ok(collections)
    }

    fn admit(
        &self,
        resource: TimeBoxedCollection,
        account: Option<CouchAccount>,
        origin: Origin,
    ) -> Result<Collection> {
        let policy = resource.policy(&self.instance).and_then(|policy| {
            account.iter().try_for_each(|it| it.admit(&policy))?;
            Ok(policy)
        });
        Ok(Collection {
            policy: policy
                .with_context(|| format!("TimeBoxedCollection {}", resource.name_any()))?,
            resource,
            account,
            origin,
        })
    }

    pub async fn client(&self) -> Result<kube::Client> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let config = async {
            anyhow::Ok(match &self.kubeconfig {
                Some(file) => {
                    let file = Kubeconfig::read_from(file)?;
                    kube::Config::from_custom_kubeconfig(file, &options).await?
                }
                None if self.context.is_some() => kube::Config::from_kubeconfig(&options).await?,
                None => kube::Config::infer().await?,
            })
        };
        let advice = "cannot find a cluster; set KUBECONFIG, or give --kubeconfig";
        Ok(config.await.context(advice)?.try_into()?)
    }
}

/// The server of `collection`, or else the one that the flags name.
pub async fn connect(collection: Option<&Collection>, server: &ServerArgs) -> Result<Couch> {
    match collection {
        Some(collection) => collection.connect(server).await,
        None => server.connect().await,
    }
}

impl Collection {
    /// `namespace/name`.
    pub fn title(&self) -> String {
        format!("{}/{}", self.policy.owner.namespace, self.policy.owner.name)
    }

    pub async fn connect(&self, server: &ServerArgs) -> Result<Couch> {
        Ok(Couch::connect(self.settings(server).await?).await?)
    }

    /// `--url` outranks the account's URL, for a port-forward. `COUCH_URL` does not, since it may
    /// be left over from work on another server.
    pub async fn settings(&self, server: &ServerArgs) -> Result<Settings> {
        let settings = match (&self.origin, &self.account) {
            (Origin::Cluster(resolver), Some(account)) if !server.is_explicit() => {
                resolver.account(account).await?
            }
            (Origin::Cluster(resolver), Some(account)) => match server.settings()? {
                given if given.credentials == Credentials::Anonymous => Settings {
                    url: given.url,
                    ..resolver.account(account).await?
                },
                given => given,
            },
            _ if server.is_given() => server.settings()?,
            _ => bail!("no server is named; give --url or set COUCH_URL, with its credentials"),
        };
        let limits = self.account.as_ref().map(CouchAccount::limits);
        server.adjust(Settings {
            limits: limits.unwrap_or_default(),
            ..settings
        })
    }

    /// The most databases that `couch` may hold.
    pub fn budget(&self, couch: &Couch) -> u32 {
        self.account_or_default().max_databases(couch)
    }

    pub fn account_or_default(&self) -> CouchAccount {
        let unknown = || CouchAccount::new(&self.resource.account_key().1, Default::default());
        self.account.clone().unwrap_or_else(unknown)
    }

    /// Its bucket. With files, the credentials are those of the `AWS_*` variables.
    pub async fn store(&self) -> Result<Store> {
        let spec = self
            .resource
            .s3()
            .with_context(|| format!("collection {} has no spec.archive", self.title()))?;
        let settings = match &self.origin {
            Origin::Cluster(resolver) => resolver.s3(&self.policy.owner.namespace, spec).await?,
            Origin::Files { .. } => spec.settings()?,
        };
        Ok(Store::s3(settings).await?)
    }

    /// The keys of its ConfigMap, if it names one, or why they cannot be had.
    pub async fn design_files(&self) -> Option<Result<BTreeMap<String, String>, String>> {
        match &self.origin {
            Origin::Files { design_files, .. } => design_files.clone(),
            Origin::Cluster(resolver) => {
                let name = self.resource.config_map_name()?;
                let files = resolver.design_docs(&self.policy.owner.namespace, name);
                Some(files.await.map_err(|error| error.to_string()))
            }
        }
    }

    /// Its TimeBoxRestores, those that have ended included.
    pub async fn restores(&self) -> Result<Vec<TimeBoxRestore>> {
        let owner = &self.policy.owner;
        let mut restores = match &self.origin {
            Origin::Files { restores, .. } => restores.clone(),
            Origin::Cluster(resolver) => list(resolver, &owner.namespace).await?,
        };
        restores.retain(|restore| restore.spec.collection_ref.name == owner.name);
        Ok(restores)
    }
}

/// One malformed object does not hide the others.
async fn list<K>(resolver: &Resolver, namespace: &str) -> Result<Vec<K>>
where
    K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
    K: Clone + std::fmt::Debug + serde::de::DeserializeOwned,
{
    let api = Api::<DeserializeGuard<K>>::namespaced(resolver.client.clone(), namespace);
    let context = || format!("cannot list {} in namespace {namespace}", K::plural(&()));
    let objects = tokio::time::timeout(resolver.timeout, api.list(&Default::default())).await;
    let objects = objects.with_context(context)?.with_context(context)?;
    let readable = objects.into_iter().filter_map(|object| {
        let warn = |error: &_| tracing::warn!("passing over a malformed {}: {error}", K::kind(&()));
        object.0.inspect_err(warn).ok()
    });
    Ok(readable.collect())
}
