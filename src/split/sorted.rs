//! Walking several sequences that are sorted by document id, in constant memory.

use std::iter::Peekable;

use itertools::Itertools;

use crate::archive::{Entry, Error};

pub trait OfDocument {
    fn id(&self) -> &str;
}

impl OfDocument for Entry {
    fn id(&self) -> &str {
        &self.id
    }
}

pub type Sorted<T> = Box<dyn Iterator<Item = Result<T, Error>> + Send>;

/// An error comes as early as it can, so that nothing is concluded from what it hides.
pub fn merge<T: OfDocument + Send + 'static>(
    parts: impl IntoIterator<Item = Sorted<T>>,
) -> Sorted<T> {
    let is_before = |a: &Result<T, Error>, b: &Result<T, Error>| {
        a.as_ref().ok().map(T::id) < b.as_ref().ok().map(T::id)
    };
    Box::new(parts.into_iter().kmerge_by(is_before))
}

/// Looks up ids that are asked for in ascending order.
pub struct Lookup<T>(Peekable<Sorted<T>>);

impl<T: OfDocument> Lookup<T> {
    pub fn new(items: Sorted<T>) -> Self {
        Self(items.peekable())
    }

    pub fn take(&mut self, id: &str) -> Result<Vec<T>, Error> {
        let is_past = |item: &Result<T, Error>| item.as_ref().is_ok_and(|item| item.id() > id);
        let reached = self.0.peeking_take_while(|item| !is_past(item));
        reached.filter_ok(|item| item.id() == id).collect()
    }
}
