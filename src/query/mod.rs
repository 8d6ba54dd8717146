//! Asks many boxes one question, and answers as one database that held them all would.

mod collate;
mod coverage;
mod definition;
mod feed;
mod field;
mod find;
mod gap;
mod json;
mod merge;
mod reduce;
mod view;

use futures::future::try_join_all;
use itertools::Itertools;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::calendar::Window;
use crate::couch::{self, Class, Database};
use collate::{Collation, Order};
pub use coverage::Collection;
use definition::Definition;
pub use feed::Row;
use feed::{Appetite, Feed, Scope};
pub use field::FieldPath;
pub use find::FindQuery;
use find::{FindPager, Index, MergeKey};
pub use gap::{Cause, Gap};
pub use merge::Rows;
use reduce::Reducer;
use view::ViewPager;
pub use view::{Output, ViewQuery};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Couch(#[from] couch::Error),
    #[error(
        "the answer would be partial:\n  {}\nGive --allow-partial to answer from the other boxes",
        .0.iter().format("\n  ")
    )]
    Partial(Vec<Gap>),
    #[error("no box can answer:\n  {}", .0.iter().format("\n  "))]
    Nothing(Vec<Gap>),
    #[error("the server has no box {0}… in that range; check the collection, --since and --until")]
    NoBoxes(String),
    #[error("no box in that range has the view {0}; check its name, which is DDOC/VIEW")]
    NoView(String),
    #[error(
        "the view {0} has a reduce function whose results cannot be combined, as those of _sum, \
         _count and _stats can; give --by-box for a result per box, or --no-reduce for its rows"
    )]
    CustomReduce(String),
    #[error("the view {view} has no reduce function in {database}, so it cannot be grouped")]
    NotGroupable { view: String, database: String },
    #[error(
        "the boxes sort with indexes that share no order, such as text indexes; give --by-box, \
         or name a JSON index with --use-index"
    )]
    NoSharedOrder,
    #[error("{database} gave a row that cannot be used: {cause}")]
    Row { database: String, cause: String },
    #[error(
        "for the key {key}, {value} from {database} cannot be added to {total}; emit values of \
         one shape, or give --by-box"
    )]
    Unaddable {
        database: String,
        key: String,
        total: String,
        value: String,
    },
    #[error(
        "{database} orders the keys {} and {} differently from Timebox's version of ICU, so \
         their totals could come out split; narrow the key range, or give --by-box",
        keys[0], keys[1]
    )]
    Collation { database: String, keys: [String; 2] },
}

#[derive(Clone, Debug)]
pub struct Query {
    pub ask: Ask,
    pub window: Window,
    pub partition: Option<String>,
    pub descending: bool,
    pub skip: usize,
    pub limit: Option<usize>,
    /// The most rows asked of a box at once. `None` goes by their size.
    pub page_size: Option<usize>,
    pub by_box: bool,
    pub allow_partial: bool,
    pub allow_mixed_views: bool,
}

#[derive(Clone, Debug)]
pub enum Ask {
    View(ViewQuery),
    Find(FindQuery),
}

pub struct Answer {
    /// The boxes that answer, oldest first.
    pub boxes: Vec<String>,
    /// What is left out. Empty unless the query allows a partial answer.
    pub gaps: Vec<Gap>,
    /// One stream, or with `by_box` one for each of `boxes`.
    pub streams: Vec<Rows>,
}

/// How one box is to be asked.
enum Source {
    View(ViewPager),
    Find(FindPager),
}

impl Query {
    /// Finds out whether the boxes can answer, and then starts asking them.
    pub async fn run(&self, collection: &Collection<'_>) -> Result<Answer, Error> {
        let coverage = collection.cover(self.window).await?;
        let mut gaps = coverage.gaps;
        if coverage.boxes.is_empty() && gaps.is_empty() {
            return Err(Error::NoBoxes(collection.policy.calendar.stem().into()));
        }
        let scope = |name: &String| Scope {
            database: collection.couch.background().database(name),
            partition: self.partition.clone(),
        };
        let scopes = coverage.boxes.iter().map(scope).collect();
        let (sources, reducer) = match &self.ask {
            Ask::View(view) => self.plan_view(view, scopes, &mut gaps).await?,
            Ask::Find(find) => (self.plan_find(find, scopes, &mut gaps).await?, None),
        };
        gaps.sort_by(|a, b| a.first.cmp(&b.first));
        match (gaps.is_empty(), sources.is_empty()) {
            (false, true) => Err(Error::Nothing(gaps)),
            (false, false) if !self.allow_partial => Err(Error::Partial(gaps)),
            _ => Ok(self.start(sources, reducer, gaps)),
        }
    }

