//! Reads the files that couchbackup writes, in any of its modes and versions.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use bytes::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;

use super::{Error, Revision};

/// As long as the longest string that Node.js, and so couchbackup, can make.
const LINE_LIMIT: u64 = 512 << 20;
/// What couchbackup appends on resuming, directly after whatever the interrupted run had written.
const RESUME_MARKER: &[u8] = br#"{"marker":"@cloudant/couchbackup:resume"}"#;
const LINE_START: &[u8] = br#"[{"_id":"#;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
/// How many places in a torn line are tried as the start of a whole one.
const MOST_RESTARTS: usize = 16;

/// Gives the documents of each line. Reading it blocks.
pub struct BackupFile {
    input: Box<dyn BufRead + Send>,
    line: u64,
    has_content: bool,
    has_header: bool,
    /// The first id of each torn line that has not turned up again, with the line's number.
    awaited: BTreeMap<String, u64>,
}

impl BackupFile {
    /// `input` may be compressed with gzip or zstd.
    pub fn open(mut input: impl Read + Send + 'static) -> Result<Self, Error> {
        let unreadable = |error: io::Error| Error::BadBackup {
            line: 1,
            problem: format!("cannot be read: {error}"),
        };
        let mut magic = Vec::new();
        input
            .by_ref()
            .take(4)
            .read_to_end(&mut magic)
            .map_err(unreadable)?;
        let input = Cursor::new(magic.clone()).chain(input);
        let input: Box<dyn Read + Send> = match &magic[..] {
            ZSTD_MAGIC => Box::new(zstd::Decoder::new(input).map_err(unreadable)?),
            magic if magic.starts_with(GZIP_MAGIC) => {
                Box::new(flate2::read::MultiGzDecoder::new(input))
            }
            _ => Box::new(input),
        };
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(input);
        Ok(Self {
            input: Box::new(BufReader::with_capacity(256 << 10, text)),
            line: 0,
            has_content: false,
            has_header: false,
            awaited: BTreeMap::new(),
        })
    }

    fn read(&mut self) -> Result<Option<Vec<Revision>>, String> {
        loop {
            self.line += 1;
            let mut line = Vec::new();
            let read = self
                .input
                .by_ref()
                .take(LINE_LIMIT)
                .read_until(b'\n', &mut line);
            match read.map_err(|error| format!("cannot be read: {error}"))? as u64 {
                0 if self.has_content => return self.finish().map(|()| None),
                0 => return Err("is missing: the file is empty".into()),
                LINE_LIMIT => {
                    return Err(format!(
                        "is longer than the limit of {}",
                        bytesize::ByteSize(LINE_LIMIT)
                    ));
                }
                _ => {}
            }
            let line = Bytes::from(line);
            let line = line.slice_ref(line.trim_ascii());
            if line.is_empty() {
                continue;
            }
            let is_first = !std::mem::replace(&mut self.has_content, true);
            match Revision::parse_line(&line) {
                Ok(documents) if documents.is_empty() => {}
                Ok(documents) => return self.accept(documents).map(Some),
                // The resumed run fetched the torn batch again.
                Err(_) if line.ends_with(RESUME_MARKER) => {}
                Err(cause) => match serde_json::from_slice::<Value>(&line) {
                    Ok(header)
                        if is_first
                            && ["name", "version", "mode"]
                                .iter()
                                .all(|key| !header[key].is_null()) =>
                    {
                        self.has_header = true;
                    }
                    Ok(other) if other["marker"] == "@cloudant/couchbackup:resume" => {}
                    Ok(_) => {
                        return Err(
                            "is neither an array of documents nor couchbackup's header".into()
                        );
                    }
                    Err(_) => match self.old_resume_point(&line) {
                        Some(documents) => return self.accept(documents).map(Some),
                        None => {
                            let cause = cause.replace(" line 1 column", " column");
                            return Err(format!(
                                "is torn or is not JSON ({cause}); the backup is incomplete"
                            ));
                        }
                    },
                },
            }
        }
    }

    /// Versions that wrote no header wrote no marker either: a resumed run's first line follows
    /// the torn one directly. A torn line that ends the file was never resumed.
    fn old_resume_point(&mut self, line: &Bytes) -> Option<Vec<Revision>> {
        if self.has_header || !line.starts_with(b"[") {
            return None;
        }
        let starts = memchr::memmem::find_iter(line, LINE_START).take(MOST_RESTARTS);
        let whole = starts
            .filter_map(|at| Revision::parse_line(&line.slice(at..)).ok())
            .next();
        let goes_on = self
            .input
            .fill_buf()
            .is_ok_and(|rest| !rest.trim_ascii().is_empty());
        let documents = whole.or(goes_on.then(Vec::new))?;
        let after_id = line.strip_prefix(LINE_START).unwrap_or_default();
        if let Some(Ok(id)) = serde_json::Deserializer::from_slice(after_id)
            .into_iter()
            .next()
        {
            self.awaited.insert(id, self.line);
        }
        Some(documents)
    }

