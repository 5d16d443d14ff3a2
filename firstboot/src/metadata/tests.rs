use super::detect::Place;
use super::*;

fn read(platform: Platform, files: &[(&str, &str)]) -> Metadata {
    attempt(platform, files).unwrap()
}

fn attempt(platform: Platform, files: &[(&str, &str)]) -> Result<Metadata> {
    let place = Place::Url("http://169.254.169.254".into());
    let mut answers = Answers::new(Datasource {
        platform,
        place,
        hostname: None,
        instance_id: None,
        authority: None,
        claim: None,
    });
    files.iter().for_each(|(name, content)| answers.record(name, content.as_bytes()));
    recall(answers)
}

fn name(metadata: &Metadata) -> String {
    metadata.name().map(String::from).unwrap_or_default()
}

fn keys(metadata: &Metadata) -> Vec<String> {
    let users = metadata.user_data.cloud_config.accounts.users(&metadata.instance.keys);
    users.iter().flat_map(|user| &user.ssh_authorized_keys).map(|key| key.to_string()).collect()
}

#[test]
fn user_data_names_the_host_before_meta_data_does() {
    let named = |meta_data, config: &str| {
        let user_data = format!("#cloud-config\n{config}");
        name(&read(Platform::NoCloud, &[("meta-data", meta_data), ("user-data", &user_data)]))
    };
    let meta_data = "\u{feff}instance-id: 7\r\nlocal-hostname: One.example\r\n";
    assert_eq!(named(meta_data, ""), "one");
    assert_eq!(named(meta_data, "hostname: two"), "two");
    assert_eq!(named(meta_data, "fqdn: three.example"), "three");
    assert_eq!(named(meta_data, "prefer_fqdn_over_hostname: yes"), "one.example");
    assert_eq!(named("local-hostname: 192.0.2.1", ""), "ip-192-0-2-1");
    assert_eq!(named("", ""), "");
}

#[test]
fn on_ec2_the_node_has_its_private_dns_name() {
    for (region, expected) in [
        ("us-east-1", "ip-10-0-0-5.ec2.internal"),
        ("eu-west-1", "ip-10-0-0-5.eu-west-1.compute.internal"),
    ] {
        let metadata = read(
            Platform::Ec2,
            &[
                ("latest/meta-data/instance-id", "i-1"),
                ("latest/meta-data/local-hostname", "ip-10-0-0-5.my_corp.example. other.example"),
                ("latest/meta-data/placement/region", region),
                ("latest/meta-data/placement/availability-zone", "z-1a"),
            ],
        );
        assert_eq!(name(&metadata), expected);
        assert_eq!(metadata.instance.provider_id.as_deref(), Some("aws:///z-1a/i-1"));
        assert_eq!(metadata.instance.time_server, Some("169.254.169.123"));
        assert_eq!(metadata.labels().into_values().collect::<Vec<_>>(), [region, "z-1a"]);
    }
}

#[test]
fn on_gce_only_the_default_users_lasting_keys_count() {
    let with_project_keys = |blocked| {
        let files = [
            ("instance/id", "7"),
            ("instance/name", "web"),
            ("instance/hostname", "web.c.shop.internal"),
            ("instance/zone", "projects/1/zones/europe-west1-b"),
            ("instance/machine-type", "projects/1/machineTypes/e2-small"),
            ("project/project-id", "shop"),
            (
                "instance/attributes/ssh-keys",
                "debian:own\neve:hers\ndebian:k google-ssh {\"expireOn\":1}",
            ),
            ("instance/attributes/block-project-ssh-keys", blocked),
            ("project/attributes/ssh-keys", "cloudinit:shared"),
        ];
        let files = files.map(|(name, content)| (format!("computeMetadata/v1/{name}"), content));
        read(Platform::Gce, &files.each_ref().map(|(name, content)| (&**name, *content)))
    };
    let metadata = with_project_keys("TRUE");
    assert_eq!(keys(&metadata), ["own"]);
    assert_eq!(keys(&with_project_keys("false")), ["own", "shared"]);
    assert_eq!(metadata.instance.provider_id.as_deref(), Some("gce://shop/europe-west1-b/web"));
    let labels: Vec<_> = metadata.labels().into_values().collect();
    assert_eq!(labels, ["e2-small", "europe-west1", "europe-west1-b"]);
}

#[test]
fn a_config_drive_gives_keys_variables_and_only_valid_labels() {
    let meta_data = r#"{"uuid": "u-1", "hostname": "db.novalocal", "availability_zone": "a,b=c",
        "public_keys": {"mine": "ssh-ed25519 AAAA\n"}}"#;
    let template = "## template: jinja\n#cloud-config\nhostname: {{ v1.local_hostname }}-{{ ds.meta_data.instance_id }}";
    let files =
        [("openstack/latest/meta_data.json", meta_data), ("openstack/latest/user_data", template)];
    let metadata = read(Platform::OpenStack, &files);
    assert_eq!(name(&metadata), "db-u-1");
    assert_eq!(keys(&metadata), ["ssh-ed25519 AAAA"]);
    assert_eq!(metadata.instance.provider_id.as_deref(), Some("openstack:///u-1"));
    assert!(metadata.labels().is_empty());
}

#[test]
fn fuzzing_each_platforms_answers() {
    let samples = [
        "nocloud\nmeta-data|{ instance-id: 7, local-hostname: a.b, public-keys: [k] }\nuser-data|",
        r#"openstack
openstack/latest/meta_data.json|{"uuid": "u", "hostname": "a.b", "public_keys": {"a": "k"}}"#,
        "ec2\nlatest/meta-data/instance-id|i-1\nlatest/meta-data/local-hostname|ip-10-0-0-5.a b\n\
         latest/meta-data/placement/region|a\nlatest/meta-data/placement/availability-zone|a-1",
        "gce\n@instance/id|7\n@instance/name|a\n@instance/hostname|a.b\n@instance/zone|a/b/c-d-e\n\
         @instance/machine-type|a/b\n@project/project-id|a\n@instance/attributes/ssh-keys|debian:k",
    ];
    kimg_fuzz::text(&samples, |text| {
        let text = text.replace('@', "computeMetadata/v1/");
        let Ok(platform) = serde_json::from_value(text.lines().next().into()) else { return false };
        let files = Vec::from_iter(text.lines().filter_map(|line| line.split_once('|')));
        let Ok(metadata) = attempt(platform, &files) else { return false };
        // They are joined on the kubelet's command line.
        assert!(metadata.labels().values().all(|value| !value.contains([',', '=', ' '])));
        true
    });
}
