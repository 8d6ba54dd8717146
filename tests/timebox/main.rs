//! Tests against real servers. Run them with `make test`.

mod harness;
mod install;
mod operator;
mod rig;
mod support;
