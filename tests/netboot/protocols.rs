//! What curl gets from the server, and what it does not.

use std::net::UdpSocket;

use kimg_tests::project::Project;
use kimg_tests::{assert_has, noise};

use crate::{CLUSTER, SERVER, serve, site};

const RECIPE: &str = "extends = ['kimg:base']\ndebian.packages = ['ipxe']";
const CONTROL_PLANE: &str = "[hosts.cp1]\nmacs = ['52-54-00-00-00-0A']\nrole = 'control-plane'
    cloud_config = 'bootcmd: [echo own]'\ninstall.serial = 'S1'\n";

/// The reply's body, then its status.
fn get(project: &Project, arguments: &str) -> String {
    project
        .shell(&format!("curl -s --noproxy '*' --path-as-is -w '%{{http_code}}' {arguments} || :"))
}

#[test]
fn files_go_to_anyone_and_keys_to_one_disk() {
    let project = site(RECIPE, CONTROL_PLANE);
    let mut server = serve(&project, "rack");
    let junk = UdpSocket::bind((SERVER, 0)).unwrap();
    for (seed, port) in (0..600).zip([67, 69, 4011].into_iter().cycle()) {
        let start: &[u8] = if port == 69 { &[0, 1] } else { &[1, 1, 6] };
        junk.send_to(&[start, &noise(seed, seed as usize)].concat(), (SERVER, port)).unwrap();
    }

    let web = format!("http://{SERVER}:8180");
    for (url, file) in [
        (format!("tftp://{SERVER}/undionly.kpxe --tftp-no-options"), "undionly.kpxe"),
        (format!("tftp://{SERVER}/snponly.efi --tftp-blksize 9000"), "snponly.efi"),
        (format!("{web}/root"), "root"),
    ] {
        get(&project, &format!("-o got {url}"));
        project.shell(&format!("cmp got out/pxe/{file}"));
    }
    for path in ["../../cluster.secrets", "/etc/passwd", "hosts/52540000000b"] {
        assert_eq!(get(&project, &format!("{web}/{path}")), "404");
        assert_eq!(get(&project, &format!("tftp://{SERVER}/{path}")), "000");
    }

    let script = get(&project, &format!("{web}/hosts/52540000000a"));
    let authority = script.split_once(";ca=").unwrap().1.lines().next().unwrap();
    let padding = "=".repeat(authority.len().next_multiple_of(4) - authority.len());
    project.shell(&format!(
        "echo {authority}{padding} | basenc -d --base64url | openssl x509 -inform der >ca"
    ));
    let seed = |mac: &str, claim: &str| {
        let header = format!("-H 'kimg-claim: {claim}'");
        get(
            &project,
            &format!("--cacert ca {header} https://{SERVER}:8181/5254000000{mac}/user-data"),
        )
    };
    assert_eq!(seed("0a", ""), "#cloud-config\n{\"install\":{\"serial\":\"S1\"}}\n200");
    let user_data = seed("0a", "first");
    assert_has(&user_data, "PRIVATE KEY");
    project.write("user-data", user_data.trim_end_matches("200"));
    assert_has(&project.run("check user-data --json"), "\"boot_scripts\": [\n");
    assert!(!user_data.contains("52:54"));

    drop(server);
    server = serve(&project, "rack");
    assert_eq!([seed("0a", "second"), seed("0a", "first")], ["403", &user_data]);
    assert_has(&project.read("progress"), "another disk has taken them");

    let worker = "[hosts.w1]\nmacs = ['5254.0000.000b']";
    assert_eq!(seed("0b", ""), "404");
    project.write(
        "cluster.toml",
        [CLUSTER, CONTROL_PLANE, "install.wipe = 'again'\n", worker].concat(),
    );
    assert!(seed("0b", "").contains("join_token") && !seed("0b", "").contains("PRIVATE KEY"));
    let [second, third] = ["second", "third"].map(|it| format!("{it}.{}", hex::encode("again")));
    assert_eq!(seed("0a", "installed-before-that-word"), "403");
    assert_eq!([seed("0a", &second), seed("0a", &third)], [&user_data, "403"]);
    project.write("cluster.toml", [CLUSTER, &CONTROL_PLANE.replace("cp1", "renamed")].concat());
    assert_eq!(seed("0a", &third), "403");
    drop(server);
}
