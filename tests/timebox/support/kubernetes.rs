//! A namespace that one test has to itself, on the real API server.

use std::fs;
use std::path::PathBuf;

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use super::{Bucket, CouchServer, Program, eventually, harness};

/// Objects are plain JSON and are addressed by kind, such as `TimeBoxedCollection`.
#[derive(Clone)]
pub struct Namespace {
    pub name: String,
    /// An admin's kubeconfig that defaults to this namespace.
    pub kubeconfig: PathBuf,
    /// An admin's client that defaults to this namespace.
    pub client: kube::Client,
}

/// An object's condition of that type, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

/// An empty API server, for a test that installs CRDs or runs an operator on every namespace.
/// It takes seconds to start, and is stopped when dropped.
pub struct ApiServer {
    id: String,
    lease: fs::File,
}

impl ApiServer {
    pub async fn lease() -> Self {
        let (id, lease) = harness::lease("kube");
        harness::control("wipe", &[&id]).await;
        Self { id, lease }
    }

    pub async fn namespace(&self) -> Namespace {
        Namespace::create_on(&self.id).await
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        // The harness stops it at its own exit, should this fail.
        let _ = harness::command("wipe", &[&self.id]).status();
    }
}

impl Namespace {
    /// A new namespace on a server that has the definitions in `crds/`.
    pub async fn create() -> Self {
        let namespace = Self::create_on("kube").await;
        namespace.install_definitions().await;
        namespace
    }

