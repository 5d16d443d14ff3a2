//! Builds reproducible Kubernetes node images: `recipe → lock → store → tree → formats`.

pub mod problem;
pub mod toml_file;
