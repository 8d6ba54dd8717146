//! Archives in S3, on stores that differ from AWS and on stores that fail.

use std::time::Duration;

use aws_sdk_s3::types::{ObjectLockMode, ServerSideEncryption};
use timebox::store::{LockMode, ObjectLock, S3Credentials, S3Settings, Tier};

use super::*;

fn settings(bucket: &Bucket, endpoint: &str) -> S3Settings {
    S3Settings {
        endpoint: Some(endpoint.to_owned()),
        region: Some(bucket.region.clone()),
        credentials: Some(S3Credentials {
            access_key_id: bucket.access_key.clone(),
            secret_access_key: format!("{}\n", bucket.secret_key).into(),
            session_token: None,
        }),
        ..S3Settings::new(&bucket.name, "/couch+db/")
    }
}

/// A bucket behind a proxy.
struct Remote {
    bucket: Bucket,
    proxy: Proxy,
}

impl Remote {
    async fn new(bucket: Bucket) -> Self {
        Self {
            proxy: Proxy::start(&bucket.endpoint).await,
            bucket,
        }
    }

    async fn store(&self) -> Store {
        Store::s3(settings(&self.bucket, &self.proxy.url))
            .await
            .unwrap()
    }

    fn command(&self, name: &str, site: &Site) -> Program {
        timebox([
            name,
            if name == "archive" { "--to" } else { "--from" },
            &self.bucket.location("couch+db"),
        ])
        .couch(&site.couch)
        .bucket(&self.bucket)
        .env("AWS_ENDPOINT_URL", &self.proxy.url)
    }
}

#[tokio::test]
async fn a_killed_archive_leaves_no_manifest_and_resumes_and_get_reads_one_part() {
    let (site, remote) = (
        Site::with_three_parts().await,
        Remote::new(Bucket::create().await).await,
    );
    remote.proxy.hook(|call| async move {
        match call.is("PUT", "part-000003.jsonl.zst") {
            true => Reply::stall().await,
            false => call.forward().await,
        }
    });
    let archive = remote.command("archive", &site).args(["--db", DB]);
    let running = archive.clone().spawn();
    until(
        "the third part",
        async || remote.proxy.count("PUT", "part-000003"),
        |count| *count > 0,
    )
    .await;
    running.kill().await;
    assert_eq!(remote.bucket.list("").await.len(), 2);

    remote.proxy.pass_through();
    remote.proxy.take_log();
    archive.run().await.success();
    assert_eq!(
        [1, 2, 3].map(|n| remote.proxy.count("PUT", &format!("part-00000{n}"))),
        [0, 0, 1]
    );
    remote
        .command("verify", &site)
        .args(["--db", DB, "--live"])
        .run()
        .await
        .success();

    site.couch
        .seed("other", Dataset::new(Shape::Readings, 1))
        .await;
    site.couch.put("other/d20", &json!({"text": "other"})).await;
    remote
        .command("archive", &site)
        .args(["--db", "other"])
        .run()
        .await
        .success();
    remote.proxy.take_log();
    let found = remote
        .command("get", &site)
        .args(["d20", "-o", "json"])
        .run()
        .await
        .success()
        .json();
    assert_eq!(
        [&found[0]["database"], &found[1]["revisions"][0]["text"]],
        [DB, "other"]
    );
    assert_eq!(remote.proxy.count("GET", "/part-"), 2);
    let absent = remote
        .command("get", &site)
        .args(["--db", DB, "zzz"])
        .run()
        .await;
    assert_says(&absent.failure().stderr, "is in none");
    assert_eq!(remote.proxy.count("GET", "/part-"), 2);
}

