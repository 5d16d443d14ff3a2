//! What a node and the builder share: an image's layout, the node config, the PKI and the console.

pub mod config;
pub mod kubeconfig;
pub mod layout;
pub mod pki;
pub mod progress;
