//! A sequence too long for memory, kept in a temporary file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Error;

const BUFFER_BYTES: usize = 64 << 10;

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Spool<T> {
    file: Arc<File>,
    count: u64,
    items: PhantomData<fn() -> T>,
}

pub struct Spooler<T> {
    file: BufWriter<File>,
    count: u64,
    items: PhantomData<fn(T)>,
}

impl<T: Serialize> Spooler<T> {
    pub fn new() -> Result<Self, Error> {
        let file = tempfile::tempfile().map_err(Error::scratch)?;
        Ok(Self {
            file: BufWriter::with_capacity(BUFFER_BYTES, file),
            count: 0,
            items: PhantomData,
        })
    }

    pub fn push(&mut self, item: &T) -> Result<(), Error> {
        self.count += 1;
        serde_json::to_writer(&mut self.file, item).map_err(Error::scratch)?;
        self.file.write_all(b"\n").map_err(Error::scratch)
    }

    pub fn finish(self) -> Result<Spool<T>, Error> {
        Ok(Spool {
            file: Arc::new(self.file.into_inner().map_err(Error::scratch)?),
            count: self.count,
            items: PhantomData,
        })
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub fn of(items: impl Iterator<Item = Result<T, Error>>) -> Result<Self, Error> {
        let mut spooler = Spooler::new()?;
        for item in items {
            spooler.push(&item?)?;
        }
        spooler.finish()
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// It can be read any number of times, at once too.
    pub fn read(&self) -> impl Iterator<Item = Result<T, Error>> + Send + use<T> {
        let lines = BufReader::with_capacity(BUFFER_BYTES, SharedFile::new(&self.file)).lines();
        lines.map(|line| {
            serde_json::from_str(&line.map_err(Error::scratch)?).map_err(Error::scratch)
        })
    }
}

/// The file has no name to open it by, so that a killed process leaves nothing behind.
pub(super) struct SharedFile {
    file: Arc<File>,
    position: u64,
}

impl SharedFile {
    pub fn new(file: &Arc<File>) -> Self {
        let file = file.clone();
        Self { file, position: 0 }
    }
}

impl Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}
