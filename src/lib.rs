//! Time-boxed databases for CouchDB and IBM Cloudant.
//!
//! `docs/architecture.md` explains how the modules fit together.

pub mod api;
pub mod archive;
pub mod calendar;
pub mod cli;
pub mod clock;
pub mod couch;
pub mod doctor;
pub mod lifecycle;
pub mod marker;
pub mod operator;
pub mod plan;
pub mod progress;
pub mod query;
mod quote;
pub mod split;
pub mod store;
