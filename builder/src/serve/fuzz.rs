//! Damaged requests, as anyone on the link can send them. DHCP's have a property test of their own.

use super::{http, tftp};

#[test]
fn http_requests() {
    let request = "POST /a/b?c HTTP/1.1\r\nContent-Length: 2\r\nHost: a\r\n\r\nab";
    kimg_fuzz::bytes(&[request], |mut bytes| http::Request::read(&mut bytes).is_ok());
}

#[test]
fn tftp_requests() {
    let request = b"\0\x01/ipxe.efi\xff\0octet\0blksize\x001468\0tsize\x000\0";
    kimg_fuzz::bytes(&[request], |bytes| tftp::Read::parse(bytes).is_some());
}
