//! Writes archives out as one couchbackup file.

use std::io::{self, Write};

use base64::prelude::BASE64_STANDARD;
use base64::write::EncoderWriter;
use futures::TryStreamExt;

use super::pack::header;
use super::revision::escape;
use super::{Archive, Error, Revision};
use crate::progress::Progress;

/// Design docs come last, so that a validator cannot refuse the documents. Unlike the raw parts,
/// it has even the largest attachments inline.
pub async fn export(
    archives: &[Archive],
    output: &mut impl Write,
    progress: &Progress,
) -> Result<(), Error> {
    let totals = || archives.iter().map(|archive| archive.manifest().totals);
    progress.start(
        "exporting",
        Some(totals().map(|totals| totals.revisions).sum()),
    );
    let header = header(totals().any(|totals| totals.attachments > 0));
    output.write_all(header.as_bytes()).map_err(failed)?;
    for (archive, parts) in Archive::in_writing_order(archives) {
        let mut contents = archive.contents(parts);
        for part in parts {
            let Some(content) = contents.try_next().await? else {
                break;
            };
            if archive.manifest().totals.attachments == 0 {
                output.write_all(&content.raw).map_err(failed)?;
            } else {
                for line in content.lines() {
                    write_line(archive, &line?, output).await?;
                }
            }
            progress.advance(part.span.revisions);
        }
    }
    output.flush().map_err(failed)
}

async fn write_line(
    archive: &Archive,
    line: &[Revision],
    output: &mut impl Write,
) -> Result<(), Error> {
    output.write_all(b"[").map_err(failed)?;
    for (place, revision) in line.iter().enumerate() {
        output.write_all(&b","[..place.min(1)]).map_err(failed)?;
        match revision.around_attachments().filter(|_| revision.has_stubs) {
            Some((before, after)) => {
                output.write_all(before).map_err(failed)?;
                write_attachments(archive, revision, output).await?;
                output.write_all(after).map_err(failed)?;
            }
            None => output.write_all(&revision.json).map_err(failed)?,
        }
    }
    output.write_all(b"]\n").map_err(failed)
}

async fn write_attachments(
    archive: &Archive,
    revision: &Revision,
    output: &mut impl Write,
) -> Result<(), Error> {
    let attachments = revision.attachments().map_err(Error::Mismatch)?;
    for (place, (name, mut stub)) in attachments.into_iter().enumerate() {
        let mut chunks = archive.chunks(&stub);
        stub.forget_storage();
        let (name, members) = (serde_json::json!(name), serde_json::json!(stub).to_string());
        let members = members.strip_suffix('}').unwrap_or_default();
        let start = format!(
            r#"{}{name}:{members},"data":""#,
            if place == 0 { '{' } else { ',' }
        );
        output
            .write_all(&escape(&start).unwrap_or_else(|| start.into()))
            .map_err(failed)?;
        let mut encoder = EncoderWriter::new(&mut *output, &BASE64_STANDARD);
        while let Some(chunk) = chunks.try_next().await? {
            encoder.write_all(&chunk).map_err(failed)?;
        }
        encoder
            .finish()
            .and_then(|output| output.write_all(b"\"}"))
            .map_err(failed)?;
    }
    output.write_all(b"}").map_err(failed)
}

fn failed(error: io::Error) -> Error {
    Error::Output(error.kind())
}
