//! Certificate authorities and what they issue. Every generated key is ECDSA P-256.

use std::fmt;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use crate::sha256;

/// How far behind the operator's clock a node's may be. It covers a clock set to any local time.
pub const CLOCK_SKEW: Duration = Duration::DAY;
const AUTHORITY_LIFETIME: Duration = Duration::days(3650);

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// A private key, as PKCS #8 in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Key(String);

impl Key {
    pub fn generate() -> Result<Self> {
        Ok(Self(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem()))
    }

    /// The Ed25519 key that `seed` stands for.
    fn from_seed(seed: [u8; 32]) -> Self {
        const PKCS8: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        let body = BASE64_STANDARD.encode([PKCS8, &seed].concat());
        Self(format!("-----BEGIN {0}-----\n{body}\n-----END {0}-----\n", "PRIVATE KEY"))
    }

    pub fn der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.pair().serialize_der().into())
    }

    pub fn pem(&self) -> &str {
        &self.0
    }

    pub fn public_pem(&self) -> String {
        self.pair().public_key_pem()
    }

    fn pair(&self) -> KeyPair {
        KeyPair::from_pem(&self.0).expect("a key is checked when it is read")
    }
}

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(pem: String) -> Result<Self, Self::Error> {
        KeyPair::from_pem(&pem).map(|_| Self(pem)).map_err(|_| "not a private key")
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Key(hidden)")
    }
}

/// An X.509 certificate in PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Certificate(String);

impl Certificate {
    pub fn pem(&self) -> &str {
        &self.0
    }

    /// `sha256:` and the digest of the DER form, as `openssl x509 -fingerprint -sha256` takes it.
    pub fn fingerprint(&self) -> Result<String> {
        Ok(format!("sha256:{}", hex::encode(sha256(self.der()?))))
    }

    pub fn der(&self) -> Result<CertificateDer<'static>> {
        CertificateDer::from_pem_slice(self.0.as_bytes()).ok().context("not a certificate")
    }
}

/// What kimg reads from a certificate.
pub struct Facts {
    /// The last part of its subject, which is the common name.
    pub name: String,
    pub end: OffsetDateTime,
}

impl Facts {
    pub fn of_pem(pem: &[u8]) -> Result<Self> {
        Self::of(&CertificateDer::from_pem_slice(pem).ok().context("not a certificate")?)
    }

    pub fn of(der: &[u8]) -> Result<Self> {
        let read = || {
            let body = parts_of(parts_of(der)?.first()?)?;
            let name = parts_of(parts_of(parts_of(body.get(5)?)?.last()?)?.first()?)?.pop()?;
            let end = text_in(parts_of(body.get(4)?)?.last()?)?;
            let end = if end.len() == "YYMMDDhhmmssZ".len() { format!("20{end}") } else { end };
            let pair = |at: usize| end.get(at..at + 2);
            let [c, y, mo, d, h, mi, s] =
                [0, 2, 4, 6, 8, 10, 12].map(pair).map(Option::unwrap_or_default);
            let end =
                OffsetDateTime::parse(&format!("{c}{y}-{mo}-{d}T{h}:{mi}:{s}Z"), &Rfc3339).ok()?;
            Some(Self { name: text_in(&name)?, end })
        };
        read().context("the certificate is malformed")
    }
}

fn content_of(der: &[u8]) -> Option<Vec<u8>> {
    Some(yasna::parse_der(der, |reader| reader.read_tagged_der()).ok()?.value().into())
}

fn text_in(der: &[u8]) -> Option<String> {
    String::from_utf8(content_of(der)?).ok()
}

/// Of a sequence or a set.
fn parts_of(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    let as_sequence = [&[0x30], der.get(1..)?].concat();
    yasna::parse_der(&as_sequence, |reader| reader.collect_sequence_of(|it| it.read_der())).ok()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub certificate: Certificate,
    pub key: Key,
}

/// Whom a certificate names, and what for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    pub name: String,
    pub group: Option<&'static str>,
    /// The DNS names and addresses that it may serve at. With none, it cannot serve.
    pub hosts: Vec<String>,
    pub client: bool,
}

