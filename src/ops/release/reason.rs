//! Why something stands in a release's way, and what to do about it.

use std::collections::BTreeMap;
use std::fmt;

/// By object, as `kind/name`.
pub type Reasons = BTreeMap<String, Reason>;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Reason {
    pub cause: String,
    /// None if the only remedy is to wait, or if the reason was stored without one.
    pub remedy: Option<String>,
}

impl Reason {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: Some(remedy.into()) }
    }

    /// Adds an alternative remedy.
    pub fn or(self, other: &str) -> Self {
        let remedy = self.remedy.map_or(other.to_owned(), |it| format!("{it}, or {other}"));
        Self { remedy: Some(remedy), ..self }
    }

    /// Joins two reasons about one object.
    pub fn and(self, other: Self) -> Self {
        let remedies = Vec::from_iter(self.remedy.into_iter().chain(other.remedy));
        let remedy = (!remedies.is_empty()).then(|| remedies.join("; "));
        Self { cause: format!("{}; {}", self.cause, other.cause), remedy }
    }
}

impl From<String> for Reason {
    fn from(cause: String) -> Self {
        Self { cause, remedy: None }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

pub fn without_remedies(causes: BTreeMap<String, String>) -> Reasons {
    causes.into_iter().map(|(object, cause)| (object, cause.into())).collect()
}
