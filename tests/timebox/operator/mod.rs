//! The operator, on a real API server, CouchDB and MinIO.

mod budget;
mod design_docs;
mod monitoring;
mod ownership;
mod restores;
mod retention;
mod rotation;
mod troubles;
