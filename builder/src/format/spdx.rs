//! The bill of materials, in SPDX 2.3.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::digest::Digest;
use crate::lock::Lock;
use crate::recipe::{Origin, Recipe};
use crate::tree::{Assembly, Package, epoch_text};

const UNKNOWN: &str = "NOASSERTION";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Component {
    name: String,
    version: Option<String>,
    url: Option<String>,
    purl: Option<String>,
    sha256: Option<Digest>,
}

impl Component {
    fn new(name: impl ToString, sha256: Option<Digest>) -> Self {
        Self { name: name.to_string(), version: None, url: None, purl: None, sha256 }
    }

    fn to_spdx(&self, id: &str) -> Value {
        let mut package = json!({
            "SPDXID": id,
            "name": self.name,
            "downloadLocation": self.url.as_deref().unwrap_or(UNKNOWN),
            "filesAnalyzed": false,
        });
        if let Some(version) = &self.version {
            package["versionInfo"] = json!(version);
        }
        if let Some(sha256) = self.sha256 {
            package["checksums"] = json!([{ "algorithm": "SHA256", "checksumValue": sha256 }]);
        }
        if let Some(purl) = &self.purl {
            package["externalRefs"] = json!([{
                "referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": purl,
            }]);
        }
        package
    }
}

pub fn write(assembly: &Assembly, recipe: &Recipe, lock: &Lock, mut out: impl Write) -> Result<()> {
    let relation = |from: &str, kind: &str, to: &str| json!({ "spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": to });
    let (document, image) = ("SPDXRef-DOCUMENT", "SPDXRef-Image");
    let mut packages = vec![Component::new(&recipe.name, None).to_spdx(image)];
    let mut relations = vec![relation(document, "DESCRIBES", image)];
    for (component, number) in components(assembly, recipe, lock).iter().zip(1..) {
        let id = format!("SPDXRef-Package-{number}");
        packages.push(component.to_spdx(&id));
        relations.push(relation(image, "CONTAINS", &id));
    }
    let id = Digest::of_value(&(assembly.root.digest(), &packages)).uuid("sbom");
    let spdx = json!({
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": document,
        "name": recipe.name,
        "documentNamespace": id.urn().to_string(),
        "creationInfo": {
            "created": epoch_text(),
            "creators": [concat!("Tool: kimg-", env!("CARGO_PKG_VERSION"))],
        },
        "packages": packages,
        "relationships": relations,
    });
    Ok(out.write_all(format!("{spdx:#}\n").as_bytes())?)
}

fn components(assembly: &Assembly, recipe: &Recipe, lock: &Lock) -> BTreeSet<Component> {
    let debian = assembly.packages.iter().map(|package| debian(package, &recipe.debian.suite));
    let conda = lock.conda.iter().map(|pin| {
        let (name, version) = (pin.request.name(), escape(&pin.version));
        let qualifiers = format!("build={}&channel=conda-forge&subdir={}", pin.build, pin.platform);
        let purl = Some(format!("pkg:conda/{name}@{version}?{qualifiers}"));
        Component {
            version: Some(pin.version.clone()),
            purl,
            ..Component::new(name, Some(pin.sha256))
        }
    });
    let downloads = lock.download.iter().map(|pin| {
        let name = Some(pin.url.file_name()).filter(|name| !name.is_empty());
        let url = pin.url.without_query().to_owned();
        Component {
            url: Some(url.clone()),
            ..Component::new(name.unwrap_or(url), Some(pin.sha256))
        }
    });
    let images = assembly.images.iter().map(|(name, digest)| Component::new(name, Some(*digest)));
    let base = recipe.base.iter().filter_map(|base| lock.image(base));
    let images = images.chain(base.map(|pin| Component::new(&pin.reference, Some(pin.top()))));
    let local = recipe.origins().filter_map(|(origin, _)| match origin {
        Origin::Source(source) => Some(match source.file_name().as_str() {
            "kimg:agent" => Component::new("kimg-firstboot", lock.agent),
            name => Component::new(name, None),
        }),
        _ => None,
    });
    debian.chain(conda).chain(downloads).chain(images).chain(local).collect()
}

fn debian(package: &Package, suite: &str) -> Component {
    let (name, version) = (escape(&package.name), package.field("Version"));
    let arch = package.field("Architecture");
    let mut purl = format!("pkg:deb/debian/{name}@{}?arch={arch}&distro={suite}", escape(version));
    // Advisories name the source package.
    if let Some(source) = package.field("Source").split_whitespace().next() {
        purl += &format!("&upstream={}", escape(source));
    }
    let component = Component::new(&package.name, Some(package.sha256));
    Component { version: Some(version.to_owned()), purl: Some(purl), ..component }
}

fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}
