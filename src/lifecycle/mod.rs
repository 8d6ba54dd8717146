//! Carries out what the planner decides, against CouchDB and the store.

pub mod seal;
mod shards;
