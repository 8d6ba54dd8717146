use serde_json::json;

use super::*;

const VIEWS: &str = r#"---
apiVersion: v1
kind: ConfigMap
metadata: {name: views}
data:
  sales.json: '{"views": {"all": {"map": "function (doc) { emit(doc._id) }"}}}'
"#;
const FROM_VIEWS: &str = "period: Year, designDocs: {configMapRef: {name: views}}, \
    database: {security: {members: {roles: [shop]}}}";

#[tokio::test]
async fn provision_makes_the_due_boxes_once_with_their_design_docs_and_security() {
    let couch = CouchServer::lease().await;
    let provision = |yaml: &str| {
        command("provision", yaml)
            .couch(&couch)
            .args(["-o", "json"])
    };
    let yaml = manifests("", FROM_VIEWS);
    let refusal = provision(&yaml).run().await.failure();
    assert_says(&refusal.stderr, "no valid ConfigMap default/views");
    assert!(couch.databases().await.is_empty());

    let yaml = yaml + VIEWS;
    let report = provision(&yaml).run().await.success().json()["collections"][0].take();
    let names = couch.databases().await;
    assert_eq!(json!([report["current"], report["next"]]), json!(names));
    assert_eq!(report["created"], json!(names));
    for name in &names {
        let design = couch.get(&format!("{name}/_design/sales")).await;
        assert!(design["views"]["all"].is_object());
        let security = couch.get(&format!("{name}/_security")).await;
        assert_eq!(security["members"]["roles"], json!(["shop"]));
    }
    let again = provision(&yaml).run().await.success().json();
    assert_eq!(again["collections"][0]["created"], json!([]));
}

#[tokio::test]
async fn provision_stops_at_the_budget_and_serves_current_boxes_first() {
    let couch = CouchServer::lease().await;
    let yaml = manifests("budget: {maxDatabases: 4}", "period: Year, createAhead: 3");
    let yaml = yaml + &another("sales", "period: Year");
    let provision = command("provision", &yaml).couch(&couch);
    let output = provision.args(["-o", "json"]).run().await.failure();
    assert_says(&output.stderr, "the budget is 4");
    let currents = output.json()["collections"].take();
    assert_eq!(couch.databases().await, column(&currents, "current"));
}
