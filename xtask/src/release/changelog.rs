//! The breaks that CHANGELOG.md owns up to.

/// The names in code spans of the newest section, each split at `::`.
pub(super) struct Named(Vec<Vec<String>>);

impl Named {
    pub(super) fn in_changelog(text: &str) -> Self {
        let newest = text.split("\n## ").nth(1).unwrap_or_default();
        let name = |span: &str| {
            let path = span.split(|c: char| !(c.is_alphanumeric() || "_:".contains(c))).next();
            path.unwrap_or_default().split("::").map(String::from).collect()
        };
        Self(newest.split('`').skip(1).step_by(2).map(name).collect())
    }

    /// An item is named alone, or with any member. A member is named alone, or after its own item.
    pub(super) fn has(&self, path: &str, member: Option<&str>) -> bool {
        let item = path.rsplit("::").next().unwrap_or(path);
        self.0.iter().any(|name| match (member, &name[..]) {
            (None, name) => name.iter().any(|part| part == item),
            (Some(member), [alone]) => alone == member,
            (Some(member), [.., owner, last]) => owner == item && last == member,
            (Some(_), []) => false,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_the_newest_section_names_is_accepted() {
        let text =
            "# Log\n## Next\n`Sink::notice` and `take(&mut self)`, not Other.\n## Old\n`Gone`";
        let named = super::Named::in_changelog(text);
        assert!(named.has("a::Sink", Some("notice")) && named.has("a::Any", Some("take")));
        assert!(named.has("a::Sink", None));
        assert!(!named.has("a::Tap", Some("notice")) && !named.has("a::Sink", Some("event")));
        assert!(!named.has("a::Other", None) && !named.has("a::Gone", None));
    }
}
