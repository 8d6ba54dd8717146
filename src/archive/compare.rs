//! Compares two sources of revisions, bodies and attachments included, in one pass.

use std::cmp::Ordering;

use sha2::{Digest, Sha256};

use super::reader::read_again;
use super::revision::{Ancestry, Cursor};
use super::{Batches, Download, Error, Listing, Revision, read, sha256};
use crate::couch::Database;
use crate::progress::Progress;

/// Revisions, and the database to read their large attachments from unless they are an archive's.
pub struct Side {
    cursor: Cursor,
    db: Option<Database>,
}

impl Side {
    pub fn database(db: &Database, listing: &Listing) -> Self {
        Self {
            cursor: Cursor::new(read(db, listing)),
            db: Some(db.clone()),
        }
    }

    /// What `db` holds under the ids and revision ids of `revisions`.
    pub(super) fn revisions_in(db: &Database, revisions: &[Revision]) -> Self {
        Self {
            cursor: Cursor::new(read_again(db, revisions)),
            db: Some(db.clone()),
        }
    }

    pub fn archive(revisions: Batches) -> Self {
        Self {
            cursor: Cursor::new(revisions),
            db: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Both hold the same revisions.
    Same,
    /// The second holds each revision of the first, or a descendant of it, and may hold more.
    Covers,
}

/// The first way in which `actual` breaks `rule`, worded to follow the name of `actual`.
/// `progress` advances by each revision of `expected`.
pub async fn difference(
    mut expected: Side,
    mut actual: Side,
    rule: Rule,
    progress: &Progress,
) -> Result<Option<String>, Error> {
    let (mut left, mut right) = (expected.cursor.next().await?, actual.cursor.next().await?);
    let mut unmatched = Unmatched::default();
    loop {
        let (step, id) = match (&left, &right) {
            (Some(left), Some(right)) => (
                left.key().cmp(&right.key()),
                left.key().min(right.key()).0.1,
            ),
            (Some(left), None) => (Ordering::Less, left.id.as_str()),
            (None, Some(right)) => (Ordering::Greater, right.id.as_str()),
            (None, None) => return Ok(unmatched.settle()),
        };
        if id != unmatched.id {
            if let Some(lack) = unmatched.settle() {
                return Ok(Some(lack));
            }
            id.clone_into(&mut unmatched.id);
        }
        match (step, &left, &right, rule) {
            (Ordering::Equal, Some(left), Some(right), _) => {
                let (left_db, right_db) = (expected.db.as_ref(), actual.db.as_ref());
                if let Some(what) = differing_part((left, left_db), (right, right_db), rule).await?
                {
                    return Ok(Some(format!("holds {right} with {what}")));
                }
            }
            (Ordering::Less, Some(left), _, Rule::Same) => {
                return Ok(Some(format!("lacks {left}")));
            }
            (Ordering::Less, Some(left), ..) => unmatched.expected.push(left.rev.clone()),
            (.., Some(right), Rule::Same) => return Ok(Some(format!("also holds {right}"))),
            (.., right, _) => unmatched
                .actual
                .extend(right.as_ref().and_then(|right| right.ancestry().ok())),
        }
        if step.is_le() {
            progress.advance(1);
            left = expected.cursor.next().await?;
        }
        if step.is_ge() {
            right = actual.cursor.next().await?;
        }
    }
}

/// The leaves of one document that only one side has.
#[derive(Default)]
struct Unmatched {
    id: String,
    expected: Vec<String>,
    actual: Vec<Ancestry>,
}

impl Unmatched {
    fn settle(&mut self) -> Option<String> {
        let actual = std::mem::take(&mut self.actual);
        let is_ancestor = |rev: &str| actual.iter().any(|later| later.descends_from(rev));
        let lost = self.expected.drain(..).find(|rev| !is_ancestor(rev))?;
        Some(format!("lacks revision {lost} of {:?}", self.id))
    }
}

type Sourced<'a> = (&'a Revision, Option<&'a Database>);

async fn differing_part(
    expected: Sourced<'_>,
    actual: Sourced<'_>,
    rule: Rule,
) -> Result<Option<&'static str>, Error> {
    let (left, right) = (expected.0, actual.0);
    if left.json == right.json && !left.has_stubs {
        return Ok(None);
    }
    if left.deleted != right.deleted
        || left.body().map_err(Error::Mismatch)? != right.body().map_err(Error::Mismatch)?
    {
        return Ok(Some("a different body"));
    }
    let ours = left.ancestry().map_err(Error::Mismatch)?.ids;
    let theirs = right.ancestry().map_err(Error::Mismatch)?.ids;
    // Another database may keep more or less of a history.
    let agree = ours.iter().zip(&theirs).all(|(a, b)| a == b);
    if !agree || (rule == Rule::Same && ours.len() != theirs.len()) {
        return Ok(Some("a different history"));
    }
    Ok((contents(expected).await? != contents(actual).await?).then_some("different attachments"))
}

/// The name, type and SHA-256 of each attachment. CouchDB's own digests depend on its compression.
async fn contents(
    (revision, db): Sourced<'_>,
) -> Result<Vec<(String, Option<String>, Option<String>)>, Error> {
    let mut contents = Vec::new();
    for (name, attachment) in revision.attachments().map_err(Error::Mismatch)? {
        let digest = match (attachment.data, db) {
            (Some(_), _) => attachment.decode().map(|bytes| sha256(&bytes)),
            (None, None) => attachment.sha256.clone(),
            (None, Some(db)) => {
                let mut download = Download::new(db, revision, &name, &attachment);
                let mut digest = Sha256::new();
                while let Some(chunk) = download.next().await? {
                    digest.update(&chunk);
                }
                Some(hex::encode(digest.finalize()))
            }
        };
        contents.push((name, attachment.content_type, digest));
    }
    contents.sort();
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::super::revision::tests::revision;
    use super::*;

    const FIRST: &str = r#"{"_id":"a","_rev":"1-x","n":1}"#;
    const CHILD: &str = r#"{"_id":"a","_rev":"2-y","_revisions":{"start":2,"ids":["y","x"]}}"#;
    const COUSIN: &str = r#"{"_id":"a","_rev":"2-y","_revisions":{"start":2,"ids":["y","w"]}}"#;
    const OTHER: &str = r#"{"_id":"b","_rev":"2-y","_revisions":{"start":2,"ids":["y","x"]}}"#;

    async fn compared(expected: &[&str], actual: &[&str], rule: Rule) -> Option<String> {
        let side = |texts: &[&str]| {
            let batch = texts.iter().copied().map(revision).collect();
            Side::archive(futures::stream::iter([Ok(batch)]).boxed())
        };
        difference(side(expected), side(actual), rule, &Progress::default())
            .await
            .unwrap()
    }

    #[tokio::test]
    async fn only_a_descendant_of_the_same_document_covers_a_revision() {
        assert_eq!(
            compared(&[FIRST], &[CHILD, OTHER], Rule::Covers).await,
            None
        );
        for actual in [&[COUSIN][..], &[OTHER], &[]] {
            let found = compared(&[FIRST], actual, Rule::Covers).await;
            assert_eq!(found.as_deref(), Some(r#"lacks revision 1-x of "a""#));
        }
        assert!(compared(&[CHILD], &[FIRST], Rule::Covers).await.is_some());
    }

    #[tokio::test]
    async fn sameness_covers_bodies_histories_attachments_and_extra_documents() {
        let file = |data| {
            format!(r#"{{"_id":"a","_rev":"1-x","_attachments":{{"f":{{"data":"{data}"}}}}}}"#)
        };
        for (expected, actual, word) in [
            (
                &[FIRST][..],
                &[r#"{"_id":"a","_rev":"1-x","n":1.0}"#][..],
                "body",
            ),
            (&[CHILD], &[COUSIN], "history"),
            (&[&file("AAAA")], &[&file("AAAB")], "attachments"),
            (&[FIRST], &[FIRST, OTHER], "also holds"),
            (&[FIRST], &[CHILD], "lacks"),
        ] {
            assert!(
                compared(expected, actual, Rule::Same)
                    .await
                    .unwrap()
                    .contains(word),
                "{word}"
            );
        }
    }
}
