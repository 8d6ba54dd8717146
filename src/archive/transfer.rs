//! Copies a revision whose attachments are too large for memory from one database to another.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::spool::SharedFile;
use super::{Download, Error, Revision, Writer};
use crate::couch::Database;

const CHUNK_BYTES: u64 = 1 << 20;

impl Writer {
    /// The attachments pass through temporary files: an upload must state their lengths first,
    /// and would wait for ever if its download were behind it in the throttle.
    pub async fn transfer(&mut self, from: &Database, revision: &Revision) -> Result<(), Error> {
        let mut files = HashMap::new();
        for (name, stub) in revision.attachments().map_err(Error::Mismatch)? {
            let (mut file, mut length) = (tempfile::tempfile().map_err(Error::scratch)?, 0);
            let mut download = Download::new(from, revision, &name, &stub);
            while let Some(chunk) = download.next().await? {
                file.write_all(&chunk).map_err(Error::scratch)?;
                length += chunk.len() as u64;
            }
            files.insert(name, (Arc::new(file), length));
        }
        let measured = revision.edit_attachments(|name, stub| stub.length = Some(files[name].1));
        let open = |name: &str, _: &super::Attachment| {
            let mut file = SharedFile::new(&files[name].0);
            let chunks = std::iter::from_fn(move || {
                let mut chunk = Vec::new();
                match file.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk) {
                    Ok(count) => (count > 0).then(|| Ok(chunk.into())),
                    Err(error) => Some(Err(Error::scratch(error))),
                }
            });
            stream::iter(chunks).boxed()
        };
        self.stream(&measured.map_err(Error::Mismatch)?, open).await
    }
}
