//! kimg as a newcomer meets it: its packages, its manual's examples and its schemas.

mod examples;
mod installs;
