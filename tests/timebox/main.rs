//! Tests against real servers. Run them with `make test`.

mod archive;
mod cli;
mod cloudant;
mod doctor;
mod harness;
mod install;
mod operator;
mod planning;
mod query;
mod resources;
mod rig;
mod safety;
mod split;
mod support;
