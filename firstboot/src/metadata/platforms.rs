//! What each platform's files are called, and what they say of the machine.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use kimg_firstboot::config::DnsName;
use kimg_firstboot::config::cloud::PlatformKey;
use kimg_firstboot::config::yaml::{Document, Field, Line};
use serde_json::{Value, json};

use super::detect::{Datasource, Platform};
use super::source::Source;

#[derive(Debug, Default)]
pub struct Instance {
    pub id: String,
    /// As the platform gives it, perhaps with a domain.
    pub hostname: Option<DnsName>,
    /// The name by which the platform's cloud controller knows it.
    pub node_name: Option<DnsName>,
    pub provider_id: Option<String>,
    pub region: Option<String>,
    pub zone: Option<String>,
    pub machine_type: Option<String>,
    pub time_server: Option<&'static str>,
    pub keys: Vec<PlatformKey>,
    /// For templates, as `ds.meta_data`.
    pub meta_data: Value,
}

#[derive(Default)]
pub struct Offer {
    pub instance: Instance,
    pub user_data: Option<Vec<u8>>,
    pub vendor_data: Option<Vec<u8>>,
    pub network: Option<Vec<u8>>,
}

pub fn read(datasource: &Datasource, source: &mut dyn Source) -> Result<Offer> {
    match datasource.platform {
        Platform::NoCloud => nocloud(datasource, source),
        Platform::OpenStack => openstack(source),
        Platform::Ec2 => ec2(source),
        Platform::Gce => gce(source),
    }
}

fn nocloud(given: &Datasource, source: &mut dyn Source) -> Result<Offer> {
    Ok(Offer {
        instance: nocloud_instance(given, &source.require("meta-data")?).context("meta-data")?,
        user_data: Some(source.require("user-data")?),
        vendor_data: source.read("vendor-data")?,
        network: source.read("network-config")?,
    })
}

fn nocloud_instance(given: &Datasource, meta_data: &[u8]) -> Result<Instance> {
    let document = Document::parse(meta_data)?;
    let root = document.root();
    root.entries()?;
    for (key, instead) in [
        ("seedfrom", "boot with `ds=nocloud;s=URL`"),
        ("network-interfaces", "give the seed a `network-config`"),
    ] {
        if root.get(key).is_given() {
            return Err(root.get(key).invalid(format!("is not supported: {instead}")));
        }
    }
    let hostname = match (hostname_in(&root.any(&["local-hostname", "hostname"]))?, &given.hostname)
    {
        (None, Some(name)) => Some(name.parse().context("`h=`")?),
        (name, _) => name,
    };
    let id = root.take::<Option<String>>("instance-id")?.or(given.instance_id.clone());
    Ok(Instance {
        id: id.unwrap_or("nocloud".into()),
        node_name: hostname.as_ref().map(DnsName::first_label),
        hostname,
        provider_id: root.take("provider-id")?,
        region: root.take("region")?,
        zone: root.take("availability-zone")?,
        keys: keys_in(root.get("public-keys").value),
        meta_data: document.value.clone(),
        ..Instance::default()
    })
}

fn openstack(source: &mut dyn Source) -> Result<Offer> {
    let meta_data = source.require("openstack/latest/meta_data.json")?;
    Ok(Offer {
        instance: openstack_instance(&meta_data).context("meta_data.json")?,
        user_data: source.read("openstack/latest/user_data")?,
        network: source.read("openstack/latest/network_data.json")?,
        vendor_data: None,
    })
}

fn openstack_instance(meta_data: &[u8]) -> Result<Instance> {
    let document = Document::parse(meta_data)?;
    let root = document.root();
    let (id, hostname) = (root.take::<String>("uuid")?, hostname_in(&root.get("hostname"))?);
    let mut meta_data = document.value.clone();
    (meta_data["instance-id"], meta_data["local-hostname"]) = (json!(id), json!(hostname));
    Ok(Instance {
        provider_id: Some(format!("openstack:///{id}")),
        id,
        node_name: hostname.as_ref().map(DnsName::first_label),
        hostname,
        zone: root.take("availability_zone")?,
        keys: keys_in(root.get("public_keys").value),
        meta_data,
        ..Instance::default()
    })
}