    async fn create_on(server: &str) -> Self {
        harness::start(server).await;
        let name = harness::unique_name();
        let kubeconfig = harness::state(&format!("{server}/{name}.config"));
        let text = harness::read_state(&format!("{server}/config"))
            .replace("namespace: default", &format!("namespace: {name}"));
        fs::write(&kubeconfig, &text).unwrap();
        let config = Kubeconfig::from_yaml(&text).unwrap();
        let mut config =
            kube::Config::from_custom_kubeconfig(config, &KubeConfigOptions::default())
                .await
                .unwrap();
        config.proxy_url = None;
        let namespace = Self {
            name,
            kubeconfig,
            client: config.try_into().unwrap(),
        };

        let object =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace.name}});
        let api = Api::<k8s_openapi::api::core::v1::Namespace>::all(namespace.client.clone());
        api.create(
            &Default::default(),
            &serde_json::from_value(object).unwrap(),
        )
        .await
        .unwrap();
        namespace
    }

    /// Applies `crds/` once, and again if a harness that was left up sees it change.
    async fn install_definitions(&self) {
        let _turn = harness::lock("crds").await;
        let files = fs::read_dir(harness::repository("crds"))
            .into_iter()
            .flatten();
        let definitions: String = files
            .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
            .filter(|text| text.contains("kind: CustomResourceDefinition"))
            .map(|text| text + "\n---\n")
            .collect();
        let applied = harness::state("kube/applied-crds.yaml");
        if fs::read_to_string(&applied).unwrap_or_default() != definitions {
            let apply = self.kubectl(["apply", "--server-side", "--force-conflicts", "-f", "-"]);
            apply.stdin(definitions.clone()).run().await.success();
            let wait = self.kubectl(["wait", "--for=condition=Established", "crd", "--all"]);
            eventually("the CRDs", async || {
                let output = wait.clone().run().await;
                if output.code == Some(0) {
                    Ok(())
                } else {
                    Err(output)
                }
            })
            .await;
            fs::write(applied, definitions).unwrap();
        }
    }

    fn api(&self, kind: &str) -> Api<DynamicObject> {
        let (group, version) = match kind {
            "CouchAccount" | "TimeBoxedCollection" | "TimeBoxRestore" => {
                ("timebox.dev", "v1alpha1")
            }
            "ConfigMap" | "Event" | "Pod" | "Secret" | "Service" | "ServiceAccount" => ("", "v1"),
            "Role" | "RoleBinding" => ("rbac.authorization.k8s.io", "v1"),
            "Deployment" => ("apps", "v1"),
            "Lease" => ("coordination.k8s.io", "v1"),
            _ => panic!("use kubectl for the kind {kind:?}"),
        };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Api::namespaced_with(self.client.clone(), &self.name, &resource)
    }

    /// Applies every YAML document here, whichever namespace it names. `Err` holds the server's
    /// refusal. Unknown fields are refused, as they are by kubectl.
    pub async fn apply(&self, yaml: &str) -> Result<(), String> {
        let objects: Vec<Value> =
            serde_saphyr::from_multiple(yaml).unwrap_or_else(|error| panic!("{error}"));
        for object in objects.iter().filter(|object| !object.is_null()) {
            self.apply_object(object).await?;
        }
        Ok(())
    }

    pub async fn apply_object(&self, object: &Value) -> Result<Value, String> {
        self.apply_with(object, PatchParams::apply("test")).await
    }

    /// What applying would give. Nothing is stored, so no operator acts on it.
    pub async fn dry_run(&self, object: &Value) -> Result<Value, String> {
        self.apply_with(object, PatchParams::apply("test").dry_run())
            .await
    }

    async fn apply_with(&self, object: &Value, params: PatchParams) -> Result<Value, String> {
        let mut object = object.clone();
        object["metadata"]["namespace"] = json!(self.name);
        let [kind, name] =
            [&object["kind"], &object["metadata"]["name"]].map(|field| field.as_str().unwrap());
        let params = params.force().validation_strict();
        outcome(
            self.api(kind)
                .patch(name, &params, &Patch::Apply(&object))
                .await,
        )
    }

    /// A JSON merge patch.
    pub async fn patch(&self, kind: &str, name: &str, patch: &Value) -> Result<Value, String> {
        outcome(
            self.api(kind)
                .patch(name, &PatchParams::default(), &Patch::Merge(patch))
                .await,
        )
    }

    pub async fn get(&self, kind: &str, name: &str) -> Option<Value> {
        self.api(kind)
            .get_opt(name)
            .await
            .unwrap()
            .map(|object| json!(object))
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        let objects = self.api(kind).list(&Default::default()).await.unwrap();
        objects.into_iter().map(|object| json!(object)).collect()
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.api(kind)
            .delete(name, &Default::default())
            .await
            .unwrap();
    }

    /// Waits until the object satisfies `done`, which sees null while it is absent.
    pub async fn wait_for(&self, kind: &str, name: &str, done: impl Fn(&Value) -> bool) -> Value {
        let observe = async || self.get(kind, name).await.unwrap_or_default();
        eventually(&format!("{kind} {name}"), async || {
            let object = observe().await;
            if done(&object) {
                return Ok(object);
            }
            let shown = object
                .get("status")
                .or(object.get("data"))
                .unwrap_or(&object);
            Err(shown.clone())
        })
        .await
    }

    /// Waits for a condition, such as `("Ready", "True")`, on the latest spec. Returns the object.
    pub async fn wait_for_condition(
        &self,
        kind: &str,
        name: &str,
        (which, status): (&str, &str),
    ) -> Value {
        self.wait_for(kind, name, |object| {
            object["status"]["observedGeneration"] == object["metadata"]["generation"]
                && condition(object, which)["status"] == status
        })
        .await
    }

    /// Each has `type`, `reason`, `message` and `involvedObject`.
    pub async fn events(&self) -> Vec<Value> {
        self.list("Event").await
    }

    /// Creates or replaces a Secret.
    pub async fn secret(&self, name: &str, entries: &[(&str, &str)]) {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let encoded = entries
            .iter()
            .map(|(key, value)| (*key, BASE64_STANDARD.encode(value)));
        let data = Value::from_iter(encoded);
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data});
        self.apply_object(&secret).await.unwrap();
    }

    /// A Secret with `username` and `password`.
    pub async fn couch_secret(&self, name: &str, couch: &CouchServer) {
        self.secret(
            name,
            &[("username", &couch.user), ("password", &couch.password)],
        )
        .await;
    }

    /// A Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
    pub async fn bucket_secret(&self, name: &str, bucket: &Bucket) {
        let entries = [
            ("AWS_ACCESS_KEY_ID", &*bucket.access_key),
            ("AWS_SECRET_ACCESS_KEY", &*bucket.secret_key),
        ];
        self.secret(name, &entries).await;
    }

    pub fn kubectl(&self, args: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Program {
        let cache = self.kubeconfig.with_extension("cache");
        let kubectl = Program::new("kubectl").env("KUBECACHEDIR", cache);
        kubectl.kube(self).args(args)
    }
}

fn outcome(result: kube::Result<DynamicObject>) -> Result<Value, String> {
    match result {
        Ok(object) => Ok(json!(object)),
        Err(kube::Error::Api(status)) => Err(status.message),
        Err(error) => panic!("the API server did not answer: {error:?}"),
    }
}
