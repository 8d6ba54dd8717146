//! Writes revisions to a database, in batches bounded by bytes and by Cloudant's quota.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Attachment, Error, Revision, Task};
use crate::couch::{Class, Database};
use crate::progress::Progress;

/// CouchDB spends more on each document in batches of half or twice this size.
const DOCUMENTS_PER_BATCH: usize = 500;
/// Under the 1 MB that proxies commonly allow a request.
const BATCH_BYTES: usize = 990_000;
const BYTES_IN_FLIGHT: usize = 12 << 20;
const UPLOAD_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edits {
    /// Each document keeps its `_rev`, as in replication.
    Existing,
    /// The server gives revisions, and a document that is already there is left as it is.
    New,
}

/// Call [`Self::flush`] at the end: dropping it abandons what is not yet written.
pub struct Writer {
    target: Target,
    batch: Vec<Bytes>,
    batch_bytes: usize,
    in_flight: VecDeque<Sent>,
    pushed: u64,
    written: u64,
    progress: Progress,
}

struct Sent {
    task: Task<Result<(), Error>>,
    count: usize,
    bytes: usize,
}

#[derive(Clone)]
struct Target {
    db: Database,
    edits: Edits,
    /// Lowered whenever the server finds a batch too large.
    most_bytes: Arc<AtomicUsize>,
}

impl Writer {
    /// `progress` advances by each document written.
    pub fn new(db: &Database, edits: Edits, progress: &Progress) -> Self {
        Self {
            target: Target {
                db: db.background(),
                edits,
                most_bytes: Arc::new(BATCH_BYTES.into()),
            },
            batch: Vec::new(),
            batch_bytes: 0,
            in_flight: VecDeque::new(),
            pushed: 0,
            written: 0,
            progress: progress.clone(),
        }
    }

    /// How many documents [`Self::push`] has taken.
    pub fn pushed(&self) -> u64 {
        self.pushed
    }

    /// How many of them, counted from the first, the server is known to have accepted.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Takes one document with its attachments inline. An error may be an earlier document's.
    pub async fn push(&mut self, json: Bytes) -> Result<(), Error> {
        let most = self
            .target
            .db
            .couch()
            .batch_size(Class::Write, DOCUMENTS_PER_BATCH);
        if self.batch.len() >= most
            || self.batch_bytes + json.len() > self.target.most_bytes.load(Relaxed)
        {
            self.send().await?;
        }
        self.pushed += 1;
        self.batch_bytes += json.len() + 1;
        self.batch.push(json);
        Ok(())
    }

    /// Sends what it has, and writes later documents to `db`.
    pub async fn turn_to(&mut self, db: &Database) -> Result<(), Error> {
        self.send().await?;
        self.target.db = db.background();
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        self.send().await?;
        while !self.in_flight.is_empty() {
            self.finish_oldest().await?;
        }
        Ok(())
    }

    async fn send(&mut self) -> Result<(), Error> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let window = self.target.db.couch().limits().concurrency as usize + 1;
        loop {
            let bytes: usize = self.in_flight.iter().map(|sent| sent.bytes).sum();
            if bytes == 0
                || (self.in_flight.len() < window && bytes + self.batch_bytes <= BYTES_IN_FLIGHT)
            {
                break;
            }
            self.finish_oldest().await?;
        }
        let (batch, bytes) = (
            std::mem::take(&mut self.batch),
            std::mem::take(&mut self.batch_bytes),
        );
        let count = batch.len();
        let task = Task::spawn(self.target.clone().write(batch));
        self.in_flight.push_back(Sent { task, count, bytes });
        Ok(())
    }

    async fn finish_oldest(&mut self) -> Result<(), Error> {
        if let Some(Sent { task, count, .. }) = self.in_flight.pop_front() {
            task.finish().await?;
            self.written += count as u64;
            self.progress.advance(count as u64);
        }
        Ok(())
    }

    /// Writes a revision whose attachments are stubs with exact lengths. `open` gives the bytes
    /// of each, and may be asked again after a failure.
    pub async fn stream(
        &mut self,
        revision: &Revision,
        open: impl Fn(&str, &Attachment) -> BoxStream<'static, Result<Bytes, Error>>,
    ) -> Result<(), Error> {
        let mut attempts = 1;
        loop {
            match upload(&self.target.db, revision, &open).await {
                Err(Error::Couch(error)) if error.is_transient() && attempts < UPLOAD_ATTEMPTS => {
                    attempts += 1
                }
                outcome => return outcome.map(|()| self.progress.advance(1)),
            }
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }
}

