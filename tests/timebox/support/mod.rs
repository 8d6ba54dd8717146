//! What tests and benchmarks need to drive real servers. None of it shares code with Timebox, so
//! it can judge what Timebox did. Helpers panic on failure, with the server's answer.

// Each test or benchmark binary uses a part.
#![allow(dead_code, unused_imports)]

mod bucket;
mod collection_file;
mod couch;
pub mod data;
mod dump;
pub mod harness;
mod kubernetes;
mod pause;
mod program;
mod proxy;
mod reply;
mod wait;

pub use bucket::Bucket;
pub use collection_file::CollectionFile;
pub use couch::{CouchCluster, CouchServer, encode};
pub use data::{Dataset, Ids, Shape};
pub use dump::{Attachment, Dump, Leaf};
pub use kubernetes::{ApiServer, Namespace, condition};
pub use pause::Pause;
pub use program::{Output, Program, Running, timebox};
pub use proxy::{Call, ClosedPort, Logged, Proxy};
pub use reply::Reply;
pub use wait::{eventually, eventually_within, until};
