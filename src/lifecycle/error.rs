use crate::{archive, couch, store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Couch(#[from] couch::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Archive(#[from] archive::Error),
    #[error(
        "no slot is free for {name}: the server has {count} databases and the budget is {budget}; raise `budget.maxDatabases`, lower `retention.minKeep` or delete other databases"
    )]
    BudgetFull {
        name: String,
        count: usize,
        budget: u32,
    },
    #[error(
        "Cloudant will not create {name}, so the instance has reached its cap on databases (or the key lacks the Manager role); ask IBM to raise the cap or delete other databases: {refusal}"
    )]
    CapReached { name: String, refusal: couch::Error },
    #[error("{0}")]
    NoDesignSource(String),
    /// The box is not what it was a moment ago. The next pass starts from what it is now.
    #[error("{name} changed: {what}")]
    Changed { name: String, what: String },
    /// The box may no longer be retired, or not by this process.
    #[error("retirement stopped: {0}")]
    Withdrawn(String),
    /// Whether the box may still be retired could not be found out.
    #[error("cannot confirm that the box may still be deleted: {0}")]
    Unconfirmed(String),
    #[error("deletion waits until all copies agree: {0}")]
    CopiesDisagree(String),
}

impl Error {
    pub(super) fn changed(db: &couch::Database, what: impl ToString) -> Self {
        Self::Changed {
            name: db.name().to_owned(),
            what: what.to_string(),
        }
    }

    pub fn is_budget_full(&self) -> bool {
        matches!(self, Self::BudgetFull { .. } | Self::CapReached { .. })
    }

    /// A short, stable name for conditions and metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Couch(error) => error.reason(),
            Self::Store(error) => error.reason(),
            Self::Archive(error) => error.reason(),
            Self::BudgetFull { .. } | Self::CapReached { .. } => "BudgetFull",
            Self::NoDesignSource(_) => "DesignSourceMissing",
            Self::Changed { .. } => "BoxChanged",
            Self::Withdrawn(_) => "Withdrawn",
            Self::Unconfirmed(_) => "Unconfirmed",
            Self::CopiesDisagree(_) => "CopiesDisagree",
        }
    }
}
