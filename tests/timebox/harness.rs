//! Other tests trust the support code to notice differences and to inject real faults.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_dump_tells_apart_databases_that_differ_in_one_detail() {
    let couch = CouchServer::lease().await;
    let mut dumps = Vec::new();
    for (name, number, data) in [
        ("a/1", "1.0", "aGk="),
        ("b", "1.0", "aGk="),
        ("c", "1", "aGk="),
        ("d", "1.0", "aG8="),
    ] {
        couch.seed(name, Dataset::new(Shape::Churn, 100)).await;
        let odd = format!(
            r#"{{"new_edits":false,"docs":[{{"_id":"..","_rev":"1-a","n":{number},
                "_attachments":{{"x/y":{{"content_type":"text/plain","data":"{data}"}}}}}}]}}"#
        );
        couch
            .send_text("POST", &format!("{}/_bulk_docs", encode(name)), odd)
            .await;
        dumps.push(couch.dump(name).await);
    }
    dumps[0].assert_same(&dumps[1]);
    assert_ne!(dumps[0], dumps[2]);
    assert_ne!(dumps[0], dumps[3]);
    assert_eq!(
        dumps[0].leaves.len(),
        Dataset::new(Shape::Churn, 100).leaves().count() + 1
    );
    assert!(dumps[0].leaves.values().any(|leaf| leaf.deleted));
}

#[tokio::test]
async fn the_proxy_fails_requests_before_or_after_they_take_effect() {
    let couch = CouchServer::lease().await;
    let proxy = Proxy::start_tls(&couch.url).await;
    proxy.set_date(|| "2031-05-06T07:08:09Z".parse().unwrap());
    proxy.hook(|call| async move {
        match call.number {
            1 => Reply::couch_error(503, "unavailable", "not now"),
            2 => {
                call.forward().await;
                Reply::hang_up()
            }
            3 => call.forward().await.cut_after(5),
            _ => {
                call.forward()
                    .await
                    .map_json(|names| *names = json!([names[2]]))
                    .await
            }
        }
    });
    let authority = reqwest::Certificate::from_pem(proxy.ca_pem.as_bytes()).unwrap();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([authority])
        .build()
        .unwrap();
    let url = |path| format!("{}/{path}", couch.with_credentials(&proxy.url));
    let list = || client.get(url("_all_dbs")).send();

    assert_eq!(
        client.put(url("before")).send().await.unwrap().status(),
        503
    );
    assert!(client.put(url("after")).send().await.is_err());
    assert_eq!(couch.databases().await, ["after"]);
    assert!(list().await.unwrap().bytes().await.is_err());
    proxy.go_down().await;
    assert!(list().await.is_err());
    proxy.come_back();
    let response = list().await.unwrap();
    assert_eq!(response.headers()["date"], "Tue, 06 May 2031 07:08:09 GMT");
    assert_eq!(response.text().await.unwrap(), r#"["after"]"#);
}

#[tokio::test]
async fn signed_requests_pass_through_the_proxy() {
    let bucket = Bucket::create().await;
    let proxy = Proxy::start(&bucket.endpoint).await;
    let config = bucket.client.config().to_builder().endpoint_url(&proxy.url);
    let proxied = Bucket {
        client: aws_sdk_s3::Client::from_conf(config.build()),
        ..bucket.clone()
    };
    proxied.put("a b/c+d", "bytes").await;
    assert_eq!(bucket.list("").await, ["a b/c+d"]);
    assert_eq!(proxied.get("a b/c+d").await, b"bytes");
    assert_eq!(proxy.count("PUT", "/a%20b/"), 1);
}

#[tokio::test]
async fn the_api_server_refuses_unknown_fields() {
    let namespace = Namespace::create().await;
    let yaml = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {b: c}}";
    namespace.apply(yaml).await.unwrap();
    let read = namespace
        .kubectl(["get", "configmap", "a", "-o", "json"])
        .run()
        .await
        .success();
    assert_eq!(read.json()["data"], json!({"b": "c"}));
    let refusal = namespace
        .apply(&yaml.replace(" data", " date"))
        .await
        .unwrap_err();
    assert!(refusal.contains("date"), "{refusal}");
}

#[tokio::test]
async fn a_wiped_node_rejoins_the_cluster() {
    let cluster = CouchCluster::lease().await;
    let [first, _, third] = &cluster.nodes;
    first.seed("orders", Dataset::new(Shape::Orders, 10)).await;
    assert_eq!(first.get("orders").await["cluster"]["n"], 3);
    third.wipe().await;
    assert!(!third.data_directory().exists());
    third.start().await;
    cluster.connected().await;
    assert_eq!(third.databases().await, ["orders"]);
}
