//! Attachments: how a revision describes them, and reading those too large to hold in memory.

use std::ops::Not;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Error, Revision};
use crate::couch::{self, Class, Database, Reply};

const CHUNK_BYTES: usize = 8 << 20;
/// How often a download may break off without having come any further.
const RESTARTS: u32 = 3;

/// A member of `_attachments`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attachment<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    /// couchbackup writes only this spelling, and couchrestore reads no other.
    #[serde(rename = "contentType", skip_serializing_if = "Option::is_none")]
    couchbackup_content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revpos: Option<u64>,
    /// Of the bytes as the server stores them, which it may compress. It proves nothing here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<u64>,
    #[serde(skip_serializing)]
    encoding: Option<String>,
    #[serde(skip_serializing_if = "Not::not")]
    pub stub: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub follows: bool,
    /// A JSON string of base64.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub data: Option<&'a RawValue>,
    /// In an archive, the digest of an attachment that is kept in `chunks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chunks: Vec<Chunk>,
}

/// A piece of a large attachment, stored as an object of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub sha256: String,
    pub size: u64,
}

impl Attachment<'_> {
    pub(super) fn spell_content_type_both_ways(&mut self) {
        self.content_type = self
            .content_type
            .take()
            .or(self.couchbackup_content_type.take());
        self.couchbackup_content_type.clone_from(&self.content_type);
    }

    /// Leaves only what stays true wherever the bytes go.
    pub(super) fn forget_storage(&mut self) {
        (self.stub, self.sha256, self.chunks) = (false, None, Vec::new());
    }

    /// The bytes of an inline attachment, or `None` if it is not one or they are not base64.
    pub(super) fn decode(&self) -> Option<Vec<u8>> {
        let quoted = self.data?.get();
        // Some encoders escape slashes.
        let decode_escaped = || {
            BASE64_STANDARD
                .decode(serde_json::from_str::<String>(quoted).ok()?)
                .ok()
        };
        let text = quoted.strip_prefix('"')?.strip_suffix('"')?;
        BASE64_STANDARD.decode(text).ok().or_else(decode_escaped)
    }
}

/// One attachment from a database, in chunks of 8 MiB. It carries on after a broken connection.
pub struct Download {
    db: Database,
    path: [String; 2],
    rev: String,
    /// Unknown when the server holds it compressed.
    length: Option<u64>,
    reply: Option<Reply>,
    /// Bytes taken from the current reply, and from all replies.
    position: u64,
    received: u64,
    left_over: Bytes,
    ended: bool,
}

impl Download {
    pub fn new(db: &Database, revision: &Revision, name: &str, stub: &Attachment) -> Self {
        Self {
            db: db.background(),
            path: [revision.id.clone(), name.to_owned()],
            rev: revision.rev.clone(),
            length: stub.length.filter(|_| stub.encoding.is_none()),
            reply: None,
            position: 0,
            received: 0,
            left_over: Bytes::new(),
            ended: false,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let mut chunk = Vec::new();
        let mut restarts = 0;
        while chunk.len() < CHUNK_BYTES && !self.ended {
            if self.left_over.is_empty() {
                match self.receive().await {
                    Err(error) if error.is_transient() && restarts < RESTARTS => restarts += 1,
                    outcome => outcome?,
                }
            }
            if !self.left_over.is_empty() {
                chunk.reserve_exact(CHUNK_BYTES - chunk.len());
            }
            let wanted = self.left_over.len().min(CHUNK_BYTES - chunk.len());
            chunk.extend_from_slice(&self.left_over.split_to(wanted));
        }
        Ok((!chunk.is_empty()).then(|| chunk.into()))
    }

    /// Reads a little more. After a failure, the next call starts again and skips what it has.
    async fn receive(&mut self) -> Result<(), couch::Error> {
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => {
                self.position = 0;
                let request = self.db.get(&[&self.path[0], &self.path[1]]);
                request
                    .query("rev", &self.rev)
                    .cost(Class::Read, 1)
                    .stream()
                    .await?
            }
        };
        let Some(bytes) = reply.chunk().await? else {
            if self.position != self.length.unwrap_or(self.received) {
                return Err(reply.unusable("the attachment is not of its stated length"));
            }
            self.ended = true;
            return Ok(());
        };
        let known = (self.received - self.position).min(bytes.len() as u64);
        self.position += bytes.len() as u64;
        self.received = self.received.max(self.position);
        self.left_over = bytes.slice(known as usize..);
        self.reply = Some(reply);
        Ok(())
    }
}
