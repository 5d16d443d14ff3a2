use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn files(text: &str) -> BTreeMap<String, String> {
    let network = Network::parse(text.as_bytes()).unwrap();
    assert_eq!(network.refused, []);
    network.networkd_files()
}

#[test]
fn no_config_or_a_disabled_one_leaves_dhcp_alone() {
    for text in ["", "# nothing\n", "network: {config: disabled}", "version: 2"] {
        assert!(files(text).is_empty(), "{text}");
    }
}

#[test]
fn a_gateway_outside_the_subnet_is_on_the_link() {
    let text = "\u{feff}version: 2\r\nethernets:\r\n  e0: {addresses: [192.0.2.5/32], gateway4: 192.0.2.1}";
    let route = "[Route]\nDestination=0.0.0.0/0\nGateway=192.0.2.1\nGatewayOnLink=true\n";
    assert!(files(text)["10-kimg-e0.network"].ends_with(route));
    assert!(!files(&text.replace("/32", "/24"))["10-kimg-e0.network"].contains("OnLink"));
}

#[test]
fn a_route_of_no_interface_goes_where_its_gateway_is() {
    let files = files(
        "version: 1\nconfig:\n- {type: physical, name: a, subnets: [{type: dhcp}]}\n\
         - {type: physical, name: b, subnets: [{type: static, address: 192.0.2.5/24}]}\n\
         - {type: route, destination: 198.51.100.0/24, gateway: 192.0.2.1}",
    );
    let has_route = |name: &str| files[name].contains("Destination=198.51.100.0/24");
    assert!(has_route("10-kimg-b.network") && !has_route("10-kimg-a.network"));
}

#[test]
fn mistakes_are_told_and_unknown_keys_named() {
    for (text, cause) in [
        (
            "ethernets:\n  a:\n    addresses: [192.0.2.5]",
            "line 4: `ethernets.a.addresses.0` must be",
        ),
        ("vlans: {v: {id: 5, link: a}}", "`v` is built on `a`"),
        ("bonds: {a-very-long-bond-name: {}}", "at most 15 characters"),
    ] {
        let said =
            Network::parse(format!("version: 2\n{text}").as_bytes()).unwrap_err().to_string();
        assert!(said.contains(cause), "{said}");
    }
    let network = Network::parse(b"version: 2\nwifis: {}\nethernets: {a: {dhpc4: true}}").unwrap();
    let names: Vec<_> = network.refused.iter().map(|refusal| &refusal.what).collect();
    assert_eq!(names, ["`ethernets.a.dhpc4`", "`wifis`"]);
}

#[test]
fn what_cloud_init_takes_is_taken_unless_it_selects_nothing() {
    let parse = |text: &str| Network::parse(text.as_bytes());
    assert!(parse("{}").unwrap().is_empty());
    let subnet = "{type: static, address: 192.0.2.5/255.255.255.0}";
    let masked =
        format!("{{version: 1, config: [{{type: physical, name: a, subnets: [{subnet}]}}]}}");
    assert!(
        String::from_iter(parse(&masked).unwrap().networkd_files().into_values()).contains("5/24")
    );
    let unset = parse("{version: 2, ethernets: {a: {match: {macaddress: }}}}");
    assert!(unset.unwrap_err().to_string().contains("names no interface"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_text_adds_a_line_or_a_specifier(text in "[ab \n\r%\\\\\"'=\\[/]{1,4}", place in 0..5usize) {
        let config = |text: &str| {
            let at = |index| if index == place { text } else { "x" };
            let link = json!({
                "match": { "name": at(0) },
                "set-name": at(1),
                "nameservers": { "search": [at(2)] },
                "dhcp4": true,
                "dhcp4-overrides": { "hostname": at(3) },
            });
            Network::parse(json!({ "version": 2, "ethernets": { at(4): link } }).to_string().as_bytes())
        };
        let all = |network: Network| network.networkd_files().into_values().collect::<String>();
        if let Ok(network) = config(&text) {
            let (written, usual) = (all(network), all(config("x").unwrap()));
            prop_assert_eq!(written.lines().count(), usual.lines().count());
            prop_assert!(!written.contains(['%', '\\', '"', '\r']));
        }
    }
}
