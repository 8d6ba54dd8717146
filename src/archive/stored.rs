//! Reads an archive's objects. Nothing is handed on before its SHA-256 has been checked.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::manifest::{Object, Part, blob_name};
use super::{Attachment, Batches, Error, Manifest, Revision, Task, sha256};
use crate::store::{self, Store};

pub(super) const MISSING: &str = "is missing";

/// A manifest, and the store that it was found in. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Archive {
    pub(super) store: Store,
    manifest: Arc<Manifest>,
    /// Whether an object that was replaced or removed is looked for under its recorded version.
    uses_versions: bool,
}

/// A part, decompressed.
pub struct Content {
    pub(super) object: String,
    pub(super) raw: Bytes,
    /// How many revisions its manifest says that it holds, if it has one.
    revisions: Option<u64>,
}

impl Archive {
    pub(super) fn new(store: &Store, manifest: Manifest) -> Self {
        Self {
            store: store.clone(),
            manifest: Arc::new(manifest),
            uses_versions: true,
        }
    }

    /// An old version will do for getting data back, but bucket rules may remove it at any time,
    /// so it must not justify a deletion.
    pub(super) fn current_objects_only(&self) -> Self {
        Self {
            uses_versions: false,
            ..self.clone()
        }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The documents of all `archives`, and then their design docs: a validator that was written
    /// earlier would judge the documents.
    pub fn in_writing_order(archives: &[Self]) -> Vec<(&Self, &[Part])> {
        let (mut documents, mut designs) = (Vec::new(), Vec::new());
        for archive in archives {
            let parts = archive.manifest.revision_parts();
            let (early, late) =
                parts.split_at(parts.partition_point(|part| !part.span.is_design()));
            documents.push((archive, early));
            designs.push((archive, late));
        }
        documents.extend(designs);
        documents
    }

    /// Every revision but `_local` documents, in archive order.
    pub fn revisions(&self) -> Batches {
        self.batches(self.manifest.revision_parts())
    }

    pub fn local_documents(&self) -> Batches {
        self.batches(&self.manifest.locals)
    }

    fn batches(&self, parts: &[Part]) -> Batches {
        self.contents(parts)
            .map_ok(|content| stream::iter(content.lines()))
            .try_flatten()
            .boxed()
    }

    /// Reads ahead, so that the next part is ready when one has been used.
    pub fn contents(&self, parts: &[Part]) -> BoxStream<'static, Result<Content, Error>> {
        let (archive, parts) = (self.clone(), parts.to_vec());
        let load = move |part: Part| {
            let archive = archive.clone();
            Task::spawn(async move { archive.content(&part).await }).finish()
        };
        stream::iter(parts).map(load).buffered(2).boxed()
    }

    pub(super) async fn content(&self, part: &Part) -> Result<Content, Error> {
        let compressed = self.object(&part.object).await?;
        let content =
            Content::decompress(self.locate(&part.object.name), compressed, part.raw_size);
        Ok(Content {
            revisions: Some(part.span.revisions),
            ..content.await?
        })
    }