impl Subject {
    pub fn client(name: impl Into<String>) -> Self {
        Self { name: name.into(), client: true, ..Self::default() }
    }

    pub fn server(name: impl Into<String>, hosts: Vec<String>) -> Self {
        Self { name: name.into(), hosts, ..Self::default() }
    }

    pub fn in_group(self, group: &'static str) -> Self {
        Self { group: Some(group), ..self }
    }
}

pub type Validity = std::ops::Range<OffsetDateTime>;

/// From 1970 into the next century.
pub const ALWAYS: Validity = OffsetDateTime::UNIX_EPOCH
    ..OffsetDateTime::UNIX_EPOCH.saturating_add(Duration::days(200 * 365));

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Authority {
    /// The certificate's common name, which is all that issuing needs from it.
    name: String,
    pub certificate: Certificate,
    pub key: Key,
}

impl Authority {
    pub fn generate(name: &str, now: OffsetDateTime) -> Result<Self> {
        Self::with_key(name, Key::generate()?, now - CLOCK_SKEW..now + AUTHORITY_LIFETIME)
    }

    /// The same bytes for all who know `secret`.
    pub(crate) fn derived(name: &str, secret: &str) -> Result<Self> {
        Self::with_key(name, Key::from_seed(sha256(secret)), ALWAYS)
    }

    fn with_key(name: &str, key: Key, validity: Validity) -> Result<Self> {
        let mut params = params(name, None, validity);
        params.serial_number = None;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        let certificate = Certificate(params.self_signed(&key.pair())?.pem());
        Ok(Self { name: name.into(), certificate, key })
    }

    /// Fails if the parts do not belong together, as after a slip in copying them.
    pub fn check(&self) -> Result<()> {
        let der = self.certificate.der()?;
        let holds = |part: &[u8]| !part.is_empty() && der.windows(part.len()).any(|w| w == part);
        let whole = holds(self.key.pair().public_key_raw()) && holds(self.name.as_bytes());
        ensure!(whole, "a CA's name, certificate and key do not belong together");
        Ok(())
    }

    pub fn issue(&self, subject: &Subject, key: Key, validity: Validity) -> Result<Identity> {
        let issuer = Issuer::new(params(&self.name, None, validity.clone()), self.key.pair());
        let mut params = params(&subject.name, subject.group, validity);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.subject_alt_names = CertificateParams::new(&*subject.hosts)?.subject_alt_names;
        params.extended_key_usages.extend(subject.client.then_some(ClientAuth));
        params.extended_key_usages.extend((!subject.hosts.is_empty()).then_some(ServerAuth));
        let certificate = Certificate(params.signed_by(&key.pair(), &issuer)?.pem());
        Ok(Identity { certificate, key })
    }
}

fn params(name: &str, group: Option<&str>, validity: Validity) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if let Some(group) = group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    params.distinguished_name.push(DnType::CommonName, name);
    // The default serial is a hash of the key, and keys outlive their certificates.
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    (params.not_before, params.not_after) = (validity.start, validity.end);
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_with_anothers_key_is_refused() {
        let generate = || Authority::generate("kubernetes", OffsetDateTime::now_utc()).unwrap();
        assert!(generate().check().is_ok());
        assert!(Authority { key: generate().key, ..generate() }.check().is_err());
    }

    #[test]
    fn a_name_and_an_end_are_read_back() {
        let now = OffsetDateTime::now_utc().replace_nanosecond(0).unwrap();
        let authority = Authority::generate("kubernetes", now).unwrap();
        for end in [now, ALWAYS.end] {
            let subject = Subject::client("Zoë").in_group("g");
            let issued = authority.issue(&subject, Key::generate().unwrap(), ALWAYS.start..end);
            let facts = Facts::of_pem(issued.unwrap().certificate.pem().as_bytes()).unwrap();
            assert_eq!((&*facts.name, facts.end), ("Zoë", end));
        }
    }

    #[test]
    fn debug_output_hides_keys() {
        let authority = Authority::generate("kubernetes", OffsetDateTime::now_utc()).unwrap();
        assert!(!format!("{authority:?}").contains("PRIVATE KEY"));
    }
}