fn ec2(source: &mut dyn Source) -> Result<Offer> {
    let mut get = |name: &str| source.text(&format!("latest/meta-data/{name}"));
    let mut require = |name| get(name)?.with_context(|| format!("the metadata lacks {name}"));
    let (id, names) = (require("instance-id")?, require("local-hostname")?);
    let (zone, region) = (require("placement/availability-zone")?, require("placement/region")?);
    // A VPC's own DHCP options change the domain here, or list several, but not the private DNS name.
    let up_to = |ends: &[char]| names.split(ends).next().unwrap_or_default().parse::<DnsName>();
    let hostname = up_to(&[' ']).or_else(|_| up_to(&['.']))?;
    let domain = if region == "us-east-1" { "ec2".into() } else { format!("{region}.compute") };
    let node_name = format!("{}.{domain}.internal", hostname.first_label()).parse()?;

    let mut meta_data = json!({
        "instance-id": id,
        "hostname": hostname,
        "local-hostname": hostname,
        "placement": { "availability-zone": zone, "region": region },
    });
    for name in ["instance-type", "local-ipv4", "public-ipv4", "public-hostname"] {
        meta_data[name] = json!(get(name)?);
    }
    let mut keys = Vec::new();
    for entry in get("public-keys/")?.unwrap_or_default().lines() {
        let index = entry.split('=').next().unwrap_or_default();
        keys.extend(keys_in(&json!(get(&format!("public-keys/{index}/openssh-key"))?)));
    }
    let instance = Instance {
        provider_id: Some(format!("aws:///{zone}/{id}")),
        id,
        hostname: Some(hostname),
        node_name: Some(node_name),
        region: Some(region),
        zone: Some(zone),
        machine_type: meta_data["instance-type"].as_str().map(String::from),
        time_server: Some("169.254.169.123"),
        keys,
        meta_data,
    };
    Ok(Offer { instance, user_data: source.read("latest/user-data")?, ..Offer::default() })
}

fn gce(source: &mut dyn Source) -> Result<Offer> {
    let mut get = |name: &str| source.text(&format!("computeMetadata/v1/{name}"));
    let mut require = |name| -> Result<String> {
        let path = get(name)?.with_context(|| format!("the metadata lacks {name}"))?;
        Ok(path.rsplit('/').next().unwrap_or_default().into())
    };
    let (id, name) = (require("instance/id")?, require("instance/name")?);
    let (hostname, zone) = (require("instance/hostname")?, require("instance/zone")?);
    let (project, machine_type) =
        (require("project/project-id")?, require("instance/machine-type")?);

    let mut lines = get("instance/attributes/ssh-keys")?.unwrap_or_default();
    let blocked = get("instance/attributes/block-project-ssh-keys")?.unwrap_or_default();
    if !blocked.eq_ignore_ascii_case("true") {
        lines.extend(["\n", &get("project/attributes/ssh-keys")?.unwrap_or_default()]);
    }
    // The node never reads its metadata again, so it could not take a key away when that expires.
    let lasting = lines.lines().filter(|line| !line.contains("\"expireOn\""));
    let keys = lasting.filter_map(|line| {
        let (user, key) = line.split_once(':')?;
        Some(PlatformKey { user: Some(user.trim().into()), key: Line::new(key)? })
    });
    let instance = Instance {
        meta_data: json!({ "instance-id": id, "local-hostname": hostname, "availability-zone": zone }),
        id,
        hostname: Some(hostname.parse()?),
        node_name: Some(name.parse()?),
        provider_id: Some(format!("gce://{project}/{zone}/{name}")),
        region: zone.rsplit_once('-').map(|(region, _)| region.into()),
        zone: Some(zone),
        machine_type: Some(machine_type),
        time_server: Some("169.254.169.254"),
        keys: keys.collect(),
    };
    let user_data = source.read("computeMetadata/v1/instance/attributes/user-data")?;
    Ok(Offer { instance, user_data, ..Offer::default() })
}

/// An address in the place of a name becomes `ip-192-0-2-1`.
fn hostname_in(field: &Field) -> Result<Option<DnsName>> {
    match field.read::<Option<String>>()?.unwrap_or_default().trim() {
        "" => Ok(None),
        name if name.parse::<Ipv4Addr>().is_ok() => {
            format!("ip-{}", name.replace('.', "-")).parse().map(Some)
        }
        _ => field.read(),
    }
}

/// Keys come as lines, lists and tables, in any nesting.
fn keys_in(value: &Value) -> Vec<PlatformKey> {
    match value {
        Value::String(text) => {
            let keys = text.lines().filter_map(Line::new).filter(|key| !key.is_empty());
            keys.map(|key| PlatformKey { user: None, key }).collect()
        }
        Value::Array(items) => items.iter().flat_map(keys_in).collect(),
        Value::Object(table) => table.values().flat_map(keys_in).collect(),
        _ => Vec::new(),
    }
}
