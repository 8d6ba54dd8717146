//! A streaming proxy that injects faults in front of a real CouchDB or MinIO.
//!
//! ```ignore
//! let proxy = Proxy::start(&couch.url).await;
//! proxy.hook(|call| async move {
//!     match call.number {
//!         1 => Reply::couch_error(503, "unavailable", "before it took effect"),
//!         2 => { call.forward().await; Reply::hang_up() }
//!         3 => call.forward().await.cut_after(100),
//!         _ => call.forward().await,
//!     }
//! });
//! ```

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::future::{BoxFuture, FutureExt};
use http::{HeaderMap, Method, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio_rustls::{TlsAcceptor, rustls};

use super::reply::{Body, Reply, buffer, whole};

/// A loopback port that refuses connections, and that nothing else takes while this is alive.
pub struct ClosedPort {
    pub address: SocketAddr,
    socket: TcpSocket,
}

impl ClosedPort {
    pub fn reserve() -> Self {
        let socket = bind(([127, 0, 0, 1], 0).into());
        Self {
            address: socket.local_addr().unwrap(),
            socket,
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

/// With `SO_REUSEADDR`, a listener can share the port of a socket that only holds it.
fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

/// A request on its way. Changes to the public fields reach the server.
pub struct Call {
    /// Counts from 1, since the proxy started or its log was cleared.
    pub number: usize,
    pub method: Method,
    /// As on the wire, with its leading slash.
    pub path: String,
    /// Without the `?`.
    pub query: String,
    /// `Host` is the proxy's, as the client signed it.
    pub headers: HeaderMap,
    body: Body,
    shared: Arc<Shared>,
}

impl Call {
    pub fn is(&self, method: &str, path_end: &str) -> bool {
        self.method == method && self.path.ends_with(path_end)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// A query parameter, decoded.
    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.query.as_bytes());
        pairs
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    }

    /// The whole body, which the server still gets.
    pub async fn body(&mut self) -> Bytes {
        match buffer(&mut self.body).await {
            Ok(bytes) => bytes,
            // The client has gone, and half a request must not be passed on as a whole one.
            Err(_) => std::future::pending().await,
        }
    }

    /// The body as JSON, gunzipped if need be, or null.
    pub async fn json(&mut self) -> Value {
        let bytes = self.body().await;
        let parsed = match self.header("content-encoding") {
            Some("gzip") => serde_json::from_reader(io::BufReader::new(
                flate2::read::GzDecoder::new(&bytes[..]),
            )),
            _ => serde_json::from_slice(&bytes),
        };
        parsed.unwrap_or_default()
    }

    pub fn set_body(&mut self, bytes: impl Into<Bytes>) {
        self.headers.remove("content-length");
        self.headers.remove("content-encoding");
        self.body = whole(bytes);
    }

    /// Passes the request to the server, and returns when its headers arrive.
    pub async fn forward(self) -> Reply {
        let separator = if self.query.is_empty() { "" } else { "?" };
        let uri = format!(
            "{}{}{separator}{}",
            self.shared.upstream.lock(),
            self.path,
            self.query
        );
        let mut request = Request::builder()
            .method(self.method)
            .uri(uri)
            .body(self.body)
            .unwrap();
        *request.headers_mut() = self.headers;
        let Ok(response) = self.shared.client.request(request).await else {
            return Reply::hang_up();
        };
        let (mut head, body) = response.into_parts();
        head.headers.remove("transfer-encoding");
        let body = body.map_err(io::Error::other).boxed_unsync();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Logged {
    pub number: usize,
    pub method: Method,
    pub path: String,
    pub query: String,
    pub headers: HeaderMap,
}

type Hook = Arc<dyn Fn(Call) -> BoxFuture<'static, Reply> + Send + Sync>;
type Clock = Arc<dyn Fn() -> DateTime<Utc> + Send + Sync>;

struct Shared {
    upstream: Mutex<String>,
    client: Client<HttpConnector, Body>,
    hook: Mutex<Option<Hook>>,
    clock: Mutex<Option<Clock>>,
    log: Mutex<Vec<Logged>>,
    tls: Option<TlsAcceptor>,
}

/// Runs on the test's own runtime, so the test must not block its thread. Stops when dropped.
pub struct Proxy {
    pub url: String,
    /// The PEM certificate of the private authority, or empty without TLS.
    pub ca_pem: String,
    port: ClosedPort,
    shared: Arc<Shared>,
    listener: Mutex<JoinSet<()>>,
}

impl Proxy {
    /// `upstream` is a URL without credentials, such as `couch.url` or `bucket.endpoint`.
    pub async fn start(upstream: &str) -> Self {
        Self::new(upstream, None, String::new())
    }

    /// Serves HTTPS with a certificate from a new private authority.
    pub async fn start_tls(upstream: &str) -> Self {
        let (acceptor, ca_pem) = private_tls();
        Self::new(upstream, Some(acceptor), ca_pem)
    }

    fn new(upstream: &str, tls: Option<TlsAcceptor>, ca_pem: String) -> Self {
        let port = ClosedPort::reserve();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let shared = Arc::new(Shared {
            upstream: Mutex::new(upstream.to_owned()),
            client: Client::builder(TokioExecutor::new()).build(connector),
            hook: Mutex::default(),
            clock: Mutex::default(),
            log: Mutex::default(),
            tls,
        });
        let url = format!("{scheme}://{}", port.address);
        let proxy = Self {
            url,
            ca_pem,
            port,
            shared,
            listener: Mutex::default(),
        };
        proxy.come_back();
        proxy
    }

    /// Gives every later request to `hook`, in place of any earlier hook.
    pub fn hook<F>(&self, hook: impl Fn(Call) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        *self.shared.hook.lock() = Some(Arc::new(move |call| hook(call).boxed()));
    }

    /// Removes the hook.
    pub fn pass_through(&self) {
        *self.shared.hook.lock() = None;
    }

    /// Sets the `Date` header of every reply, whichever hook is in place.
    pub fn set_date(&self, clock: impl Fn() -> DateTime<Utc> + Send + Sync + 'static) {
        *self.shared.clock.lock() = Some(Arc::new(clock));
    }

    /// Sends later requests elsewhere, as a load balancer might.
    pub fn set_upstream(&self, upstream: &str) {
        *self.shared.upstream.lock() = upstream.to_owned();
    }

    pub fn log(&self) -> Vec<Logged> {
        self.shared.log.lock().clone()
    }

    /// Returns the log, empties it and restarts the numbering.
    pub fn take_log(&self) -> Vec<Logged> {
        std::mem::take(&mut self.shared.log.lock())
    }

    /// How many logged requests have this method and a path that contains `text`.
    pub fn count(&self, method: &str, text: &str) -> usize {
        let log = self.shared.log.lock();
        log.iter()
            .filter(|call| call.method == method && call.path.contains(text))
            .count()
    }

    /// Breaks every connection and refuses new ones.
    pub async fn go_down(&self) {
        let mut listener = std::mem::take(&mut *self.listener.lock());
        listener.shutdown().await;
    }

    /// Listens again, on the same port.
    pub fn come_back(&self) {
        let listener = bind(self.port.address).listen(1024).unwrap();
        self.listener
            .lock()
            .spawn(accept(listener, self.shared.clone()));
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let shared = shared.clone();
        connections.spawn(async move {
            stream.set_nodelay(true)?;
            match shared.tls.clone() {
                Some(tls) => serve(tls.accept(stream).await?, shared).await,
                None => serve(stream, shared).await,
            }
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, shared: Arc<Shared>) -> io::Result<()> {
    let service = hyper::service::service_fn(move |request| answer(request, shared.clone()));
    let connection =
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    connection.await.map_err(io::Error::other)
}

async fn answer(request: Request<Incoming>, shared: Arc<Shared>) -> io::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let logged = {
        let mut log = shared.log.lock();
        let logged = Logged {
            number: log.len() + 1,
            method: head.method,
            path: head.uri.path().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            headers: head.headers,
        };
        log.push(logged.clone());
        logged
    };
    let Logged {
        number,
        method,
        path,
        query,
        headers,
    } = logged;
    let body = body.map_err(io::Error::other).boxed_unsync();
    let call = Call {
        number,
        method,
        path,
        query,
        headers,
        body,
        shared: shared.clone(),
    };

    let hook = shared.hook.lock().clone();
    let mut reply = match hook {
        Some(hook) => hook(call).await,
        None => call.forward().await,
    };
    if let Some(clock) = shared.clock.lock().clone() {
        reply = reply.header(
            "date",
            clock().format("%a, %d %b %Y %H:%M:%S GMT").to_string(),
        );
    }
    // Status 0 is invalid, and the error makes hyper close the connection.
    let mut response = Response::builder()
        .status(reply.status)
        .body(reply.body)
        .map_err(io::Error::other)?;
    *response.headers_mut() = reply.headers;
    Ok(response)
}

fn private_tls() -> (TlsAcceptor, String) {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(rcgen::DnType::CommonName, "Test authority");
    let authority =
        rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap())
            .unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let names =
        rcgen::CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()]).unwrap();
    let certificate = names.signed_by(&key, &authority).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())
        .unwrap();
    (Arc::new(config).into(), authority.pem())
}
