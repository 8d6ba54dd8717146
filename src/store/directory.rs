//! A store on a local or mounted file system.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::{Error, Listed, Object};

pub(super) struct Directory(pub PathBuf);

impl Directory {
    pub async fn put(&self, key: &str, bytes: Bytes) -> Result<(), Error> {
        self.at("writing", key, move |path| {
            let folder = path.parent().unwrap_or(path);
            let new_folders = folder
                .ancestors()
                .take_while(|above| !above.exists())
                .count();
            fs::create_dir_all(folder)?;
            // The name appears only once the whole content is on disk.
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&bytes)?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(path) {
                Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
                _ => (folder.ancestors().take(new_folders + 1))
                    .try_for_each(|changed| File::open(changed)?.sync_all()),
            }
        })
        .await
    }

    pub async fn get(&self, key: &str, limit: u64) -> Result<Option<Object>, Error> {
        let read = self.at("reading", key, move |path| {
            let file = match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                file => file?,
            };
            let mut bytes = Vec::with_capacity(file.metadata()?.len().min(limit) as usize);
            file.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
            Ok(Some(bytes))
        });
        match read.await? {
            Some(bytes) if bytes.len() as u64 > limit => Err(Error::TooLarge {
                object: self.0.join(key).display().to_string(),
                limit,
            }),
            read => Ok(read.map(|bytes| Object {
                bytes: bytes.into(),
                version: None,
            })),
        }
    }

    pub async fn list(&self, folder: &str) -> Result<BTreeMap<String, Listed>, Error> {
        self.at("listing", folder, |folder| {
            let mut found = BTreeMap::new();
            if !folder.try_exists()? {
                return Ok(found);
            }
            // Hidden files are unfinished writes, or a file manager's.
            let visible = walkdir::WalkDir::new(folder)
                .follow_links(true)
                .into_iter()
                .filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
            for entry in visible {
                let entry = entry?;
                let metadata = entry.metadata()?;
                if let (true, Ok(key)) = (metadata.is_file(), entry.path().strip_prefix(folder)) {
                    let tag = format!("{:?}", metadata.modified()?);
                    found.insert(
                        key.to_string_lossy().into_owned(),
                        Listed {
                            size: metadata.len(),
                            tag,
                        },
                    );
                }
            }
            Ok(found)
        })
        .await
    }

    async fn at<T: Send + 'static>(
        &self,
        doing: &str,
        key: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let path = self.0.join(key);
        let request = format!("{doing} {}", path.display());
        let outcome = tokio::task::spawn_blocking(move || work(&std::path::absolute(path)?)).await;
        outcome
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| {
                let cause = error.to_string();
                match error.kind() {
                    ErrorKind::PermissionDenied => Error::AccessDenied { request, cause },
                    _ => Error::Failed { request, cause },
                }
            })
    }
}
