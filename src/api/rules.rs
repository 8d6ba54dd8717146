//! The CEL rules of the CRDs. Each message says what to write.
//!
//! The CRDs set no defaults in a spec, so that what is stored is what is in Git. A rule about a
//! field with a default therefore spells the default out.

use itertools::Itertools;
use kube::core::cel::{Rule, validate};
use schemars::Schema;

use super::duration;
use crate::calendar::{LONGEST_FORMAT, LONGEST_PREFIX, Period};

pub const NAME_ADVICE: &str =
    "must start with a lowercase letter and hold only a-z, 0-9 and _$()+-/";
pub const ZONE_ADVICE: &str = "must be an IANA time zone, such as UTC or America/Chicago";
pub const OWNER_ADVICE: &str = "must be namespace/name or instance/namespace/name";
pub const ONE_SOURCE_ADVICE: &str = "give configMapRef or templateDatabase, not both";
pub const ONE_AUTH_ADVICE: &str = "give exactly one of basic, iam and trustedProfile";
pub const NO_CREDENTIALS_ADVICE: &str = "must hold no credentials; put them in a Secret";
pub const NOT_ZERO_ADVICE: &str = "must be longer than 0s";
pub const MIN_KEEP_ADVICE: &str = "minKeep must be at most keep";
pub const ARCHIVE_ADVICE: &str = "retention archives boxes, so give archive.s3; to delete boxes \
    and keep no copy, set retention.action to DeleteWithoutArchive";
pub const MEMBERS_ADVICE: &str = "give members.names or members.roles, as a database without \
    members is public; if it should be, write members: {roles: []}";

const DATABASE_NAME: &str = "^[a-z][a-z0-9_$()+/-]*$";

fn add(schema: &mut Schema, rule: impl Into<String>, message: impl AsRef<str>) {
    validate(schema, Rule::new(rule).message(message.as_ref())).expect("a rule is JSON");
}

/// The API server refuses a rule unless the size of its input bounds its cost.
fn text(schema: &mut Schema, longest: usize, pattern: &str, message: &str) {
    schema.insert("maxLength".into(), longest.into());
    add(schema, format!("self.matches('{pattern}')"), message);
}

fn items(list: &mut Schema) -> &mut Schema {
    let items = list.get_mut("items").expect("a list");
    items.try_into().expect("a schema")
}

/// A CEL expression for a field's value, or its default.
fn effective(object: &str, field: &str, default: &str) -> String {
    format!("(has({object}.{field}) ? {object}.{field} : {default})")
}

fn period_of(object: &str) -> String {
    effective(object, "period", &format!("'{}'", Period::default()))
}

fn zone_of(object: &str) -> String {
    effective(object, "timeZone", "'UTC'")
}

/// `value` gives the field's value in an object. Spelling a default out is then no change.
fn immutable(schema: &mut Schema, field: &str, value: impl Fn(&str) -> String) {
    let rule = format!("{} == {}", value("self"), value("oldSelf"));
    let message = format!("{field} is immutable; to use another, create a new resource");
    add(schema, rule, message);
}

pub fn object_name(schema: &mut Schema) {
    let advice = "must be a Kubernetes name, of a-z, 0-9, - and . with no namespace";
    text(schema, 253, "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", advice);
}

pub fn namespace(schema: &mut Schema) {
    let advice = "must be the name of one namespace, of a-z, 0-9 and -";
    text(schema, 63, "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", advice);
}

pub fn database_name(schema: &mut Schema) {
    text(schema, 238, DATABASE_NAME, NAME_ADVICE);
}

pub fn prefix(schema: &mut Schema) {
    text(schema, LONGEST_PREFIX, DATABASE_NAME, NAME_ADVICE);
}

pub fn prefixes(schema: &mut Schema) {
    prefix(items(schema));
}

pub fn owners(schema: &mut Schema) {
    text(items(schema), 600, "^([^/ ]+/){1,2}[^/ ]+$", OWNER_ADVICE);
}

pub fn duration(schema: &mut Schema) {
    text(schema, 50, duration::PATTERN, duration::ADVICE);
}

pub fn not_zero(schema: &mut Schema) {
    add(schema, "self.matches('[1-9]')", NOT_ZERO_ADVICE);
}

pub fn url(schema: &mut Schema) {
    let advice = "must be like https://host:port/path, with no space, ? or #";
    text(schema, 2048, "^https?://[^/?# ]+(/[^?# ]*)?$", advice);
    add(schema, "!self.contains('@')", NO_CREDENTIALS_ADVICE);
}

pub fn time_zone(schema: &mut Schema) {
    // The field is immutable, so a misspelt zone is best refused before it is stored.
    let zones = chrono_tz::TZ_VARIANTS.iter().join(" ");
    schema.insert("maxLength".into(), 64.into());
    let rule = format!("' {zones} '.contains(' ' + self + ' ') && !self.contains(' ')");
    add(schema, rule, ZONE_ADVICE);
}

