//! Keeps pods from the metadata service, where user-data and the machine's credentials are.

use std::net::SocketAddr;

use anyhow::Result;

use crate::system::{self, PRIVATE};

const RULES: &str = "/run/kimg/metadata.nft";

pub fn guard_metadata(service: &[SocketAddr]) -> Result<()> {
    system::write(RULES, rules(service), PRIVATE)?;
    system::run("nft", &["--file", RULES]).map(drop)
}

/// The clouds' addresses are always closed, since a cloud that gave a seed may serve it there too.
/// GCE has its DNS at the same address. The hooks come after any Service's address translation.
fn rules(service: &[SocketAddr]) -> String {
    let clouds = ["ip daddr 169.254.169.254", "ip6 daddr fd00:ec2::254"];
    let clouds = clouds.map(|address| format!("{address} tcp dport != 53"));
    let own = service.iter().map(|address| {
        let family = if address.is_ipv4() { "ip" } else { "ip6" };
        format!("{family} daddr {} tcp dport {}", address.ip(), address.port())
    });
    let refusals: String =
        clouds.into_iter().chain(own).map(|to| format!("{to} reject with tcp reset\n")).collect();
    format!(
        "table inet kimg-metadata\nflush table inet kimg-metadata\ntable inet kimg-metadata {{\n\
         chain refuse {{\n{refusals}}}\n\
         chain pods {{ type filter hook forward priority -10; jump refuse; }}\n\
         chain users {{ type filter hook output priority -10; meta skuid != 0 jump refuse; }}\n}}\n"
    )
}
