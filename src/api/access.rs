//! Which collections an account serves.

use kube::ResourceExt;

use super::{CouchAccount, Error, Result, namespace_of};
use crate::calendar::{Calendar, SEPARATORS};
use crate::plan::{DesignSource, Policy};

impl CouchAccount {
    /// Refuses a collection of another namespace unless it stays within a prefix granted to it.
    pub fn admit(&self, policy: &Policy) -> Result<()> {
        if policy.owner.namespace == namespace_of(self) {
            return Ok(());
        }
        self.check_tenant(policy)
            .map_err(|problem| Error::NotGranted {
                account: format!("{}/{}", namespace_of(self), self.name_any()),
                problem,
            })
    }

    fn check_tenant(&self, policy: &Policy) -> Result<(), String> {
        let (namespace, calendar) = (&policy.owner.namespace, &policy.calendar);
        let prefix = calendar.prefix();
        let is_granted = |wanted: &str| self.grants().any(|grant| grant == (namespace, wanted));
        if !is_granted(prefix) {
            return Err(format!(
                "does not grant prefix {prefix} to namespace {namespace}; its owner can add \
                 {{namespace: {namespace}, prefixes: [{prefix}]}} to spec.tenants"
            ));
        }
        // Where one prefix extends another, the longer one has the names that start with it.
        let mut longer = self.grants().map(|(_, other)| other).filter(|other| {
            other.len() > prefix.len() && other.starts_with(prefix) && !is_granted(other)
        });
        // The account's own namespace needs no grants, so its prefixes are not listed.
        let lengthens_prefix = calendar.stem()[prefix.len() + 1..].contains(SEPARATORS);
        if lengthens_prefix || longer.clone().any(|other| calendar.reaches(other)) {
            return Err(format!(
                "grants prefix {prefix}, but the nameFormat reaches the names of a longer prefix; \
                 leave nameFormat out, or ask for that prefix"
            ));
        }
        let DesignSource::Template(template) = &policy.design_source else {
            return Ok(());
        };
        let is_under = |other: &str| {
            let rest = template.strip_prefix(other);
            rest.is_some_and(|rest| rest.starts_with(SEPARATORS))
        };
        if !calendar.owns_prefix_of(template)
            || longer.any(is_under)
            || is_dated_under_longer_prefix(calendar, template)
        {
            return Err(format!(
                "grants prefix {prefix}, but templateDatabase {template} lies outside it; name it \
                 like {}template",
                &calendar.stem()[..=prefix.len()]
            ));
        }
        Ok(())
    }

    /// Each granted pair of a namespace and a prefix.
    fn grants(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        self.spec.tenants.iter().flat_map(|tenant| {
            let prefixes = tenant.prefixes.iter();
            prefixes.map(|prefix| (tenant.namespace.as_str(), prefix.as_str()))
        })
    }
}

/// Whether `name` looks like another collection's box: one more word, and then a year.
fn is_dated_under_longer_prefix(calendar: &Calendar, name: &str) -> bool {
    let after_word = name[calendar.prefix().len() + 1..].split_once(SEPARATORS);
    let has_year = |text: &str| {
        let mut runs = text.as_bytes().windows(4);
        runs.any(|run| run.iter().all(u8::is_ascii_digit))
    };
    calendar.parse(name).is_none() && after_word.is_some_and(|(_, rest)| has_year(rest))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::TimeBoxedCollection;

    fn admit(namespace: &str, mut spec: Value) -> Result<()> {
        let account: CouchAccount = serde_json::from_value(json!({
            "metadata": {"namespace": "platform", "name": "main"},
            "spec": {"url": "http://couchdb", "auth": {}, "tenants": [
                {"namespace": "billing", "prefixes": ["invoices", "refunds"]},
                {"namespace": "europe", "prefixes": ["invoices_eu", "refunds_2030"]},
            ]},
        }))
        .unwrap();
        spec["accountRef"] = json!({"name": "main", "namespace": "platform"});
        let metadata = json!({"namespace": namespace, "name": "invoices"});
        let collection: TimeBoxedCollection =
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        account.admit(&collection.policy("timebox").unwrap())
    }

    fn template(name: &str) -> Value {
        json!({"designDocs": {"templateDatabase": name}})
    }

    #[test]
    fn a_tenant_is_served_within_its_prefix() {
        admit("billing", json!({})).unwrap();
        admit("billing", json!({"nameFormat": "{prefix}-y{YYYY}m{MM}"})).unwrap();
        admit("billing", template("invoices_design_template")).unwrap();
        admit("europe", json!({"prefix": "invoices_eu"})).unwrap();
    }

    #[test]
    fn the_accounts_own_namespace_needs_no_grant() {
        admit("platform", template("anything")).unwrap();
    }

    #[test]
    fn a_tenant_is_refused_whatever_leaves_its_prefix() {
        let cases = [
            ("shop", json!({})),
            ("europe", json!({})),
            ("billing", json!({"prefix": "invoice"})),
            ("billing", json!({"prefix": "invoices_eu"})),
            ("billing", json!({"prefix": "refunds"})),
            ("billing", json!({"nameFormat": "{prefix}_eu_{YYYY}_{MM}"})),
            ("billing", json!({"nameFormat": "{prefix}_us_{YYYY}_{MM}"})),
            ("billing", template("orders_2027_01")),
            ("billing", template("invoices")),
            ("billing", template("invoices2_template")),
            ("billing", template("invoices_eu_template")),
            ("billing", template("invoices_eu_2027_01")),
            ("billing", template("invoices_us_2027_01")),
        ];
        for (namespace, spec) in cases {
            let refusal = admit(namespace, spec.clone()).err();
            let reason = refusal.map(|error| error.reason());
            assert_eq!(reason, Some("NotGranted"), "{namespace}: {spec}");
        }
    }
}
