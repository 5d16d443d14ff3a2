//! What a node and the builder share: an image's layout, the node config, the PKI, the console and
//! the agents' API.

pub mod addon;
pub mod archive;
pub mod config;
#[cfg(test)]
mod fuzz;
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

pub fn sha256(bytes: impl AsRef<[u8]>) -> [u8; 32] {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes.as_ref());
    digest.as_ref().try_into().expect("SHA-256 has 32 bytes")
}
