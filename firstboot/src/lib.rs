//! The node side of kimg, and what the builder shares with it.

pub mod layout;