pub fn name_format(schema: &mut Schema) {
    let advice = "must start with {prefix} and then _, - or /, such as {prefix}_{YYYY}_{MM}";
    text(schema, LONGEST_FORMAT, "^[{]prefix[}][_/-]", advice);
    add(
        schema,
        "self.matches('^([a-z0-9_$()+/-]|[{](prefix|YYYY|Q|MM|WW|DD|HH)[}])*$')",
        "may hold only {prefix} {YYYY} {Q} {MM} {WW} {DD} {HH}, a-z, 0-9 and _$()+-/",
    );
}

pub fn auth(schema: &mut Schema) {
    let rule = "[has(self.basic), has(self.iam), has(self.trustedProfile)].exists_one(it, it)";
    add(schema, rule, ONE_AUTH_ADVICE);
}

pub fn security(schema: &mut Schema) {
    schema.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
    let members = "has(self.members) && (has(self.members.names) || has(self.members.roles))";
    let rule = format!("has(self.cloudant) || {members}");
    add(schema, rule, MEMBERS_ADVICE);
}

pub fn design_docs(schema: &mut Schema) {
    let rule = "!has(self.configMapRef) || !has(self.templateDatabase)";
    add(schema, rule, ONE_SOURCE_ADVICE);
}

pub fn retention(schema: &mut Schema) {
    let rule = "!has(self.minKeep) || self.minKeep <= self.keep";
    add(schema, rule, MIN_KEEP_ADVICE);
}

pub fn bucket(schema: &mut Schema) {
    let advice = "must be the bucket's name alone, with no s3:// or /; give a path as prefix";
    text(schema, 255, "^[A-Za-z0-9][A-Za-z0-9._-]*$", advice);
}

pub fn storage_class(schema: &mut Schema) {
    schema.insert("maxLength".into(), 64.into());
    add(
        schema,
        "!(self.upperAscii() in ['GLACIER', 'DEEP_ARCHIVE', 'ACCELERATED'])",
        "must be a class that can be read at once, such as STANDARD_IA, since every archive is \
         read back; a bucket rule can move data/ to cold storage later",
    );
}

pub fn encryption(schema: &mut Schema) {
    let rule = "!has(self.kmsKeyId) || self.algorithm == 'aws:kms'";
    add(schema, rule, "kmsKeyId needs algorithm aws:kms");
}

pub fn collection(schema: &mut Schema) {
    let (period, zone) = (period_of("self"), zone_of("self"));
    add(
        schema,
        format!("{period} != 'Hour' || {zone} in ['UTC', 'Etc/UTC']"),
        "period Hour needs timeZone UTC, as a local hour can repeat or be skipped",
    );
    for each in Period::ALL {
        let fields = each.format_fields().collect_vec();
        let has_each = fields
            .iter()
            .map(|f| format!("self.nameFormat.contains('{f}')"));
        // One more brace opens {prefix}.
        let pieces = fields.len() + 2;
        let rule = format!(
            "!has(self.nameFormat) || {period} != '{each}' || \
             {} && size(self.nameFormat.split('{{')) == {pieces}",
            has_each.format(" && ")
        );
        let message = format!(
            "nameFormat must hold each of {} once, and no other field, when the period is {each}, \
             such as {}",
            fields.join(" "),
            each.default_format()
        );
        add(schema, rule, message);
    }
    let only_deletes =
        "has(self.retention.action) && self.retention.action == 'DeleteWithoutArchive'";
    let rule = format!("!has(self.retention) || has(self.archive) || {only_deletes}");
    add(schema, rule, ARCHIVE_ADVICE);

    immutable(schema, "period", period_of);
    immutable(schema, "timeZone", zone_of);
    let defaults = Period::ALL.map(|each| format!("'{each}': '{}'", each.default_format()));
    immutable(schema, "nameFormat", |object| {
        let default = format!("{{{}}}[{period}]", defaults.join(", "));
        effective(object, "nameFormat", &default)
    });
}

/// The rules about the prefix need `metadata.name`, which only the root of an object can see.
pub fn collection_root(schema: &mut Schema) {
    add(
        schema,
        "has(self.spec.prefix) || self.metadata.name.matches('^[a-z][a-z0-9-]*$')",
        "a database's name cannot hold a dot or start with a digit, so give spec.prefix",
    );
    immutable(schema, "spec.prefix", |object| {
        effective(object, "spec.prefix", &format!("{object}.metadata.name"))
    });
}

pub fn restore(schema: &mut Schema) {
    for field in ["collectionRef.name", "database"] {
        immutable(schema, field, |object| format!("{object}.{field}"));
    }
}

/// Refuses unknown fields for every client.
///
/// Only some clients ask the API server to refuse them. For the others it drops them in silence,
/// and a dropped `hold:` or `pause:` would cost a box. Fields that are preserved instead cannot be
/// named in CEL, but they can be counted.
pub fn closed(schema: &mut Schema) {
    let properties = schema.get("properties").and_then(|all| all.as_object());
    let fields = properties.expect("an object").keys().cloned().collect_vec();
    let known = fields.iter().map(|f| format!("(has(self.{f}) ? 1 : 0)"));
    let rule = format!("size(dyn(self)) <= {}", known.format(" + "));
    let message = format!(
        "has an unknown field; check spelling and indentation against {}",
        fields.join(", ")
    );
    schema.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
    add(schema, rule, message);
}