    fn accept(&mut self, documents: Vec<Revision>) -> Result<Vec<Revision>, String> {
        for document in &documents {
            self.awaited.remove(&document.id);
        }
        prepare(documents)
    }

    /// A resumed run fetches the torn batch again, so a batch that never came back was lost.
    fn finish(&mut self) -> Result<(), String> {
        let Some((id, line)) = self.awaited.pop_first() else {
            return Ok(());
        };
        self.line = line;
        Err(format!(
            "is torn, and no later line holds its document {id:?}; the backup is incomplete"
        ))
    }
}

/// Gives attachments the spelling that CouchDB reads.
fn prepare(documents: Vec<Revision>) -> Result<Vec<Revision>, String> {
    let prepare = |document: Revision| match document.has_stubs {
        true => Err(format!(
            "has {:?} without the bytes of its attachments; make the backup with `couchbackup --attachments`, or with `timebox export`",
            document.id
        )),
        false if document.around_attachments().is_none() => Ok(document),
        false => document.edit_attachments(|_, _| {}),
    };
    documents.into_iter().map(prepare).collect()
}

impl Iterator for BackupFile {
    type Item = Result<Vec<Revision>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read()
            .map_err(|problem| Error::BadBackup {
                line: self.line,
                problem,
            })
            .transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use itertools::Itertools;

    use super::*;

    const HEADER: &str = r#"{"name":"@cloudant/couchbackup","version":"2.11.0","mode":"full"}"#;
    const A: &str = r#"[{"_id":"a","_rev":"1-x"}]"#;
    const B: &str = r#"[{"_id":"b","_rev":"1-x"}]"#;
    const TORN: &str = r#"[{"_id":"b","_re"#;

    fn ids(file: impl Into<Vec<u8>>) -> Result<String, String> {
        let lines = BackupFile::open(Cursor::new(file.into())).unwrap();
        let ids = lines.flatten_ok().map_ok(|document| document.id);
        ids.collect::<Result<String, _>>()
            .map_err(|error| error.to_string())
    }

    #[test]
    fn every_kind_of_backup_gives_its_documents() {
        let marker = str::from_utf8(RESUME_MARKER).unwrap();
        let plain = format!("{HEADER}\n{A}\n{B}\n");
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(plain.as_bytes()).unwrap();
        let utf16 = "\u{feff}"
            .encode_utf16()
            .chain(plain.encode_utf16())
            .flat_map(u16::to_le_bytes);
        for file in [
            format!("{A}\n{B}").into_bytes(),
            format!("\u{feff}\r\n{HEADER}\r\n\r\n{A}\r\n[]\r\n{B}\r\n\r\n").into(),
            format!("{HEADER}\n{A}\n{marker}\n{TORN}{marker}\n{B}\n").into(),
            format!("{A}\n{TORN}{B}\n").into(),
            format!("{A}\n{TORN}\n{B}\n").into(),
            gzip.finish().unwrap(),
            zstd::encode_all(plain.as_bytes(), 1).unwrap(),
            utf16.collect(),
        ] {
            assert_eq!(
                ids(file.clone()).as_deref(),
                Ok("ab"),
                "{}",
                String::from_utf8_lossy(&file)
            );
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        let stub = r#"[{"_id":"a","_rev":"1-x","_attachments":{"f":{"stub":true}}}]"#;
        let mut cut = zstd::encode_all(A.as_bytes(), 1).unwrap();
        cut.pop();
        for (file, expected) in [
            (
                format!("{HEADER}\n{A}\n{TORN}\n{B}\n").into_bytes(),
                "line 3 of the backup is torn",
            ),
            (
                format!("{A}\n{TORN}\n").into(),
                "line 2 of the backup is torn",
            ),
            (
                format!("{A}\n{{\"total\":1}}\n").into(),
                "line 2 of the backup is neither",
            ),
            (
                format!("{HEADER}\n{stub}\n").into(),
                "line 2 of the backup has \"a\" without",
            ),
            (
                format!("{TORN}\n{A}\n").into(),
                "line 1 of the backup is torn, and no later line",
            ),
            (Vec::new(), "the file is empty"),
            (cut, "line 1 of the backup cannot be read"),
        ] {
            let error = ids(file).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