#[tokio::test]
async fn uploads_work_without_trailers_conditions_or_md5_etags() {
    let (site, remote) = (
        Site::with(Shape::Churn, 20).await,
        Remote::new(Bucket::create().await).await,
    );
    remote.proxy.hook(|call| async move {
        let is_unknown = |name: &str| {
            ["checksum", "trailer", "if-none-match"]
                .iter()
                .any(|word| name.contains(word))
        };
        let is_chunked = call
            .header("x-amz-content-sha256")
            .is_some_and(|hash| hash.contains("STREAMING"));
        if is_chunked || call.headers.keys().any(|name| is_unknown(name.as_str())) {
            return Reply::s3_error(
                501,
                "NotImplemented",
                "A header implies functionality that is not implemented",
            );
        }
        call.forward().await.header("etag", "\"opaque\"")
    });
    let store = remote.store().await;
    store.probe().await.unwrap();
    let verified = site.ensure_in(&store).await.unwrap();
    assert!(verified.objects_exist(&store).await.unwrap());
    for text in ["first", "second"] {
        store.put("object", text.into(), Tier::Data).await.unwrap();
    }
    assert_eq!(remote.bucket.get("couch+db/object").await, b"first");

    verified
        .store_receipt(&store, "2030-01-02T03:04:05Z".parse().unwrap())
        .await
        .unwrap();
    assert_says(
        &remote.command("ls", &site).run().await.success().stdout,
        "database deleted 2030-01-02",
    );
}

#[tokio::test]
async fn locked_and_encrypted_objects_outlive_being_overwritten() {
    let (site, remote) = (
        Site::with(Shape::Churn, 20).await,
        Remote::new(Bucket::create_with_object_lock().await).await,
    );
    let options = [
        "--db",
        DB,
        "--lock-for",
        "1h",
        "--sse-kms-key-id",
        Bucket::KMS_KEY,
    ];
    remote
        .command("archive", &site)
        .args(options)
        .run()
        .await
        .success();
    let (bucket, keys) = (&remote.bucket, remote.bucket.list("").await);
    for key in &keys {
        let head = bucket
            .client
            .head_object()
            .bucket(&bucket.name)
            .key(key)
            .send()
            .await
            .unwrap();
        assert_eq!(
            head.object_lock_mode,
            Some(ObjectLockMode::Governance),
            "{key}"
        );
        assert_eq!(
            head.server_side_encryption,
            Some(ServerSideEncryption::AwsKms),
            "{key}"
        );
    }
    bucket.delete(&keys[1]).await;
    bucket.put(&keys[2], "overwritten").await;
    remote
        .command("restore", &site)
        .args(["--db", DB, "--as", "copy"])
        .run()
        .await
        .success();
    site.dump(DB).await.assert_same(&site.dump("copy").await);
    assert!(
        !site
            .ensure_in(&remote.store().await)
            .await
            .unwrap()
            .is_reused()
    );
}

#[tokio::test]
async fn a_store_that_cannot_be_read_is_not_filled_with_copies() {
    let (site, remote) = (
        Site::with(Shape::Readings, 5).await,
        Remote::new(Bucket::create().await).await,
    );
    let store = remote.store().await;
    let first = site.ensure_in(&store).await.unwrap();
    let data = remote.bucket.list("couch+db/data").await;
    let faults: [(fn() -> Reply, _); 4] = [
        (
            || Reply::s3_error(403, "AccessDenied", "Access Denied"),
            "StoreAccessDenied",
        ),
        (
            || Reply::s3_error(403, "InvalidObjectState", "archived"),
            "ArchiveInColdStorage",
        ),
        (
            || Reply::s3_error(404, "NoSuchKey", "not here"),
            "StoreError",
        ),
        (|| Reply::new(200, "a captive portal"), "StoreError"),
    ];
    for (fault, reason) in faults {
        remote.proxy.hook(move |call| async move {
            match call.method == "GET"
                && (call.path.contains("/data/") || call.path.contains("/probe/"))
            {
                true => fault(),
                false => call.forward().await,
            }
        });
        assert_eq!(site.ensure_in(&store).await.unwrap_err().reason(), reason);
    }
    remote.proxy.hook(once(
        |call| call.is("GET", "part-000001.jsonl.zst"),
        async |reply: Reply| reply.cut_after(10),
    ));
    assert_eq!(
        site.ensure_in(&store).await.unwrap().manifest(),
        first.manifest()
    );
    assert_eq!(remote.bucket.list("couch+db/data").await, data);
}

