//! Builds reproducible Kubernetes node images: `recipe → lock → store → tree → formats`.

pub mod cluster;
pub mod problem;
pub mod run;
pub mod toml_file;
