//! A fault proxy in front of the API server, with `kubectl proxy` between them for the TLS.

use std::path::PathBuf;

use serde_json::json;

use crate::support::*;

pub struct KubeProxy {
    pub proxy: Proxy,
    _kubectl: Running,
}

impl KubeProxy {
    pub async fn start(namespace: &Namespace) -> Self {
        let kubectl = namespace.kubectl(["proxy", "--port=0"]).spawn();
        let line = until(
            "kubectl proxy",
            async || kubectl.stdout(),
            |text| text.ends_with('\n'),
        )
        .await;
        let address = line.split_whitespace().last().unwrap();
        Self {
            proxy: Proxy::start(&format!("http://{address}")).await,
            _kubectl: kubectl,
        }
    }

    pub fn client(&self) -> kube::Client {
        let config = kube::Config::new(self.proxy.url.parse().unwrap());
        config.try_into().unwrap()
    }

    pub fn kubeconfig(&self, namespace: &Namespace) -> PathBuf {
        let config = json!({
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "namespace": namespace.name}}],
            "clusters": [{"name": "proxy", "cluster": {"server": self.proxy.url}}],
        });
        let path = namespace.kubeconfig.with_extension("proxy");
        std::fs::write(&path, config.to_string()).unwrap();
        path
    }
}
