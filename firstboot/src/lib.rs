//! What a node and the builder share: an image's layout, the node config, the PKI, the console and
//! the agents' API.

pub mod addon;
pub mod archive;
pub mod config;
pub mod image;
pub mod kubeconfig;
pub mod layout;
pub mod pki;
pub mod progress;
pub mod remote;
pub mod sigv4;
pub mod splice;
pub mod standing;
pub mod yaml_bounds;
