//! Restores a file that couchbackup wrote.

use std::io::Read;

use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::target::Claim;
use super::{Done, Error, Outcome};
use crate::archive::{self, BackupFile, Edits, Revision, Writer};
use crate::couch::Database;
use crate::marker::{Pin, is_own_record};
use crate::progress::Progress;

/// Design docs wait in memory until the end. Past this, they are written as they come.
const DESIGN_BYTES_HELD: usize = 64 << 20;

/// Creates `db` if it is absent. A run that failed can be repeated with the same file, or with
/// a mended one that starts the same.
pub async fn from_file(
    input: impl Read + Send + 'static,
    db: &Database,
    progress: &Progress,
) -> Result<Outcome, Error> {
    let mut lines = read_beside(input);
    // Before the database is touched, so that the wrong file leaves nothing behind.
    let mut line = lines.recv().await.transpose()?;
    let mut start = Sha256::new();
    line.iter()
        .flatten()
        .for_each(|document| start.update(&document.json));
    let claim = Claim {
        sources: vec![format!("file:{}", hex::encode(&start.finalize()[..8]))],
        marker_ids: Default::default(),
        create: None,
        is_own_name: false,
        owner: db.marker().await?.and_then(|marker| marker.owner),
        pin: Pin::Cli,
    };
    // A file that starts like one already restored may go on differently.
    let target = claim.make(db).await?.map_err(|_| Error::TargetNotEmpty {
        database: db.name().to_owned(),
        problem: "has already been restored from a file".into(),
    })?;

    progress.start("restoring", None);
    let mut writers =
        Writers([Edits::Existing, Edits::New].map(|edits| Writer::new(db, edits, progress)));
    let (mut designs, mut design_bytes) = (Vec::new(), 0);
    while let Some(documents) = line {
        for mut document in documents
            .into_iter()
            .filter(|it| !is_own_record(&it.id, it.deleted))
        {
            if document.is_design() && design_bytes < DESIGN_BYTES_HELD {
                design_bytes += document.json.len();
                // A slice would keep its whole line in memory.
                document.json = document.json.to_vec().into();
                designs.push(document);
            } else {
                writers.push(document).await?;
            }
        }
        line = lines.recv().await.transpose()?;
    }
    writers.flush().await?;
    for design in designs {
        writers.push(design).await?;
    }
    writers.flush().await?;
    target.complete().await?;
    let revisions = writers.0.iter().map(Writer::written).sum();
    Ok(Outcome {
        result: Done::Restored,
        archives: Vec::new(),
        revisions,
        warnings: Vec::new(),
    })
}

/// The reader stops at its next line once the receiver is dropped.
fn read_beside(
    input: impl Read + Send + 'static,
) -> mpsc::Receiver<Result<Vec<Revision>, archive::Error>> {
    let (sender, receiver) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || match BackupFile::open(input) {
        Ok(mut file) => file.try_for_each(|line| sender.blocking_send(line)).is_ok(),
        Err(error) => sender.blocking_send(Err(error)).is_ok(),
    });
    receiver
}

/// For documents with a revision, and for those of old shallow backups, which have none.
struct Writers([Writer; 2]);

impl Writers {
    async fn push(&mut self, document: Revision) -> Result<(), archive::Error> {
        self.0[usize::from(document.rev.is_empty())]
            .push(document.json)
            .await
    }

    async fn flush(&mut self) -> Result<(), archive::Error> {
        self.0[0].flush().await?;
        self.0[1].flush().await
    }
}
