//! When control planes take backups, and where those go.

use serde::{Deserialize, Serialize};

use super::{Invalid, Span};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Backups {
    /// Zero turns the schedule off.
    pub every: Span,
    /// How many each control plane keeps on its own disk.
    pub keep: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<Bucket>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    /// What comes before an object's name.
    pub url: String,
    pub region: String,
    /// Without these two, the instance's profile is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access_key_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_variable: Option<String>,
}

impl Bucket {
    /// The name of its secret among a node's passwords, which no registry can have.
    pub const PASSWORD: &str = "backup/s3";
}

impl Default for Backups {
    fn default() -> Self {
        Self { every: Span(6 * Span::HOUR.0), keep: 8, s3: None }
    }
}

impl Backups {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        if self.keep == 0 {
            let hint = "keep one or more, or set `every = \"0s\"`";
            return Err(Invalid::new("keep", "no backup would be kept".into(), hint));
        }
        let Some(bucket) = &self.s3 else { return Ok(()) };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/".contains(c);
        let is_url = ["https://", "http://"].iter().any(|scheme| bucket.url.starts_with(scheme));
        if !is_url || ![&bucket.url, &bucket.region].iter().all(|it| it.chars().all(is_plain)) {
            let hint = "write it like https://BUCKET.s3.REGION.amazonaws.com/FOLDER";
            return Err(Invalid::new("s3", "this is not a bucket's URL and region".into(), hint));
        }
        if bucket.access_key_id.is_some() != bucket.secret_variable.is_some() {
            let hint = "give both `access_key_id` and `secret_variable`, or neither";
            return Err(Invalid::new("s3", "this is half a login".into(), hint));
        }
        Ok(())
    }
}
