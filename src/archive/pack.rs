//! Writes an archive's data objects, carrying on after those that an earlier run finished.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::TryStreamExt;
use sha2::{Digest, Sha256};

use super::attachment::Chunk;
use super::manifest::{OBJECT_LIMIT, Object, Part, Span, blob_name, part_name};
use super::reader::read_after;
use super::stored::Content;
use super::{Download, Error, Revision, Snapshot, Task, locals, sha256};
use crate::couch::Database;
use crate::progress::Progress;
use crate::store::{self, Listed, Store, Tier};

/// Before compression.
const PART_BYTES: usize = 8 << 20;
const LINE_BYTES: usize = 1 << 20;
const REVISIONS_PER_LINE: usize = 500;
const COMPRESSION_LEVEL: i32 = 5;

/// What was written.
#[derive(Default)]
pub(super) struct Packed {
    pub parts: Vec<Part>,
    pub locals: Vec<Part>,
    /// By SHA-256.
    pub blobs: BTreeMap<String, Object>,
    pub attachments: u64,
}

/// The first line of a couchbackup file. couchrestore takes any name and version.
pub(super) fn header(has_attachments: bool) -> String {
    format!(
        "{{\"name\":\"timebox\",\"version\":\"1\",\"mode\":\"full\",\"attachments\":{has_attachments}}}\n"
    )
}

/// An archive's data folder.
#[derive(Clone)]
pub(super) struct Folder {
    pub store: Store,
    pub path: String,
}

/// `existing` is what `folder` already holds.
pub(super) async fn pack(
    db: &Database,
    snapshot: &Snapshot,
    folder: &Folder,
    existing: &BTreeMap<String, Listed>,
    progress: &Progress,
) -> Result<Packed, Error> {
    progress.start("archiving", Some(snapshot.listing.counts.revisions));
    let mut packed = Packed::default();
    let done = packed.resume(snapshot, folder, existing).await?;
    progress.advance(done);

    let mut parts = Parts::new(folder, Some(packed.parts.len() + 1));
    let mut batches = read_after(db, &snapshot.listing, done);
    while let Some(batch) = batches.try_next().await? {
        let count = batch.len() as u64;
        for mut revision in batch {
            if revision.has_stubs {
                revision = packed
                    .store_attachments(db, &revision, folder, existing)
                    .await?;
            }
            packed.note(&revision)?;
            parts.push(&revision).await?;
        }
        progress.advance(count);
    }
    packed.parts.extend(parts.finish().await?);
    // Written last, since it says whether there are attachments.
    let header = header(packed.attachments > 0).into();
    packed.parts.insert(
        0,
        folder
            .clone()
            .put_part(Some(0), header, Span::default())
            .await?,
    );

    if snapshot.state.local_digest.is_some() {
        let (mut parts, mut pages) = (Parts::new(folder, None), locals::Reader::new(db));
        while let Some(page) = pages.next().await? {
            for document in &page {
                parts.push(document).await?;
            }
        }
        packed.locals = parts.finish().await?;
    }
    Ok(packed)
}

impl Packed {
    /// Takes over the parts that hold the start of the listing, and gives their revisions' number.
    async fn resume(
        &mut self,
        snapshot: &Snapshot,
        folder: &Folder,
        existing: &BTreeMap<String, Listed>,
    ) -> Result<u64, Error> {
        let mut leaves = snapshot.listing.leaves();
        loop {
            let name = part_name(self.parts.len() + 1);
            if !existing.contains_key(&name) {
                return Ok(self.parts.iter().map(|part| part.span.revisions).sum());
            }
            let (object, content) = folder.read_left_over(name).await?;
            let (place, raw_size, mut span) = (
                content.object.clone(),
                content.raw.len() as u64,
                Span::default(),
            );
            for line in content.lines() {
                for revision in line? {
                    if !leaves
                        .next()
                        .transpose()?
                        .is_some_and(|(id, rev)| id == revision.id && rev == revision.rev)
                    {
                        return Err(Error::Damaged {
                            object: place,
                            problem: format!("holds {revision} out of place"),
                        });
                    }
                    self.note(&revision)?;
                    span.add(&revision.id);
                }
            }
            self.parts.push(Part {
                object,
                raw_size,
                span,
            });
        }
    }

    fn note(&mut self, revision: &Revision) -> Result<(), Error> {
        for attachment in revision
            .attachments()
            .map_err(Error::Mismatch)?
            .into_values()
        {
            self.attachments += 1;
            for Chunk { sha256, size } in attachment.chunks {
                let object = Object {
                    name: blob_name(&sha256),
                    size,
                    sha256: sha256.clone(),
                    version: None,
                };
                self.blobs.entry(sha256).or_insert(object);
            }
        }
        Ok(())
    }

    /// Streams every attachment to objects of its own, and gives the revision that names them.
    async fn store_attachments(
        &mut self,
        db: &Database,
        revision: &Revision,
        folder: &Folder,
        existing: &BTreeMap<String, Listed>,
    ) -> Result<Revision, Error> {
        let mut stored = BTreeMap::new();
        for (name, stub) in revision.attachments().map_err(Error::Mismatch)? {
            let mut download = Download::new(db, revision, &name, &stub);
            let (mut whole, mut chunks) = (Sha256::new(), Vec::new());
            while let Some(bytes) = download.next().await? {
                whole.update(&bytes);
                let chunk = Chunk {
                    sha256: sha256(&bytes),
                    size: bytes.len() as u64,
                };
                let name = blob_name(&chunk.sha256);
                if !existing.contains_key(&name) && !self.blobs.contains_key(&chunk.sha256) {
                    let object = folder.put(name, bytes, chunk.sha256.clone()).await?;
                    self.blobs.insert(chunk.sha256.clone(), object);
                }
                chunks.push(chunk);
            }
            stored.insert(name, (hex::encode(whole.finalize()), chunks));
        }
        let edited = revision.edit_attachments(|name, stub| {
            (stub.sha256, stub.chunks) = stored
                .remove(name)
                .map_or_else(Default::default, |(whole, chunks)| (Some(whole), chunks));
            stub.length = Some(stub.chunks.iter().map(|chunk| chunk.size).sum());
        });
        edited.map_err(Error::Mismatch)
    }
}

