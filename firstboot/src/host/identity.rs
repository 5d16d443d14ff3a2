//! What must differ on every node, and so cannot be in the image: storage names and host keys.

use std::collections::BTreeMap;

use anyhow::Result;
use kimg_firstboot::config::cloud::Hidden;
use kimg_firstboot::sha256;

use super::once::Once;
use crate::system::{self, PRIVATE, PUBLIC};

/// RSA is left out: it takes seconds to make, and every client has these.
const HOST_KEYS: [&str; 2] = ["ed25519", "ecdsa"];

/// The names derive from the machine id. One that the user has written stays.
pub fn name_initiators() -> Result<()> {
    let machine_id = fs_err::read_to_string("/etc/machine-id")?;
    let hash = sha256(format!("kimg initiator {}", machine_id.trim()));
    let id = uuid::Builder::from_random_bytes(hash[..16].try_into()?).into_uuid();
    for (path, line) in [
        (
            "/etc/iscsi/initiatorname.iscsi",
            format!("InitiatorName=iqn.1993-08.org.debian:01:{}", id.simple()),
        ),
        ("/etc/nvme/hostnqn", format!("nqn.2014-08.org.nvmexpress:uuid:{id}")),
        ("/etc/nvme/hostid", id.to_string()),
    ] {
        let present = system::read_if_present(path)?.unwrap_or_default();
        let present = String::from_utf8_lossy(&present);
        // Debian's package ships this request in the place of a name.
        if present.trim().is_empty() || present.contains("GenerateName=yes") {
            system::write(path, line + "\n", PUBLIC)?;
        }
    }
    Ok(())
}

pub fn start_ssh(once: &Once, given: &BTreeMap<String, Hidden>) -> Result<()> {
    once.run("host-keys", || {
        let keys = if given.is_empty() { &generate_host_keys()? } else { given };
        keys.iter().try_for_each(|(name, key)| {
            let mode = if name.ends_with(".pub") { PUBLIC } else { PRIVATE };
            system::write_durably(format!("/etc/ssh/{name}"), &key.0, mode)
        })
    })?;
    system::run("systemctl", &["start", "--no-block", "ssh.service"]).map(drop)
}

/// In memory, since ssh-keygen's own files would not survive a power cut.
fn generate_host_keys() -> Result<BTreeMap<String, Hidden>> {
    let mut keys = BTreeMap::new();
    for kind in HOST_KEYS {
        let name = format!("ssh_host_{kind}_key");
        let draft = format!("/run/kimg/{name}");
        let _left_by_an_interrupted_agent = std::fs::remove_file(&draft);
        system::run("ssh-keygen", &["-q", "-t", kind, "-N", "", "-f", &draft])?;
        for suffix in ["", ".pub"] {
            keys.insert(
                format!("{name}{suffix}"),
                Hidden(fs_err::read(format!("{draft}{suffix}"))?),
            );
            fs_err::remove_file(format!("{draft}{suffix}"))?;
        }
    }
    Ok(keys)
}
