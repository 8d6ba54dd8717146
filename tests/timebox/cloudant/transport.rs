//! The way to the server: TLS, gateways, proxies and redirects, and what a bad reply can do.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use timebox::couch::{Couch, Credentials, Error, Settings};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::iam::Iam;
use super::{TODAY, ready_reason};
use crate::rig::*;
use crate::support::*;

/// A server with one small database, `orders`.
async fn server() -> CouchServer {
    let couch = CouchServer::lease().await;
    couch.seed("orders", Dataset::new(Shape::Orders, 3)).await;
    couch
}

async fn archive(url: &str, adjust: impl FnOnce(Program) -> Program) -> Output {
    let directory = tempfile::tempdir().unwrap();
    let program = timebox(["archive", "--db", "orders", "--to", "archives"]);
    adjust(program.env("COUCH_URL", url).current_dir(directory.path()))
        .run()
        .await
}

#[tokio::test]
async fn the_operator_works_through_a_gateway_with_a_path_and_a_private_authority() {
    let mut rig = Rig::at(TODAY).await;
    let gateway = Proxy::start_tls(&rig.couch.url).await;
    // As nginx treats `location /db/couch/`.
    gateway.hook(|mut call| async move {
        let Some(rest) = call.path.strip_prefix("/db/couch/") else {
            return Reply::new(301, "").header("location", "/db/couch/");
        };
        call.path = format!("/{rest}");
        call.forward().await
    });
    let url = format!("{}/db/couch", gateway.url);
    rig.account(json!({"url": url})).await;
    rig.collection("orders", json!({})).await;
    rig.start();
    let ready = rig.reason("orders", "Ready", "ServerUnreachable").await;
    assert_mentions(&ready["message"], "tls.caSecretRef");
    assert_eq!(gateway.log().len(), 0);

    rig.namespace
        .secret("ca", &[("ca.crt", "not a certificate")])
        .await;
    rig.account(json!({"url": url, "tls": {"caSecretRef": {"name": "ca"}}}))
        .await;
    ready_reason(&rig.namespace, "CouchAccount", "main", "InvalidSettings").await;
    rig.namespace
        .secret("ca", &[("ca.crt", &gateway.ca_pem)])
        .await;
    rig.databases(&["orders_2025_06", "orders_2025_07"]).await;
}

