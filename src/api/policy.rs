//! From a collection's spec to its policy.
//!
//! Whatever the planner relies on is checked here again, since the installed CRD may be older
//! than this program.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use chrono_tz::Tz;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::collection::MOST_AHEAD;
use super::{
    DesignDocsSpec, Error, Result, RetentionSpec, SecuritySpec, TimeBoxedCollection, created,
    namespace_of, rules,
};
use crate::calendar::{Calendar, is_database_name};
use crate::marker::{Owner, SEAL_KEY};
use crate::plan::{DesignSource, Policy, Retention};

const DEFAULT_GRACE_PERIOD: TimeDelta = TimeDelta::hours(24);

impl TimeBoxedCollection {
    /// What the collection asks of the operator named `instance`.
    pub fn policy(&self, instance: &str) -> Result<Policy> {
        let spec = &self.spec;
        refuse_unknown("*", &spec.unknown)?;
        let calendar = self.calendar()?;
        let create_ahead = spec.create_ahead.unwrap_or(calendar.default_create_ahead());
        if create_ahead > MOST_AHEAD {
            let problem = format!("must be at most {MOST_AHEAD}");
            return Err(Error::invalid("createAhead", problem));
        }
        let database = spec.database.clone().unwrap_or_default();
        let design_docs = spec.design_docs.clone().unwrap_or_default();
        let adopt_from = spec.adopt_from.iter().map(|text| owner(text, instance));
        Ok(Policy {
            owner: Owner {
                instance: instance.into(),
                namespace: namespace_of(self).into(),
                name: self.name_any(),
            },
            // No database can have been made for a collection that is not yet applied.
            created: created(self).unwrap_or(DateTime::<Utc>::MAX_UTC),
            calendar,
            create_ahead,
            adopt_existing: spec.adopt_existing,
            adopt_from: adopt_from.collect::<Result<_>>()?,
            partitioned: database.partitioned,
            shards: database.shards,
            security: database.security.as_ref().map(security).transpose()?,
            apply_to: design_docs.apply_to,
            design_source: design_source(design_docs)?,
            retention: (spec.retention.as_ref())
                .map(|retention| self.retention(retention))
                .transpose()?,
            suspend: spec.suspend,
        })
    }

    pub fn calendar(&self) -> Result<Calendar> {
        let spec = &self.spec;
        let zone = spec.time_zone.as_deref().unwrap_or("UTC");
        let zone = zone
            .parse::<Tz>()
            .map_err(|_| Error::invalid("timeZone", format!("{zone:?} {}", rules::ZONE_ADVICE)))?;
        let prefix = spec.prefix.clone().unwrap_or_else(|| self.name_any());
        let format = spec.name_format.as_deref();
        Ok(Calendar::new(&prefix, spec.period, zone, format)?)
    }

    fn retention(&self, spec: &RetentionSpec) -> Result<Retention> {
        refuse_unknown("retention", &spec.unknown)?;
        let archive = self.spec.archive.as_ref();
        if spec.action.archives() && archive.is_none() {
            return Err(Error::invalid("archive", rules::ARCHIVE_ADVICE));
        }
        let min_keep = spec.min_keep.unwrap_or(spec.keep);
        if min_keep > spec.keep {
            return Err(Error::invalid("retention", rules::MIN_KEEP_ADVICE));
        }
        Ok(Retention {
            keep: spec.keep,
            min_keep,
            action: spec.action,
            verify: archive.map(|archive| archive.verify).unwrap_or_default(),
            grace_period: match &spec.grace_period {
                Some(text) => text.parse("retention.gracePeriod")?,
                None => DEFAULT_GRACE_PERIOD,
            },
            holds: spec.holds.iter().map(|name| name.trim().into()).collect(),
            paused: spec.paused,
        })
    }
}

/// A field that is passed over could be the one that protects a box.
fn refuse_unknown(field: &'static str, unknown: &BTreeMap<String, Value>) -> Result<()> {
    match unknown.keys().next() {
        None => Ok(()),
        Some(key) => Err(Error::invalid(
            field,
            format!(
                "unknown field {key:?}; check its spelling and indentation, or upgrade Timebox"
            ),
        )),
    }
}

fn owner(text: &str, own_instance: &str) -> Result<Owner> {
    let invalid = || Error::invalid("adoptFrom", format!("{text:?} {}", rules::OWNER_ADVICE));
    let (instance, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] => (own_instance, namespace, name),
        [instance, namespace, name] => (instance, namespace, name),
        _ => return Err(invalid()),
    };
    if [instance, namespace, name].contains(&"") {
        return Err(invalid());
    }
    Ok(Owner {
        instance: instance.into(),
        namespace: namespace.into(),
        name: name.into(),
    })
}

fn security(spec: &SecuritySpec) -> Result<Value> {
    let invalid = |problem: &str| Err(Error::invalid("database.security", problem));
    let members = spec.members.clone().unwrap_or_default();
    if members.names.is_none() && members.roles.is_none() && spec.cloudant.is_none() {
        return invalid(rules::MEMBERS_ADVICE);
    }
    if spec.other.contains_key(SEAL_KEY) {
        return invalid(&format!("remove {SEAL_KEY}, which only a seal may set"));
    }
    Ok(json!(spec))
}

fn design_source(spec: DesignDocsSpec) -> Result<DesignSource> {
    match (spec.config_map_ref, spec.template_database) {
        (None, None) => Ok(DesignSource::CopyForward),
        (Some(config_map), None) => Ok(DesignSource::ConfigMap(config_map.name)),
        (None, Some(name)) if is_database_name(&name) => Ok(DesignSource::Template(name)),
        (None, Some(_)) => Err(Error::invalid(
            "designDocs.templateDatabase",
            rules::NAME_ADVICE,
        )),
        (Some(_), Some(_)) => Err(Error::invalid("designDocs", rules::ONE_SOURCE_ADVICE)),
    }
}
