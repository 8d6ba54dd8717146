//! Time-boxed databases for CouchDB and IBM Cloudant.
