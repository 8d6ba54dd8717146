//! One leaf revision, kept as the server printed it so that numbers and key order stay exact.

use std::io::Write;
use std::ops::Range;

use bytes::Bytes;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Attachment, Error};

/// Revisions in archive order, a few at a time.
pub type Batches = BoxStream<'static, Result<Vec<Revision>, Error>>;

#[derive(Clone, Debug)]
pub struct Revision {
    pub id: String,
    /// Empty in a backup file that has no revisions.
    pub rev: String,
    pub deleted: bool,
    /// The whole document, in ASCII and on one line.
    pub json: Bytes,
    /// Whether the bytes of its attachments are somewhere else.
    pub has_stubs: bool,
    history: Option<Range<usize>>,
    attachments: Option<Range<usize>>,
}

/// A revision's `_revisions`: its own hash first, then its ancestors'.
#[derive(Debug, PartialEq, Eq, Deserialize)]
pub struct Ancestry {
    pub start: u64,
    pub ids: Vec<String>,
}

impl Ancestry {
    /// Where `_revs_limit` has cut the history too short to tell, it is taken to.
    pub fn descends_from(&self, rev: &str) -> bool {
        let (generation, hash) = split_rev(rev);
        let distance = self.start.saturating_sub(generation) as usize;
        distance > 0 && self.ids.get(distance).is_none_or(|id| id == hash)
    }
}

#[derive(Deserialize)]
struct Head<'a> {
    #[serde(default)]
    _id: String,
    #[serde(default)]
    _rev: String,
    #[serde(default)]
    _deleted: bool,
    #[serde(borrow)]
    _revisions: Option<&'a RawValue>,
    #[serde(borrow)]
    _attachments: Option<&'a RawValue>,
}

/// What ids are sorted by.
pub fn order(id: &str) -> (bool, &str) {
    (id.starts_with("_design/"), id)
}

/// The generation and the hash of a revision id.
pub fn split_rev(rev: &str) -> (u64, &str) {
    let (generation, hash) = rev.split_once('-').unwrap_or_default();
    (generation.parse().unwrap_or_default(), hash)
}

/// Of a document's leaves, CouchDB shows the one that ranks highest.
pub fn rank(rev: &str, deleted: bool) -> (bool, (u64, &str)) {
    (!deleted, split_rev(rev))
}

impl Revision {
    /// `document` is a piece of `buffer`, which is shared rather than copied where it can be.
    pub fn parse(buffer: &Bytes, document: &RawValue) -> Result<Self, String> {
        let text = document.get();
        Self::from_ascii(escape(text).unwrap_or_else(|| buffer.slice_ref(text.as_bytes())))
    }

    /// The documents of a JSON array.
    pub fn parse_line(line: &Bytes) -> Result<Vec<Self>, String> {
        let text = str::from_utf8(line).map_err(|error| error.to_string())?;
        let documents: Vec<&RawValue> =
            serde_json::from_str(text).map_err(|error| error.to_string())?;
        documents
            .into_iter()
            .map(|document| Self::parse(line, document))
            .collect()
    }

    fn from_ascii(json: Bytes) -> Result<Self, String> {
        if !json.starts_with(b"{") {
            return Err("a document is not a JSON object".into());
        }
        let head: Head = serde_json::from_slice(&json).map_err(|error| error.to_string())?;
        let place = |value: &RawValue| {
            let start = value.get().as_ptr().addr() - json.as_ptr().addr();
            start..start + value.get().len()
        };
        let mut revision = Self {
            id: head._id,
            rev: head._rev,
            deleted: head._deleted,
            has_stubs: false,
            history: head._revisions.map(place),
            attachments: head._attachments.map(place),
            json: json.clone(),
        };
        let has_stubs = revision
            .attachments()?
            .values()
            .any(|attachment| attachment.data.is_none());
        revision.has_stubs = has_stubs;
        Ok(revision)
    }

    pub fn is_design(&self) -> bool {
        order(&self.id).0
    }

