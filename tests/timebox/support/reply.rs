//! What a proxy hook answers: the server's reply, a changed one, or one of its own.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderName};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use serde_json::Value;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(io::Error::other)
        .boxed_unsync()
}

/// Buffers a body and leaves a copy in its place.
pub async fn buffer(body: &mut Body) -> io::Result<Bytes> {
    let bytes = (&mut *body).collect().await?.to_bytes();
    *body = whole(bytes.clone());
    Ok(bytes)
}

pub struct Reply {
    /// 0 closes the connection without an answer.
    pub status: u16,
    pub headers: HeaderMap,
    pub(super) body: Body,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Bytes>) -> Self {
        Self {
            status,
            headers: HeaderMap::new(),
            body: whole(body),
        }
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self::new(status, body.to_string()).header("content-type", "application/json")
    }

    pub fn couch_error(status: u16, error: &str, reason: &str) -> Self {
        Self::json(
            status,
            &serde_json::json!({"error": error, "reason": reason}),
        )
    }

    pub fn s3_error(status: u16, code: &str, message: &str) -> Self {
        let xml = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
        Self::new(status, xml).header("content-type", "application/xml")
    }

    /// Closes the connection without an answer.
    pub fn hang_up() -> Self {
        Self::new(0, "")
    }

    /// Never answers.
    pub async fn stall() -> Self {
        std::future::pending().await
    }

    /// A body that never ends, with a space after each `pause`.
    pub fn trickle(pause: Duration) -> Self {
        let spaces = stream::repeat(()).then(move |()| async move {
            tokio::time::sleep(pause).await;
            Ok(Frame::data(Bytes::from_static(b" ")))
        });
        let body = StreamBody::new(spaces).boxed_unsync();
        Self {
            body,
            ..Self::new(200, "")
        }
    }

    pub fn header(mut self, name: &str, value: impl AsRef<str>) -> Self {
        let name: HeaderName = name.parse().unwrap();
        self.headers.insert(name, value.as_ref().parse().unwrap());
        self
    }

    /// The whole body, which the client still gets.
    pub async fn bytes(&mut self) -> Bytes {
        buffer(&mut self.body).await.unwrap_or_else(|_| {
            self.status = 0;
            Bytes::new()
        })
    }

    /// Replaces the body and corrects its length, so that the reply looks whole.
    pub async fn map_body<B: Into<Bytes>>(mut self, change: impl FnOnce(Bytes) -> B) -> Self {
        self.body = whole(change(self.bytes().await));
        self.headers.remove("content-length");
        self
    }

    /// Edits a JSON body, say to drop a row. Numbers are printed anew; `map_body` keeps them.
    pub async fn map_json(self, change: impl FnOnce(&mut Value)) -> Self {
        self.map_body(|bytes| match serde_json::from_slice(&bytes) {
            Ok(mut value) => {
                change(&mut value);
                value.to_string().into()
            }
            Err(_) => bytes,
        })
        .await
    }

    /// Sends at most `length` bytes of the body, then breaks the connection.
    pub fn cut_after(self, length: usize) -> Self {
        let cut = stream::once(async {
            // hyper discards what it has not flushed when a body fails.
            tokio::time::sleep(Duration::from_millis(10)).await;
            Err(io::Error::other("cut by the test"))
        });
        self.truncate(length, cut.boxed())
    }

    /// Sends at most `length` bytes of the body, then nothing, with the connection open.
    pub fn stall_after(self, length: usize) -> Self {
        self.truncate(length, stream::pending().boxed())
    }

    fn truncate(self, length: usize, ending: BoxStream<'static, io::Result<Bytes>>) -> Self {
        let mut left = length;
        let start = self.body.into_data_stream().map_ok(move |mut chunk| {
            chunk.truncate(left);
            left -= chunk.len();
            chunk
        });
        let body = StreamBody::new(start.chain(ending).map_ok(Frame::data)).boxed_unsync();
        Self { body, ..self }
    }
}
