//! What the doctor can find, and what it advises.

use serde::Serialize;

/// In the order of the report: what exposes or loses data comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    PublicSecurity,
    DatabaseBudget,
    NearSizeLimit,
    Conflicts,
    DesignDocDrift,
    ManyDatabases,
    DatabasePerUser,
    ManyReplications,
    UnboxedDatabase,
    OversizedShards,
    GrowingArrays,
    FrequentUpdates,
    LargeDocuments,
    Attachments,
    CustomReduce,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub check: Check,
    /// `None` if it concerns the whole server.
    pub database: Option<String>,
    pub evidence: String,
    pub remedy: &'static str,
}

impl Check {
    pub(super) fn found(self, database: Option<&str>, evidence: String) -> Finding {
        Finding {
            check: self,
            database: database.map(String::from),
            evidence,
            remedy: self.advice().1,
        }
    }

    pub fn title(self) -> &'static str {
        self.advice().0
    }

    fn advice(self) -> (&'static str, &'static str) {
        match self {
            Self::PublicSecurity => (
                "Open to anyone",
                "Name the members in _security, and on Cloudant remove the roles of `nobody`. For \
                 boxes, set database.security.",
            ),
            Self::DatabaseBudget => (
                "Near the database budget",
                "At the budget, no new box is created. Lower retention.keep, set minKeep, use a \
                 longer period, or delete unused databases.",
            ),
            Self::NearSizeLimit => (
                "Documents near the 1 MB limit",
                "Cloudant refuses a document past 1 MB. Split these into one document for each \
                 item or event before their next update fails.",
            ),
            Self::Conflicts => (
                "Conflicts",
                "Readers and indexes see only the winner, and each loser slows every read. Merge \
                 them and delete the losers, then let each writer add documents of its own.",
            ),
            Self::DesignDocDrift => (
                "Design docs that differ between boxes",
                "A query across these boxes fails or mixes meanings. Keep the design docs in a \
                 ConfigMap or a template database, with designDocs.applyTo: All.",
            ),
            Self::ManyDatabases => (
                "More than 500 databases",
                "Each costs open files, memory and internal replication. Use longer periods, \
                 archive old boxes, or spread the databases over several instances.",
            ),
            Self::DatabasePerUser => (
                "A database for each user",
                "The count grows with your users, and no query spans them. Keep them in one \
                 partitioned database, with the user as the partition key.",
            ),
            Self::ManyReplications => (
                "Many replication jobs",
                "Each holds connections and uses up reads. Merge the databases that they join, or \
                 run one-off replications in turn instead of continuous ones.",
            ),
            Self::UnboxedDatabase => (
                "An ever-growing database",
                "Deleting old documents leaves tombstones, and indexes take ever longer to build. \
                 Describe it as a TimeBoxedCollection and move it with `timebox split`.",
            ),
            Self::OversizedShards => (
                "Oversized shards",
                "Compaction and indexing work a shard at a time. Use a shorter period, or raise \
                 database.shards for the boxes to come.",
            ),
            Self::GrowingArrays => (
                "Ever-growing arrays",
                "Each addition rewrites the whole document and risks a conflict. Write each item \
                 as a document that names its parent, and gather them with a view.",
            ),
            Self::FrequentUpdates => (
                "Documents that are updated too often",
                "Frequent updates cause conflicts and constant reindexing. Write each change as a \
                 new, immutable document, and let a view work out the present state.",
            ),
            Self::LargeDocuments => (
                "Documents above 10 KB",
                "They are read, indexed and rewritten whole. Keep together only what changes \
                 together, and move bulky values to object storage.",
            ),
            Self::Attachments => (
                "Attachments",
                "They slow replication, compaction and archiving, and cost more than object \
                 storage. Put the files in a bucket and keep their keys in the documents.",
            ),
            Self::CustomReduce => (
                "Custom reduce functions",
                "Use _sum, _count or _stats. They run inside the server, are the only ones that \
                 partitioned views allow, and `timebox query` can combine them across boxes.",
            ),
        }
    }
}
