//! How long a throttle makes an archive take.

use std::time::Duration;

use super::listing::ROWS_PER_PAGE;
use super::reader::{JOB_BYTES, LEAVES_PER_JOB};
use crate::couch::{DatabaseInfo, Rates};

/// `None` where no rate sets a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThrottledTime {
    /// Documents in their first revision come by the range, and a range is one query.
    pub never_updated: Option<Duration>,
    /// Any other document is one read.
    pub all_updated: Option<Duration>,
}

/// The time that `rates` allow for listing a database and reading it `passes` times.
pub fn throttled_time(info: &DatabaseInfo, rates: Rates, passes: u32) -> ThrottledTime {
    let (documents, passes) = (info.documents(), u64::from(passes));
    let pages = documents.div_ceil(ROWS_PER_PAGE as u64);
    let ranges =
        (documents.div_ceil(LEAVES_PER_JOB as u64)).max(info.data_bytes.div_ceil(JOB_BYTES as u64));
    let at = |rate: Option<u32>, units: u64| {
        rate.map(|rate| Duration::from_secs(units.div_ceil(rate.max(1).into())))
    };
    ThrottledTime {
        never_updated: at(rates.queries, pages + ranges * passes),
        all_updated: at(rates.reads, documents * passes).max(at(rates.queries, pages)),
    }
}