/// An HTTP proxy that tunnels to `target` only, and notes the head of each request.
async fn tunnel(target: String) -> (String, Arc<Mutex<Vec<String>>>, JoinSet<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let heads = Arc::<Mutex<Vec<String>>>::default();
    let (noted, mut task) = (heads.clone(), JoinSet::new());
    task.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            let (noted, target) = (noted.clone(), target.clone());
            connections.spawn(async move {
                let (mut client, mut head) = (BufReader::new(stream), String::new());
                while client.read_line(&mut head).await? > "\r\n".len() {}
                noted.lock().push(head);
                let mut server = TcpStream::connect(target).await?;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    (address, heads, task)
}

#[tokio::test]
async fn https_proxy_carries_the_traffic_unless_no_proxy_names_the_host() {
    let couch = server().await;
    let front = Proxy::start_tls(&couch.url).await;
    let target = front.url.trim_start_matches("https://");
    let (address, heads, _task) = tunnel(target.into()).await;
    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &ca,
        format!("\u{feff}{}", front.ca_pem.replace('\n', "\r\n")),
    )
    .unwrap();
    let through = async |proxy: &str, no_proxy: &str| {
        let variables = [("HTTPS_PROXY", proxy), ("NO_PROXY", no_proxy)];
        let url = couch.with_credentials(&front.url);
        archive(&url, |it| {
            it.arg("--ca-file").arg(ca.path()).envs(variables)
        })
        .await
    };

    let proxy = format!("http://me:proxy@{address}");
    through(&proxy, "localhost, 127.0.0.1").await.success();
    assert_eq!(heads.lock().len(), 0);
    through(&proxy, "localhost").await.success();
    let head = heads.lock()[0].to_lowercase();
    assert!(head.starts_with(&format!("connect {target} ")), "{head}");
    assert!(
        head.contains("\nproxy-authorization: ") && !head.contains("\nauthorization"),
        "{head}"
    );

    let failed = through(&ClosedPort::reserve().url(), "").await.failure();
    assert!(failed.stderr.contains("HTTPS_PROXY"), "{failed:?}");
}

#[tokio::test]
async fn no_redirect_is_followed_so_no_credentials_reach_another_host() {
    let couch = server().await;
    let (front, elsewhere) = tokio::join!(Proxy::start(&couch.url), Proxy::start(&couch.url));
    for status in [301, 302, 307, 308] {
        let location = elsewhere.url.clone();
        front.hook(move |_| {
            std::future::ready(Reply::new(status, "").header("location", &location))
        });
        let failed = archive(&couch.with_credentials(&front.url), |it| it)
            .await
            .failure();
        assert!(
            failed
                .stderr
                .contains(&format!("use the final URL, {}", elsewhere.url)),
            "{failed:?}"
        );
    }
    // A 308 would repeat the form, with the API key in it.
    let iam = Iam::start().await;
    let redirected = |it: Program| it.envs(iam.env()).env("CLOUDANT_IAM_TOKEN_URL", &front.url);
    let failed = archive(&couch.url, redirected).await.failure();
    assert!(failed.stderr.contains("answered 308"), "{failed:?}");
    assert_eq!(elsewhere.log().len(), 0);
}

#[tokio::test]
async fn a_reply_that_is_too_large_or_too_slow_is_given_up() {
    let server = server().await;
    let proxy = Proxy::start(&server.url).await;
    let settings = Settings::new(proxy.url.parse().unwrap(), Credentials::Anonymous);
    let couch = Couch::new(settings).unwrap();
    let ask = || couch.get(&[]).once().limit(1 << 20);

    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    std::io::Write::write_all(&mut zipped, &vec![b' '; 2 << 20]).unwrap();
    for (body, encoding) in [
        (vec![b' '; 2 << 20], "identity"),
        (zipped.finish().unwrap(), "gzip"),
    ] {
        proxy.hook(move |_| {
            std::future::ready(Reply::new(200, body.clone()).header("content-encoding", encoding))
        });
        let error = ask().json::<Value>().await.unwrap_err();
        assert!(matches!(error, Error::ReplyTooLarge { .. }), "{error}");
    }
    proxy.hook(|_| async { Reply::couch_error(500, "crash", &"line\n".repeat(10_000)) });
    let message = ask().json::<Value>().await.unwrap_err().to_string();
    assert!(message.len() < 400 && !message.contains('\n'), "{message}");

    let impatient = || ask().patience(Duration::from_millis(100)).json::<Value>();
    proxy.hook(|_| Reply::stall());
    assert!(
        impatient()
            .await
            .unwrap_err()
            .to_string()
            .contains("no answer within 100ms")
    );
    proxy.hook(|call| async { call.forward().await.stall_after(5) });
    assert!(impatient().await.unwrap_err().is_transient());
    proxy.hook(|_| async { Reply::trickle(Duration::from_millis(10)) });
    assert!(impatient().await.unwrap_err().is_transient());
}

#[tokio::test]
async fn an_error_names_the_request_and_the_trace_repeats_it_with_curl() {
    let couch = server().await;
    let proxy = Proxy::start(&couch.url).await;
    proxy.hook(|call| async move {
        match call.is("POST", "/_all_docs") {
            true => Reply::couch_error(400, "bad_request", "not today")
                .header("x-couch-request-id", "f00d"),
            false => call.forward().await,
        }
    });
    let url = couch.with_credentials(&proxy.url);
    assert!(!archive(&url, |it| it).await.stderr.contains("curl"));
    proxy.take_log();
    let trace = archive(&url, |it| it.arg("--trace-http"))
        .await
        .failure()
        .stderr;
    assert!(
        trace.contains(
            "POST /orders/_all_docs answered 400 bad_request: not today (request id f00d)"
        ),
        "{trace}"
    );
    let commands: Vec<_> = trace
        .lines()
        .filter_map(|line| Some(&line[line.find("curl ")?..]))
        .collect();
    assert_eq!(commands.len(), proxy.log().len());

    proxy.pass_through();
    let command = commands
        .iter()
        .find(|it| it.contains("/_all_docs"))
        .unwrap();
    let line = format!(r#"{command} --user "$0""#);
    let user = format!("{}:{}", couch.user, couch.password);
    let page = Program::new("sh")
        .args(["-c", &line, &user])
        .run()
        .await
        .success()
        .json();
    assert_eq!(page["rows"][2]["doc"]["type"], "order");
}
