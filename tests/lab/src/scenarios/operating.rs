pub const ALL: &[super::Scenario] = &[];
