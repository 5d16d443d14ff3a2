//! `kimg cluster`: the operator's side of a cluster.

mod access;
mod addons;
mod agents;
mod apply;
mod backup;
mod command;
mod configure;
pub mod credential;
mod defragment;
mod drain;
pub mod file;
pub mod fleet;
mod found;
mod logs;
pub mod node_config;
mod quorum;
mod remove;
mod restore;
mod roll;
mod rotate;
pub mod secrets;
mod session;
mod status;
mod survey;
mod upgrade;
pub mod user_data;

pub use command::{Command, run};
