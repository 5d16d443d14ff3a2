//! Reads a kubelet's certificate request. It accepts that one shape, so that the signer can find
//! nothing in a request that was not seen here.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use yasna::tags::{TAG_PRINTABLESTRING, TAG_UTF8STRING};
use yasna::{ASN1Error, ASN1ErrorKind, ASN1Result, BERReader, Tag};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const ORGANIZATION: &[u64] = &[2, 5, 4, 10];
const EXTENSION_REQUEST: &[u64] = &[1, 2, 840, 113549, 1, 9, 14];
const ALTERNATIVE_NAMES: &[u64] = &[2, 5, 29, 17];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRequest {
    pub node: String,
    /// The DNS names and addresses that it asks to serve at.
    pub hosts: Vec<String>,
}

impl NodeRequest {
    /// Takes a CertificateSigningRequest's `request`, whose signature the API server has checked.
    pub fn parse(base64: &str) -> Option<Self> {
        let pem = BASE64_STANDARD.decode(base64).ok()?;
        // Parsers may differ on which of several blocks counts.
        let blocks = str::from_utf8(&pem).ok()?.matches("-----BEGIN").count();
        let der =
            CertificateSigningRequestDer::from_pem_slice(&pem).ok().filter(|_| blocks == 1)?;
        let request = yasna::parse_der(&der, |reader| {
            reader.read_sequence(|signed| {
                let request = read_request(signed.next())?;
                let _algorithm_and_signature =
                    (signed.next().read_der()?, signed.next().read_der()?);
                Ok(request)
            })
        });
        request.ok()
    }
}

fn invalid() -> ASN1Error {
    ASN1Error::new(ASN1ErrorKind::Invalid)
}

fn read_request(reader: BERReader) -> ASN1Result<NodeRequest> {
    reader.read_sequence(|fields| {
        let _version = fields.next().read_u8()?;
        let (group, user) = fields.next().read_sequence(|subject| {
            Ok((read_text(subject.next(), ORGANIZATION)?, read_text(subject.next(), COMMON_NAME)?))
        })?;
        let node = user.strip_prefix("system:node:").filter(|_| group == "system:nodes");
        let _public_key = fields.next().read_der()?;
        let attributes = fields.next().read_tagged_implicit(Tag::context(0), |attributes| {
            attributes.collect_set_of(read_hosts)
        })?;
        Ok(NodeRequest { node: node.ok_or_else(invalid)?.into(), hosts: attributes.concat() })
    })
}

/// A sequence of the identifier `kind` and one value.
fn read_labelled<T>(
    reader: BERReader,
    kind: &[u64],
    read_value: impl FnOnce(BERReader) -> ASN1Result<T>,
) -> ASN1Result<T> {
    reader.read_sequence(|pair| {
        let is_expected = pair.next().read_oid()?.components() == kind;
        if is_expected { read_value(pair.next()) } else { Err(invalid()) }
    })
}

fn read_text(reader: BERReader, kind: &[u64]) -> ASN1Result<String> {
    let values = reader.collect_set_of(|it| read_labelled(it, kind, |it| it.read_tagged_der()))?;
    match &values[..] {
        [text] if [TAG_PRINTABLESTRING, TAG_UTF8STRING].contains(&text.tag()) => {
            String::from_utf8(text.value().into()).map_err(|_| invalid())
        }
        _ => Err(invalid()),
    }
}

fn read_hosts(attribute: BERReader) -> ASN1Result<Vec<String>> {
    let read_extension = |extension: BERReader| {
        let names = read_labelled(extension, ALTERNATIVE_NAMES, |value| value.read_bytes())?;
        yasna::parse_der(&names, |names| names.collect_sequence_of(read_host))
    };
    let lists = read_labelled(attribute, EXTENSION_REQUEST, |values| {
        values.collect_set_of(|extensions| extensions.collect_sequence_of(read_extension))
    })?;
    Ok(lists.concat().concat())
}

fn read_host(reader: BERReader) -> ASN1Result<String> {
    let name = reader.read_tagged_der()?;
    let (v4, v6) = (<[u8; 4]>::try_from(name.value()), <[u8; 16]>::try_from(name.value()));
    let address = v4.map(IpAddr::from).or(v6.map(IpAddr::from));
    let host = match name.tag() {
        tag if tag == Tag::context(2) => String::from_utf8(name.value().into()).ok(),
        tag if tag == Tag::context(7) => {
            address.ok().map(|address| address.to_canonical().to_string())
        }
        _ => None,
    };
    host.ok_or_else(invalid)
}

#[cfg(test)]
pub mod tests {
    use rcgen::DnType::{CommonName, OrganizationName};
    use rcgen::{CertificateParams, DistinguishedName, KeyPair, KeyUsagePurpose, SanType};

    use super::*;

    pub fn encoded(node: &str, hosts: &[&str], change: fn(&mut CertificateParams)) -> String {
        let hosts: Vec<_> = hosts.iter().map(|host| host.to_string()).collect();
        let mut params = CertificateParams::new(hosts).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(OrganizationName, "system:nodes");
        params.distinguished_name.push(CommonName, format!("system:node:{node}"));
        change(&mut params);
        let request = params.serialize_request(&KeyPair::generate().unwrap()).unwrap();
        BASE64_STANDARD.encode(request.pem().unwrap())
    }

    #[test]
    fn only_a_kubelets_request_is_read() {
        let hosts = ["w1", "192.0.2.7", "2001:db8::7"];
        let parse = |change| NodeRequest::parse(&encoded("w1", &hosts, change));
        let expected = NodeRequest { node: "w1".into(), hosts: hosts.map(String::from).into() };
        assert_eq!(parse(|_| {}), Some(expected));
        assert_eq!(
            parse(|it| it.distinguished_name.push(OrganizationName, "system:masters")),
            None
        );
        assert_eq!(parse(|it| it.distinguished_name.push(CommonName, "admin")), None);
        assert_eq!(parse(|it| it.key_usages.push(KeyUsagePurpose::KeyCertSign)), None);
        let with_uri = |it: &mut CertificateParams| {
            it.subject_alt_names.push(SanType::URI("a://b".try_into().unwrap()));
        };
        assert_eq!(parse(with_uri), None);
    }

    #[test]
    fn fuzzing_finds_only_names_that_are_in_the_request() {
        let pem = BASE64_STANDARD.decode(encoded("w1", &["w1", "192.0.2.7"], |_| {})).unwrap();
        kimg_fuzz::bytes(&[CertificateSigningRequestDer::from_pem_slice(&pem).unwrap()], |der| {
            let (label, body) = ("CERTIFICATE REQUEST-----", BASE64_STANDARD.encode(der));
            let pem = format!("-----BEGIN {label}\n{body}\n-----END {label}\n");
            let Some(request) = NodeRequest::parse(&BASE64_STANDARD.encode(pem)) else {
                return false;
            };
            let user = format!("system:node:{}", request.node);
            assert!(der.windows(user.len()).any(|it| it == user.as_bytes()));
            true
        });
    }
}