#[tokio::test]
async fn a_probe_names_what_is_wrong_and_leaves_one_object() {
    let bucket = Bucket::create_with_object_lock().await;
    let good = settings(&bucket, &bucket.endpoint);
    let probe = async |settings| Store::s3(settings).await?.probe().await;
    for _ in 0..3 {
        probe(good.clone()).await.unwrap();
    }
    let versions = bucket
        .client
        .list_object_versions()
        .bucket(&bucket.name)
        .send()
        .await
        .unwrap();
    assert_eq!(versions.versions().len(), 1);

    let (closed, unlocked) = (ClosedPort::reserve(), Bucket::create().await.name);
    let wrong = S3Credentials {
        secret_access_key: "wrong-secret".into(),
        ..good.credentials.clone().unwrap()
    };
    let object_lock = Some(ObjectLock {
        mode: LockMode::Governance,
        retain_for: Duration::from_secs(60),
    });
    for (settings, reason) in [
        (
            S3Settings {
                bucket: "absent".into(),
                ..good.clone()
            },
            "BucketNotFound",
        ),
        (
            S3Settings {
                credentials: Some(wrong),
                ..good.clone()
            },
            "StoreAccessDenied",
        ),
        (
            S3Settings {
                endpoint: Some(closed.url()),
                ..good.clone()
            },
            "StoreUnreachable",
        ),
        (
            S3Settings {
                bucket: unlocked,
                object_lock,
                ..good.clone()
            },
            "StoreError",
        ),
        (
            S3Settings {
                storage_class: Some("GLACIER".into()),
                ..good.clone()
            },
            "InvalidStoreSettings",
        ),
        (
            S3Settings {
                prefix: "a/../b".into(),
                ..good.clone()
            },
            "InvalidStoreSettings",
        ),
        (
            S3Settings {
                ca: Some(b"not PEM".into()),
                ..good.clone()
            },
            "InvalidStoreSettings",
        ),
    ] {
        let error = probe(settings).await.unwrap_err();
        assert_eq!(error.reason(), reason, "{error}");
        assert!(!error.to_string().contains("wrong-secret"));
    }
}

#[tokio::test]
async fn a_private_ca_and_the_proxy_variables_are_honoured() {
    let bucket = Bucket::create().await;
    let ls = timebox(["ls", "--from", &bucket.location("")]).bucket(&bucket);
    let secured = Proxy::start_tls(&bucket.endpoint).await;
    let ca = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &ca,
        format!("\u{feff}{}", secured.ca_pem.replace('\n', "\r\n")),
    )
    .unwrap();
    ls.clone()
        .env("AWS_ENDPOINT_URL", &secured.url)
        .env("AWS_CA_BUNDLE", ca.path())
        .run()
        .await
        .success();

    let proxy = Proxy::start(&bucket.endpoint).await;
    let ls = ls.env("HTTP_PROXY", &proxy.url);
    ls.clone().run().await.success();
    assert_eq!(proxy.take_log().len(), 1);
    ls.env("NO_PROXY", "127.0.0.1").run().await.success();
    assert_eq!(proxy.take_log().len(), 0);
}

#[tokio::test]
async fn a_collection_supplies_the_server_the_bucket_and_the_owner() {
    let (couch, bucket, namespace) =
        tokio::join!(CouchServer::lease(), Bucket::create(), Namespace::create());
    namespace.couch_secret("couchdb", &couch).await;
    namespace.bucket_secret("bucket", &bucket).await;
    let s3 = json!({"bucket": bucket.name, "endpoint": bucket.endpoint, "region": bucket.region, "secretRef": {"name": "bucket"}});
    for (kind, name, spec) in [
        (
            "CouchAccount",
            "main",
            json!({"url": couch.url, "auth": {"basic": {"secretRef": {"name": "couchdb"}}}}),
        ),
        (
            "TimeBoxedCollection",
            "orders",
            json!({"accountRef": {"name": "main"}, "period": "Month", "archive": {"s3": s3}}),
        ),
    ] {
        let resource = json!({"apiVersion": "timebox.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        namespace.apply(&resource.to_string()).await.unwrap();
    }
    let db = "orders_2025_03";
    couch.seed(db, Dataset::new(Shape::Readings, 3)).await;
    let run = async |name| {
        let command = timebox([
            name,
            "--collection",
            "orders",
            "-n",
            &namespace.name,
            "--db",
            db,
            "-o",
            "json",
        ]);
        command.kube(&namespace).run().await.success().json()
    };
    assert_eq!(
        run("archive").await["period"]["start"],
        "2025-03-01T00:00:00Z"
    );
    couch.delete_database(db).await;
    assert_eq!(run("restore").await["revisions"], 3);
    assert_eq!(
        couch.get(&format!("{db}/_local/timebox")).await["owner"]["name"],
        "orders"
    );
    assert_eq!(run("release").await["released"], true);
}