impl Folder {
    async fn put(&self, name: String, bytes: Bytes, sha256: String) -> Result<Object, Error> {
        let size = bytes.len() as u64;
        let version = self
            .store
            .put(&format!("{}/{name}", self.path), bytes, Tier::Data)
            .await?;
        Ok(Object {
            name,
            size,
            sha256,
            version,
        })
    }

    /// Without a number it is named by its content: checkpoints change from one run to the next.
    async fn put_part(
        self,
        number: Option<usize>,
        raw: Vec<u8>,
        span: Span,
    ) -> Result<Part, Error> {
        let raw_size = raw.len() as u64;
        let compress = move || {
            let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
            compressor.include_checksum(true)?;
            let mut compressed = compressor.compress(&raw)?;
            compressed.shrink_to_fit();
            Ok::<_, std::io::Error>((sha256(&compressed), compressed))
        };
        let (digest, compressed) = Task::compute(compress)
            .finish()
            .await
            .map_err(Error::scratch)?;
        let name = number.map_or_else(|| format!("local-{}.jsonl.zst", &digest[..32]), part_name);
        let object = self.put(name, compressed.into(), digest).await?;
        Ok(Part {
            object,
            raw_size,
            span,
        })
    }

    /// No manifest vouches for it, so zstd's own checksum must.
    async fn read_left_over(&self, name: String) -> Result<(Object, Content), Error> {
        let key = format!("{}/{name}", self.path);
        let place = self.store.locate(&key);
        let found = self.store.get(&key, OBJECT_LIMIT).await?;
        let store::Object { bytes, version } = found.ok_or_else(|| listed_but_missing(&place))?;
        let stated = zstd::zstd_safe::get_frame_content_size(&bytes)
            .ok()
            .flatten();
        let Some(raw_size) = stated.filter(|size| (1..=OBJECT_LIMIT).contains(size)) else {
            return Err(Error::Damaged {
                object: place,
                problem: "is not a part that Timebox wrote".into(),
            });
        };
        let object = Object {
            name,
            size: bytes.len() as u64,
            sha256: sha256(&bytes),
            version,
        };
        Ok((object, Content::decompress(place, bytes, raw_size).await?))
    }
}

/// The store's fault and not the archive's, so no reason to write another copy.
pub(super) fn listed_but_missing(place: &str) -> Error {
    Error::Store(store::Error::Failed {
        request: format!("reading {place}"),
        cause: "the store lists it, but says that it does not exist".into(),
    })
}

/// Fills one part while the one before is uploaded. Uploads never overtake each other, so an
/// interrupted run leaves no gap.
struct Parts {
    folder: Folder,
    next_number: Option<usize>,
    raw: Vec<u8>,
    span: Span,
    line_start: usize,
    line_revisions: usize,
    uploading: Option<Task<Result<Part, Error>>>,
    done: Vec<Part>,
}

impl Parts {
    fn new(folder: &Folder, next_number: Option<usize>) -> Self {
        Self {
            folder: folder.clone(),
            next_number,
            raw: Vec::new(),
            span: Span::default(),
            line_start: 0,
            line_revisions: 0,
            uploading: None,
            done: Vec::new(),
        }
    }

    async fn push(&mut self, revision: &Revision) -> Result<(), Error> {
        // A separator before it, and perhaps the ends of two lines.
        let room = revision.json.len() + 5;
        if self.raw.len() + room > PART_BYTES || revision.is_design() != self.span.is_design() {
            self.upload().await?;
        }
        if self.raw.is_empty() {
            self.raw.reserve_exact(PART_BYTES.max(room));
        }
        if self.line_revisions >= REVISIONS_PER_LINE
            || self.raw.len() - self.line_start + room > LINE_BYTES
        {
            self.end_line();
        }
        self.raw
            .push(if self.line_revisions == 0 { b'[' } else { b',' });
        self.raw.extend_from_slice(&revision.json);
        self.line_revisions += 1;
        self.span.add(&revision.id);
        Ok(())
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.line_revisions) > 0 {
            self.raw.extend_from_slice(b"]\n");
        }
        self.line_start = self.raw.len();
    }

    async fn upload(&mut self) -> Result<(), Error> {
        if let Some(earlier) = self.uploading.take() {
            self.done.push(earlier.finish().await?);
        }
        if !self.raw.is_empty() {
            self.end_line();
            let (raw, span) = (
                std::mem::take(&mut self.raw),
                std::mem::take(&mut self.span),
            );
            self.uploading = Some(Task::spawn(self.folder.clone().put_part(
                self.next_number,
                raw,
                span,
            )));
            self.next_number = self.next_number.map(|number| number + 1);
            self.line_start = 0;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Vec<Part>, Error> {
        while self.uploading.is_some() || !self.raw.is_empty() {
            self.upload().await?;
        }
        Ok(self.done)
    }
}