    async fn plan_view(
        &self,
        view: &ViewQuery,
        scopes: Vec<Scope>,
        gaps: &mut Vec<Gap>,
    ) -> Result<(Vec<Source>, Option<Reducer>), Error> {
        let read = |scope: &Scope| Definition::read(scope.database.clone(), view);
        let definitions = try_join_all(scopes.iter().map(read)).await?;
        if !scopes.is_empty() && definitions.iter().all(Option::is_none) {
            return Err(Error::NoView(view.to_string()));
        }
        let boxes = without_empty_if_unlike(scopes, definitions).await?;
        let newest = boxes.iter().rev().find_map(|(scope, definition)| {
            Some((scope.database.name().to_owned(), definition.clone()?))
        });
        let mut sources = Vec::new();
        for (scope, definition) in boxes {
            let name = scope.database.name();
            let Some((definition, (than, newest))) = definition.zip(newest.as_ref()) else {
                gaps.push(Gap::of(name, Cause::NoView(view.to_string())));
                continue;
            };
            let difference = definition.difference(newest, self.allow_mixed_views);
            if let Some(part) = difference.filter(|_| !self.by_box) {
                let (view, than) = (view.to_string(), than.clone());
                gaps.push(Gap::of(name, Cause::OtherView { view, part, than }));
                continue;
            }
            let reduces = definition.reduce.is_some();
            if !reduces && matches!(view.output, Output::Groups | Output::GroupLevel(_)) {
                let (view, database) = (view.to_string(), name.to_owned());
                return Err(Error::NotGroupable { view, database });
            }
            sources.push(Source::View(ViewPager {
                scope,
                query: view.clone(),
                order: self.order(definition.collation),
                reduces,
                is_combined: !self.by_box,
                resume: None,
            }));
        }
        let reduce = newest.and_then(|(_, newest)| newest.reduce);
        let combine =
            |source: String| Reducer::named(&source).ok_or(Error::CustomReduce(view.to_string()));
        let reducer = reduce.filter(|_| !self.by_box).map(combine).transpose()?;
        Ok((sources, reducer))
    }

    async fn plan_find(
        &self,
        find: &FindQuery,
        scopes: Vec<Scope>,
        gaps: &mut Vec<Gap>,
    ) -> Result<Vec<Source>, Error> {
        let choose = |scope| Index::choose(scope, find, self.descending);
        let indexes = try_join_all(scopes.iter().map(choose)).await?;
        let boxes = without_empty_if_unlike(scopes, indexes).await?;
        let indexes: Vec<_> = boxes
            .iter()
            .filter_map(|(_, index)| index.clone())
            .collect();
        let key = match self.by_box {
            true => MergeKey::NONE,
            false => MergeKey::shared_by(&indexes, &find.sort).ok_or(Error::NoSharedOrder)?,
        };
        let mut sources = Vec::new();
        for (scope, index) in boxes {
            match index {
                None => gaps.push(Gap::of(scope.database.name(), Cause::NoIndex)),
                Some(index) => sources.push(Source::Find(FindPager {
                    scope,
                    query: find.clone(),
                    descending: self.descending,
                    index,
                    key: key.clone(),
                    bookmark: None,
                })),
            }
        }
        Ok(sources)
    }

    fn start(&self, sources: Vec<Source>, reducer: Option<Reducer>, gaps: Vec<Gap>) -> Answer {
        let limit = self.limit.unwrap_or(usize::MAX);
        let appetite = Appetite {
            boxes: sources.len(),
            with_documents: match &self.ask {
                Ask::View(view) => view.output == Output::RowsWithDocuments,
                Ask::Find(_) => true,
            },
            wanted: limit.saturating_add(self.skip),
            page_size: self.page_size.unwrap_or(usize::MAX),
        };
        let mut order = self.order(Collation::Unicode);
        let start = |source| match source {
            Source::View(pager) => {
                order = pager.order;
                Feed::start(&pager.scope.clone(), pager, appetite)
            }
            Source::Find(pager) => Feed::start(&pager.scope.clone(), pager, appetite),
        };
        let feeds: Vec<_> = sources.into_iter().map(start).collect();
        let merge = |feeds| Rows::merge(feeds, order, reducer, self.skip, limit);
        Answer {
            boxes: feeds.iter().map(|feed| feed.database.to_string()).collect(),
            gaps,
            streams: match self.by_box {
                true => feeds.into_iter().map(|feed| merge(vec![feed])).collect(),
                false => vec![merge(feeds)],
            },
        }
    }

    fn order(&self, collation: Collation) -> Order {
        Order {
            collation,
            descending: self.descending,
        }
    }
}

/// Pairs each box with its index. A box without documents adds nothing to an answer, so it is
/// no obstacle if its index is missing or, as in an upcoming box, already a newer one.
async fn without_empty_if_unlike<T: PartialEq>(
    scopes: Vec<Scope>,
    indexes: Vec<Option<T>>,
) -> Result<Vec<(Scope, Option<T>)>, couch::Error> {
    let are_alike = indexes.iter().all_equal();
    let mut boxes: Vec<_> = scopes.into_iter().zip(indexes).collect();
    if !are_alike {
        let ask = boxes
            .iter()
            .map(|(scope, _)| has_documents(&scope.database));
        let mut have_documents = try_join_all(ask).await?.into_iter();
        boxes.retain(|_| have_documents.next() == Some(true));
    }
    Ok(boxes)
}

async fn has_documents(database: &Database) -> Result<bool, couch::Error> {
    #[derive(Deserialize)]
    struct Listing {
        rows: Vec<IgnoredAny>,
    }

    let designs = database.get(&["_design_docs"]).cost(Class::Query, 1);
    let designs: Listing = designs.json().await?;
    // A box that has just vanished is not an empty one.
    let info = database.info().await?;
    Ok(info.is_none_or(|info| info.doc_count > designs.rows.len() as u64))
}
