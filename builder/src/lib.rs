//! Builds reproducible Kubernetes node images: `recipe → lock → store → tree → formats`.

mod atomic;
pub mod build;
mod bundle;
pub mod cli;
pub mod cluster;
mod content;
mod digest;
mod format;
mod lock;
mod oci;
mod parallel;
mod path;
pub mod problem;
mod progress;
mod recipe;
mod registry;
pub mod run;
mod secrets;
mod serve;
mod site;
mod socks;
mod source;
mod store;
mod toml_file;
mod tree;
mod unpack;
mod web;
