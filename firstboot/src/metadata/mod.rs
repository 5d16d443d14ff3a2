//! Finds the machine's metadata, and reads it as plain data.

mod detect;
mod platforms;
mod reports;
mod shell;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use kimg_firstboot::config::network::Network;
use kimg_firstboot::config::user_data::{Surroundings, UserData};
use kimg_firstboot::config::yaml::member;
use kimg_firstboot::config::{CloudConfigText, DnsName, NodeConfig, Refusal, is_label_word};
use kimg_firstboot::pki::random;
use serde_json::{Value, json};

use crate::step::Step;
use detect::{Clues, Datasource, Place};
pub use detect::{INSTALLED_SETTING, Platform};
pub use platforms::Instance;
use source::{Answers, Live, Source};

#[derive(Debug)]
pub struct Metadata {
    pub platform: Platform,
    pub instance: Instance,
    pub user_data: UserData,
    pub network: Network,
    /// Where the metadata service is, if there is one.
    pub service: Vec<SocketAddr>,
    place: Place,
}

/// Called only if an `#include` needs the network before the rest can be read.
type Connect = fn(&Network) -> Result<()>;

/// A node that `is_settled` in a cluster goes by its saved copy alone: a pod could have put a
/// seed's label on a volume since. Any other asks again, so that a mistake can be corrected.
pub fn obtain(step: &Step, is_settled: bool, connect: Connect) -> Result<Metadata> {
    let metadata = match Answers::load()? {
        Some(saved) if is_settled => recall(saved)?,
        Some(saved) => ask(step, true, connect).or_else(|error| {
            step.note(&format!("going by the metadata of the last boot, since {error:#}"));
            recall(saved)
        })?,
        None => ask(step, false, connect).inspect_err(|_| shell::open(step))?,
    };
    shell::close()?;
    step.note(&format!("this is instance {} on {}", metadata.instance.id, metadata.platform));
    metadata.refusals().for_each(|refusal| step.note(&refusal.to_string()));
    Ok(metadata)
}

/// The file by which a disk that is being installed will find the same metadata, with its text.
/// Its claim tells the server under which word the disk was installed.
pub fn setting_for_disk(wipe: Option<&str>) -> Option<(&'static str, String)> {
    let clues = Clues::gather();
    let (secret, word) = (hex::encode(random::<16>()), hex::encode(wipe.unwrap_or_default()));
    let setting = format!("{};claim={secret}.{word}", clues.setting());
    (!clues.setting().is_empty()).then_some((INSTALLED_SETTING, setting))
}

fn ask(step: &Step, has_copy: bool, connect: Connect) -> Result<Metadata> {
    let mut live = Live::open(step, has_copy)?;
    let datasource = live.answers.datasource.clone();
    let metadata = Metadata::read(&datasource, &mut live, None, connect);
    let metadata = metadata.context("the metadata cannot be used, so nothing was changed")?;
    live.answers.save()?;
    Ok(Metadata { service: live.answers.addresses, ..metadata })
}

fn recall(mut saved: Answers) -> Result<Metadata> {
    let metadata = Metadata::read(&saved.datasource.clone(), &mut saved, None, |_| Ok(()))?;
    Ok(Metadata { service: saved.addresses, ..metadata })
}

impl Metadata {
    fn read(
        datasource: &Datasource,
        source: &mut dyn Source,
        newer: Option<Vec<CloudConfigText>>,
        connect: Connect,
    ) -> Result<Self> {
        let offer = platforms::read(datasource, source)?;
        let (platform, mut instance) = (datasource.platform, offer.instance);
        instance.time_server = instance.time_server.filter(|_| datasource.is_cloud_service());
        let network =
            Network::parse(&offer.network.unwrap_or_default()).context("network config")?;

        let variables = variables(platform, &instance);
        let mut machine = Machine { source, variables, network: Some(&network), connect };
        let [user_data, vendor_data] =
            [offer.user_data, offer.vendor_data].map(Option::unwrap_or_default);
        let user_data = UserData::resolve(&user_data, &vendor_data, newer, &mut machine)
            .context("user-data")?;
        let (service, place) = (Vec::new(), datasource.place.clone());
        Ok(Self { platform, instance, user_data, network, service, place })
    }

    /// Takes from the config's cloud-config what can change on a machine that has been set up.
    pub fn follow(&mut self, config: &NodeConfig) -> Result<()> {
        let given = self.user_data.kimg.as_ref().map(NodeConfig::cloud_configs);
        let newer = Some(config.cloud_configs());
        if let Some(mut saved) = Answers::load()?.filter(|_| given != newer) {
            let newer = Self::read(&saved.datasource.clone(), &mut saved, newer, |_| Ok(()))?;
            self.user_data.cloud_config.take_live_keys(newer.user_data.cloud_config);
        }
        Ok(())
    }

    /// Asks a cloud's service for what must not be kept, such as credentials.
    pub fn ask_service(&self, name: &str) -> Result<String> {
        let Place::Url(base) = &self.place else { bail!("this machine is not in that cloud") };
        source::ask_cloud(self.platform, base, name, &mut None)?.text()
    }

    /// The name of the host and of its Node: the user's choice, or else the platform's.
    pub fn name(&self) -> Option<DnsName> {
        let config = &self.user_data.cloud_config;
        let preferred = self.fqdn().filter(|_| config.prefer_fqdn);
        preferred.or(config.hostname.as_ref()).or(self.instance.node_name.as_ref()).cloned()
    }

    fn fqdn(&self) -> Option<&DnsName> {
        let config = &self.user_data.cloud_config;
        let platforms = self.instance.hostname.as_ref().filter(|_| config.hostname.is_none());
        config.fqdn.as_ref().or(platforms)
    }

    /// The well-known labels, less any whose value Kubernetes would refuse.
    pub fn labels(&self) -> BTreeMap<&'static str, String> {
        let Instance { region, zone, machine_type, .. } = &self.instance;
        let labels = [
            ("topology.kubernetes.io/region", region),
            ("topology.kubernetes.io/zone", zone),
            ("node.kubernetes.io/instance-type", machine_type),
        ];
        labels
            .into_iter()
            .filter_map(|(key, it)| Some((key, it.clone().filter(|it| is_label_word(it))?)))
            .collect()
    }

    pub fn refusals(&self) -> impl Iterator<Item = &Refusal> {
        self.user_data.refused.iter().chain(&self.network.refused)
    }
}

/// cloud-init's instance data. What is under `v1` is also at the top.
fn variables(platform: Platform, instance: &Instance) -> Value {
    let v1 = json!({
        "platform": platform,
        "cloud_name": if platform == Platform::Ec2 { json!("aws") } else { json!(platform) },
        "instance_id": instance.id,
        "local_hostname": instance.hostname.as_ref().map(DnsName::first_label),
        "region": instance.region,
        "availability_zone": instance.zone,
    });
    let mut all = v1.clone();
    (all["v1"], all["ds"]) = (v1, json!({ "meta_data": instance.meta_data }));
    all
}

struct Machine<'a> {
    source: &'a mut dyn Source,
    variables: Value,
    /// Until it is connected.
    network: Option<&'a Network>,
    connect: Connect,
}

impl Surroundings for Machine<'_> {
    fn include(&mut self, url: &str) -> Result<Vec<u8>> {
        self.network.take().map(self.connect).transpose()?;
        self.source.include(url)
    }

    fn variable(&self, path: &[&str]) -> Option<String> {
        match path.iter().try_fold(&self.variables, |table, key| Some(member(table, key)?.1))? {
            Value::String(text) => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        }
    }
}
