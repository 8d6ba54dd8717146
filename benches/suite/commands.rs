//! Each command by itself, on small and large inputs.

use serde_json::json;

use crate::measure::{Sample, Table, pipeline, runs, settle, time};
use crate::support::*;

pub async fn run(wanted: &impl Fn(&str) -> bool) {
    let mut table = Table::new("Command | Input | Time | Peak MiB");
    for (name, count) in [
        ("size/small", 1000),
        ("size/200k", 200_000),
        ("size/2m", 2_000_000),
    ] {
        if wanted(name) {
            one_database(&mut table, count).await;
        }
    }
    for (name, count) in [("query/small", 100), ("query/large", 5000)] {
        if wanted(name) {
            query(&mut table, count).await;
        }
    }
    for (name, period, count) in [
        ("plan/month", "Month", 1),
        ("plan/many", "Month", 200),
        ("plan/hour", "Hour", 1),
    ] {
        if wanted(name) {
            let plan = timebox([
                "plan",
                "-f",
                "-",
                "--at",
                "2027-01-01",
                "--until",
                "2037-01-01",
            ]);
            let sample = repeat(plan.stdin(manifests(period, count))).await;
            row(
                &mut table,
                "plan",
                &format!("10 years, {count} × {period}"),
                sample,
            );
        }
    }
}

fn row(table: &mut Table, command: &str, input: &str, Sample { seconds, mebibytes }: Sample) {
    table.row(format_args!(
        "`{command}` | {input} | {seconds:.2} s | {mebibytes:.0}"
    ));
}

async fn repeat(program: Program) -> Sample {
    let mut samples = Vec::new();
    for _ in 0..runs() {
        samples.push(time(program.clone()).await);
    }
    Sample::of(&samples)
}

/// An account, and collections named `orders`, `orders1`, `orders2`...
fn manifests(period: &str, collections: usize) -> String {
    let resource = |kind, name: String, spec| json!({"apiVersion": "timebox.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let account = json!({"url": "http://couchdb:5984", "auth": {"basic": {"secretRef": {"name": "couchdb"}}}, "budget": {"maxDatabases": 5000}});
    let retention =
        json!({"keep": if period == "Month" { 12 } else { 400 }, "action": "DeleteWithoutArchive"});
    let spec = json!({"accountRef": {"name": "main"}, "period": period, "retention": retention});
    let name = |at| {
        if at == 0 {
            "orders".into()
        } else {
            format!("orders{at}")
        }
    };
    let collections =
        (0..collections).map(|at| resource("TimeBoxedCollection", name(at), spec.clone()));
    [resource("CouchAccount", "main".into(), account)]
        .into_iter()
        .chain(collections)
        .map(|object| format!("---\n{object}\n"))
        .collect()
}

/// The steps that write are run once, since a second run would find its work done.
async fn one_database(table: &mut Table, count: usize) {
    let (couch, bucket) = (CouchServer::lease().await, Bucket::create().await);
    couch
        .seed("source", Dataset::new(Shape::Orders, count))
        .await;
    settle(&couch).await;
    let middle = couch
        .get("source/_all_docs?start_key=%228%22&limit=1")
        .await["rows"][0]["id"]
        .take();
    let (location, input) = (bucket.location("archives"), format!("{count} orders"));
    let command = |args: &[&str]| timebox(args).couch(&couch).bucket(&bucket);
    let reading = |args: &[&str]| command(args).args(["--from", &location, "--db", "source"]);

    row(
        table,
        "archive",
        &input,
        time(command(&["archive", "--db", "source", "--to", &location])).await,
    );
    row(
        table,
        "restore",
        &input,
        time(reading(&["restore", "--as", "copy"])).await,
    );
    couch.delete_database("copy").await;
    row(
        table,
        "get",
        &input,
        repeat(reading(&["get", middle.as_str().unwrap()])).await,
    );
    row(table, "verify", &input, repeat(reading(&["verify"])).await);
    let export = pipeline(r#"exec "$@" >/dev/null"#)
        .arg(env!("CARGO_BIN_EXE_timebox"))
        .bucket(&bucket);
    row(
        table,
        "export",
        &input,
        repeat(export.args(["export", "--from", &location, "--db", "source"])).await,
    );
    row(table, "doctor", &input, repeat(command(&["doctor"])).await);
    if count <= 200_000 {
        row(
            table,
            "verify --live",
            &input,
            time(reading(&["verify", "--live"])).await,
        );
        let yaml = manifests("Day", 1).replace(r#""keep":400"#, r#""keep":10000"#);
        let split = command(&[
            "split",
            "--db",
            "source",
            "--time-field",
            "placed_at",
            "-f",
            "-",
        ]);
        row(
            table,
            "split",
            &format!("{input}, 30 boxes"),
            time(split.stdin(yaml)).await,
        );
    }
}

async fn query(table: &mut Table, count: usize) {
    let couch = CouchServer::lease().await;
    let view = json!({"views": {"by_customer": {"map": "function (doc) { emit([doc.status, doc.customer], doc.lines.length); }", "reduce": "_sum"}}});
    for month in 1..=12 {
        let name = format!("orders_2026_{month:02}");
        couch
            .seed(&name, Dataset::new(Shape::Orders, count).seed(month))
            .await;
        couch.put(&format!("{name}/_design/app"), &view).await;
        couch
            .get(&format!("{name}/_design/app/_view/by_customer"))
            .await;
    }
    for (what, flags, parameters) in [
        ("totals", &["--group-level", "1"][..], "group_level=1"),
        ("every row", &["--no-reduce"], "reduce=false"),
    ] {
        let query = timebox([
            "query",
            "-f",
            "-",
            "--since",
            "2026-01",
            "--until",
            "2026-12",
            "--view",
            "app/by_customer",
            "-o",
            "json",
        ]);
        let ours = repeat(query.args(flags).couch(&couch).stdin(manifests("Month", 1))).await;
        let one_by_one = r#"for month in {01..12}; do curl -sSf --noproxy '*' "$COUCH_URL/orders_2026_$month/_design/app/_view/by_customer?$1" || exit; done"#;
        let curl = repeat(pipeline(one_by_one).arg(parameters).couch(&couch))
            .await
            .seconds;
        let input = format!(
            "12 boxes of {count}, {what}; curl takes {curl:.2} s, or {:.1}× as long",
            curl / ours.seconds
        );
        row(table, "query", &input, ours);
    }
}