impl Target {
    async fn write(self, batch: Vec<Bytes>) -> Result<(), Error> {
        let mut pieces = vec![&batch[..]];
        while let Some(piece) = pieces.pop() {
            match self.post(piece).await {
                Err(Error::Couch(error)) if error.status() == Some(413) && piece.len() > 1 => {
                    let bytes: usize = piece.iter().map(Bytes::len).sum();
                    self.most_bytes.fetch_min(bytes / 2, Relaxed);
                    let (early, late) = piece.split_at(piece.len() / 2);
                    pieces.extend([late, early]);
                }
                Err(Error::Couch(error)) if error.status() == Some(413) => {
                    let document =
                        Revision::parse_line(&[b"[", &piece[0][..], b"]"].concat().into());
                    let id = document
                        .ok()
                        .and_then(|mut one| one.pop())
                        .map(|one| one.id);
                    let reason = format!(
                        "{error}; raise the server's limit on the size of a document or a request"
                    );
                    return Err(self.rejected(1, id.unwrap_or_default(), reason));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn post(&self, documents: &[Bytes]) -> Result<(), Error> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Row {
            id: String,
            error: Option<String>,
            reason: serde_json::Value,
        }

        let start = format!(r#"{{"new_edits":{},"docs":["#, self.edits == Edits::New);
        let listed = itertools::intersperse(documents.iter().map(|json| &json[..]), b",");
        let pieces: Vec<&[u8]> = [start.as_bytes()]
            .into_iter()
            .chain(listed)
            .chain([&b"]}"[..]])
            .collect();
        let request = self.db.post(&["_bulk_docs"]).body(pieces.concat());
        // A refused document is a row under status 201.
        let mut rows: Vec<Row> = request.cost(Class::Write, documents.len()).json().await?;
        let is_there = |error: &str| self.edits == Edits::New && error == "conflict";
        rows.retain(|row| row.error.as_deref().is_some_and(|error| !is_there(error)));
        match rows.first() {
            Some(Row { id, error, reason }) => {
                let reason = format!(
                    "{}: {:.300}",
                    error.as_deref().unwrap_or_default(),
                    reason.to_string()
                );
                Err(self.rejected(rows.len(), id.clone(), reason))
            }
            None => Ok(()),
        }
    }

    fn rejected(&self, count: usize, id: String, reason: String) -> Error {
        Error::Rejected {
            database: self.db.name().to_owned(),
            count,
            id,
            reason,
        }
    }
}

async fn upload(
    db: &Database,
    revision: &Revision,
    open: &impl Fn(&str, &Attachment) -> BoxStream<'static, Result<Bytes, Error>>,
) -> Result<(), Error> {
    let boundary = uuid::Uuid::new_v4().simple().to_string();
    let document = revision.edit_attachments(|_, attachment| {
        attachment.forget_storage();
        // The digest is of the bytes as the source stored them, and a wrong one is refused.
        (attachment.follows, attachment.digest) = (true, None);
    });
    let text = |text: Bytes| (text.len() as u64, stream::iter([Ok(text)]).boxed());
    let mut pieces = vec![
        text(format!("--{boundary}\r\nContent-Type: application/json\r\n\r\n").into()),
        text(document.map_err(Error::Mismatch)?.json),
    ];
    // CouchDB matches parts to attachments by their order.
    for (name, stub) in revision.attachments().map_err(Error::Mismatch)? {
        pieces.push(text(format!("\r\n--{boundary}\r\n\r\n").into()));
        pieces.push((stub.length.unwrap_or_default(), open(&name, &stub)));
    }
    pieces.push(text(format!("\r\n--{boundary}--").into()));

    let (lengths, pieces): (Vec<u64>, Vec<_>) = pieces.into_iter().unzip();
    // The HTTP client would report a damaged chunk as a broken connection.
    let unreadable = Arc::new(Mutex::new(None));
    let noted = unreadable.clone();
    let body = stream::iter(pieces)
        .flatten()
        .inspect_err(move |error| *noted.lock() = Some(error.clone()));
    let sent = (db.put(&[&revision.id]))
        .query("new_edits", false)
        .header(
            http::header::CONTENT_TYPE,
            &format!("multipart/related; boundary={boundary}"),
        )
        .cost(Class::Write, 1)
        .upload(reqwest::Body::wrap_stream(body), lengths.iter().sum())
        .await;
    match unreadable.lock().take() {
        Some(error) => Err(error),
        None => Ok(sent.map(drop)?),
    }
}
