//! Builds reproducible Kubernetes node images: `recipe → lock → store → tree → formats`.

mod addon;
mod atomic;
mod build;
mod bundle;
pub mod cli;
mod cluster;
mod content;
mod digest;
mod format;
#[cfg(test)]
mod fuzz;
mod lock;
mod oci;
mod parallel;
mod path;
mod problem;
mod process;
mod progress;
mod publish;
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