    pub(super) fn key(&self) -> ((bool, &str), &str) {
        (order(&self.id), &self.rev)
    }

    /// Fails if it has ancestors and does not name them: restored, it would conflict with them.
    pub fn ancestry(&self) -> Result<Ancestry, String> {
        let (generation, hash) = split_rev(&self.rev);
        let ancestry = match &self.history {
            Some(place) => serde_json::from_slice(&self.json[place.clone()]).ok(),
            None => Some(Ancestry {
                start: 1,
                ids: vec![hash.to_owned()],
            }),
        };
        ancestry
            .filter(|found: &Ancestry| {
                found.start == generation && found.ids.first().is_some_and(|own| own == hash)
            })
            .ok_or_else(|| format!("{self} lacks its ancestry"))
    }

    pub fn attachments(&self) -> Result<IndexMap<String, Attachment<'_>>, String> {
        match &self.attachments {
            Some(place) => serde_json::from_slice(&self.json[place.clone()])
                .map_err(|error| format!("the attachments of {self} are malformed: {error}")),
            None => Ok(IndexMap::new()),
        }
    }

    /// The text before and after the value of `_attachments`.
    pub(super) fn around_attachments(&self) -> Option<(&[u8], &[u8])> {
        let place = self.attachments.as_ref()?;
        Some((&self.json[..place.start], &self.json[place.end..]))
    }

    /// A copy with other attachments, and every other byte as it was.
    pub fn edit_attachments(
        &self,
        mut edit: impl FnMut(&str, &mut Attachment),
    ) -> Result<Self, String> {
        let Some((before, after)) = self.around_attachments() else {
            return Ok(self.clone());
        };
        let mut attachments = self.attachments()?;
        for (name, attachment) in &mut attachments {
            attachment.spell_content_type_both_ways();
            edit(name, attachment);
        }
        let mut json = Vec::with_capacity(self.json.len() + 128 * attachments.len());
        json.extend_from_slice(before);
        serde_json::to_writer(&mut json, &attachments).map_err(|error| error.to_string())?;
        json.extend_from_slice(after);
        let escaped = escape(&String::from_utf8_lossy(&json));
        Self::from_ascii(escaped.unwrap_or_else(|| json.into()))
    }

    /// A first revision has no ancestors, and only some endpoints say so. Dropping the field
    /// makes it read the same from all of them.
    pub(super) fn without_empty_history(mut self) -> Self {
        const LABEL: &[u8] = br#","_revisions":"#;
        if self.rev.starts_with("1-")
            && let Some(place) = self
                .history
                .take_if(|place| self.json[..place.start].ends_with(LABEL))
        {
            let cut = place.start - LABEL.len()..place.end;
            self.json = [&self.json[..cut.start], &self.json[cut.end..]]
                .concat()
                .into();
            if let Some(later) = self
                .attachments
                .as_mut()
                .filter(|later| later.start > cut.start)
            {
                *later = later.start - cut.len()..later.end - cut.len();
            }
        }
        self
    }

    /// Its members in order, without those that CouchDB manages.
    pub(super) fn body(&self) -> Result<Vec<(String, &str)>, String> {
        let members: IndexMap<String, &RawValue> =
            serde_json::from_slice(&self.json).map_err(|error| error.to_string())?;
        let is_managed = |name: &str| {
            matches!(
                name,
                "_id" | "_rev" | "_revisions" | "_deleted" | "_attachments"
            )
        };
        let body = members.into_iter().filter(|(name, _)| !is_managed(name));
        Ok(body.map(|(name, value)| (name, value.get())).collect())
    }
}

impl std::fmt::Display for Revision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "revision {} of {:?}", self.rev, self.id)
    }
}