    /// The bytes of an attachment that is kept in chunks.
    pub fn chunks(&self, stub: &Attachment) -> BoxStream<'static, Result<Bytes, Error>> {
        let archive = self.clone();
        let read = move |chunk: super::attachment::Chunk| {
            let archive = archive.clone();
            async move {
                match archive.blob(&chunk.sha256) {
                    Some(object) => archive.object(object).await,
                    None => {
                        Err(archive.damaged(&blob_name(&chunk.sha256), "is not in the manifest"))
                    }
                }
            }
        };
        stream::iter(stub.chunks.clone()).then(read).boxed()
    }

    pub(super) fn blob(&self, sha256: &str) -> Option<&Object> {
        let blobs = &self.manifest.blobs;
        blobs.get(
            blobs
                .binary_search_by(|blob| blob.sha256.as_str().cmp(sha256))
                .ok()?,
        )
    }

    pub(super) async fn object(&self, object: &Object) -> Result<Bytes, Error> {
        let mut outcome = self.read(object, None).await;
        // One bad read does not condemn an object.
        if outcome.as_ref().is_err_and(Error::is_damage) {
            outcome = self.read(object, None).await;
        }
        match (outcome, &object.version) {
            (Err(error), Some(version)) if error.is_damage() && self.uses_versions => {
                let bytes = self
                    .read(object, Some(version))
                    .await
                    .map_err(|_| error.clone())?;
                tracing::warn!("{error}; its original version is intact, and was used");
                Ok(bytes)
            }
            (outcome, _) => outcome,
        }
    }

    async fn read(&self, object: &Object, version: Option<&str>) -> Result<Bytes, Error> {
        let Object { name, size, .. } = object;
        let key = format!("{}/{name}", self.manifest.data_folder());
        let found = match version {
            Some(version) => self.store.get_version(&key, version, *size).await,
            None => self.store.get(&key, *size).await,
        };
        let bytes = match found {
            Err(store::Error::TooLarge { .. }) => {
                return Err(
                    self.damaged(name, format!("is damaged: it is longer than {size} bytes"))
                );
            }
            found => found?.ok_or_else(|| self.damaged(name, MISSING))?.bytes,
        };
        if bytes.len() as u64 != *size {
            return Err(self.damaged(
                name,
                format!("is truncated: it has {} of {size} bytes", bytes.len()),
            ));
        }
        let (digest, bytes) = Task::compute(move || (sha256(&bytes), bytes))
            .finish()
            .await;
        if digest != object.sha256 {
            return Err(self.damaged(
                name,
                "is damaged: its SHA-256 is not the one in the manifest",
            ));
        }
        Ok(bytes)
    }

    fn locate(&self, name: &str) -> String {
        self.store
            .locate(&format!("{}/{name}", self.manifest.data_folder()))
    }

    pub(super) fn damaged(&self, name: &str, problem: impl Into<String>) -> Error {
        Error::Damaged {
            object: self.locate(name),
            problem: problem.into(),
        }
    }
}

impl Content {
    /// Stops at `raw_size`, however much more the object would give.
    pub(super) async fn decompress(
        object: String,
        compressed: Bytes,
        raw_size: u64,
    ) -> Result<Self, Error> {
        let raw = Task::compute(move || zstd::bulk::decompress(&compressed, raw_size as usize));
        let cause = match raw.finish().await {
            Ok(raw) if raw.len() as u64 == raw_size => {
                return Ok(Self {
                    object,
                    raw: raw.into(),
                    revisions: None,
                });
            }
            Ok(raw) => format!("it gives {}", raw.len()),
            Err(error) => error.to_string(),
        };
        let problem = format!("does not decompress to its stated {raw_size} bytes: {cause}");
        Err(Error::Damaged { object, problem })
    }

    /// The revisions of each line.
    pub fn lines(mut self) -> impl Iterator<Item = Result<Vec<Revision>, Error>> + Send {
        let (mut number, mut seen) = (0, 0);
        std::iter::from_fn(move || {
            let problem = if self.raw.is_empty() {
                let stated = self.revisions.take().filter(|stated| *stated != seen)?;
                format!("holds {seen} revisions, and its manifest says {stated}")
            } else {
                number += 1;
                let end = memchr::memchr(b'\n', &self.raw).map_or(self.raw.len(), |at| at + 1);
                match Revision::parse_line(&self.raw.split_to(end)) {
                    Ok(revisions) => {
                        seen += revisions.len() as u64;
                        return Some(Ok(revisions));
                    }
                    Err(cause) => format!("is damaged at line {number}: {cause}"),
                }
            };
            Some(Err(Error::Damaged {
                object: self.object.clone(),
                problem,
            }))
        })
    }
}