/// The same JSON in ASCII and on one line, or `None` if it is that already.
///
/// couchrestore decodes its input chunk by chunk, and corrupts a character that spans two.
pub(super) fn escape(json: &str) -> Option<Bytes> {
    let has_breaks = memchr::memchr2(b'\n', b'\r', json.as_bytes()).is_some();
    if json.is_ascii() && !has_breaks {
        return None;
    }
    let mut ascii = Vec::with_capacity(json.len() + json.len() / 8);
    let mut rest = json;
    while let Some(at) = rest
        .bytes()
        .position(|byte| !byte.is_ascii() || matches!(byte, b'\n' | b'\r'))
    {
        ascii.extend_from_slice(&rest.as_bytes()[..at]);
        let mut after = rest[at..].chars();
        // In valid JSON, a raw line break is only ever white space.
        if let Some(character) = after.next().filter(|character| !character.is_ascii()) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(ascii, "\\u{unit:04x}");
            }
        }
        rest = after.as_str();
    }
    ascii.extend_from_slice(rest.as_bytes());
    Some(ascii.into())
}

/// Takes revisions from batches one at a time.
pub struct Cursor {
    batches: Option<Batches>,
    batch: std::vec::IntoIter<Revision>,
}

impl Cursor {
    pub fn new(batches: Batches) -> Self {
        Self {
            batches: Some(batches),
            batch: Vec::new().into_iter(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Revision>, Error> {
        self.fill().await?;
        Ok(self.batch.next())
    }

    /// The next revision, if it is one of the document `id`.
    pub async fn next_of(&mut self, id: &str) -> Result<Option<Revision>, Error> {
        self.fill().await?;
        let is_next = self.batch.as_slice().first().is_some_and(|it| it.id == id);
        Ok(is_next.then(|| self.batch.next()).flatten())
    }

    async fn fill(&mut self) -> Result<(), Error> {
        while let (0, Some(batches)) = (self.batch.len(), &mut self.batches) {
            match batches.try_next().await? {
                Some(batch) => self.batch = batch.into_iter(),
                None => self.batches = None,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub fn revision(json: &str) -> Revision {
        Revision::parse_line(&format!("[{json}]").into())
            .unwrap()
            .remove(0)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn escaping_gives_one_ascii_line_with_the_same_meaning(id in "(?s).*", text in "(?s).*") {
            let document = serde_json::json!({ "_id": id, "k": { text.clone(): [text] } });
            let parsed = revision(&serde_json::to_string_pretty(&document).unwrap());
            prop_assert!(parsed.json.is_ascii() && !parsed.json.contains(&b'\n'));
            prop_assert_eq!(serde_json::from_slice::<serde_json::Value>(&parsed.json).unwrap(), document);
            prop_assert_eq!(parsed.id, id);
        }
    }

    #[test]
    fn editing_attachments_leaves_the_body_byte_for_byte() {
        let before = r#"{"_id":"a","_rev":"1-x","n":9007199254740993,"f":1.0,"_attachments":"#;
        let original = revision(&format!(
            r#"{before}{{"é":{{"contentType":"a/b","data":""}}}},"z":1}}"#
        ));
        let edited = original.edit_attachments(|_, _| {}).unwrap();
        let attachments = r#"{"\u00e9":{"content_type":"a/b","contentType":"a/b","data":""}}"#;
        assert_eq!(edited.json, format!(r#"{before}{attachments},"z":1}}"#));
    }

    #[test]
    fn a_first_revision_drops_its_history_and_keeps_its_attachments() {
        let history = r#","_revisions":{"start":1,"ids":["x"]}"#;
        let with = |history| {
            format!(r#"{{"_id":"a","_rev":"1-x"{history},"_attachments":{{"f":{{"data":""}}}}}}"#)
        };
        let bare = revision(&with(history)).without_empty_history();
        assert_eq!(bare.json, with(""));
        assert!(bare.attachments().unwrap().contains_key("f"));
    }

    #[test]
    fn a_later_revision_needs_its_own_ancestry() {
        let with =
            |history: &str| revision(&format!(r#"{{"_id":"a","_rev":"2-y"{history}}}"#)).ancestry();
        assert!(with(r#","_revisions":{"start":2,"ids":["y","x"]}"#).is_ok());
        assert!(with(r#","_revisions":{"start":2,"ids":["z","x"]}"#).is_err());
        assert!(with("").is_err());
    }
}
