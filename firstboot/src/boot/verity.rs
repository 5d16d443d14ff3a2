//! Puts a root slot under dm-verity, through the device mapper's ioctls.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::image::verity::Verity;
use kimg_firstboot::layout::BLOCK;
use nix::sys::stat::minor;

const NAME: &str = "kimg-root";

/// Returns a device that reads as `slot` does, except that an altered block is an I/O error.
pub fn open(slot: &str, verity: &Verity) -> Result<String> {
    let (blocks, tree) = (verity.data_blocks, verity.first_hash_block());
    let (root_hash, salt) = (hex::encode(verity.root_hash), hex::encode(verity.salt));
    let parameters =
        format!("1 {slot} {slot} {BLOCK} {BLOCK} {blocks} {tree} sha256 {root_hash} {salt}");

    let control = fs_err::File::open("/dev/mapper/control")?;
    let mut load = Request::new();
    load.target_count = 1;
    load.target_sectors = blocks * BLOCK / 512;
    load.target_type = padded("verity")?;
    load.target_parameters = padded(&parameters)?;

    let created = Request::new().send(&control, DM_DEV_CREATE)?;
    load.send(&control, DM_TABLE_LOAD)?;
    // Without the suspend flag, this one resumes.
    Request::new().send(&control, DM_DEV_SUSPEND)?;
    Ok(format!("/dev/dm-{}", minor(created.device)))
}

const DM_DEV_CREATE: u8 = 3;
const DM_DEV_SUSPEND: u8 = 6;
const DM_TABLE_LOAD: u8 = 9;
const DM_READONLY_FLAG: u32 = 1;
const HEADER_SIZE: usize = std::mem::offset_of!(Request, target_start);
const _: () = assert!(HEADER_SIZE == 312);

/// `struct dm_ioctl`, one `struct dm_target_spec` and its parameters, from linux/dm-ioctl.h.
#[repr(C)]
struct Request {
    version: [u32; 3],
    size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_and_padding: [u32; 2],
    device: u64,
    name: [u8; 128],
    uuid_and_padding: [u8; 136],
    target_start: u64,
    target_sectors: u64,
    target_status_and_next: [u32; 2],
    target_type: [u8; 16],
    target_parameters: [u8; 512],
}

impl Request {
    fn new() -> Self {
        Self {
            version: [4, 0, 0],
            size: size_of::<Self>() as u32,
            data_start: HEADER_SIZE as u32,
            target_count: 0,
            open_count: 0,
            flags: DM_READONLY_FLAG,
            event_and_padding: [0; 2],
            device: 0,
            name: padded(NAME).expect("the name is short"),
            uuid_and_padding: [0; 136],
            target_start: 0,
            target_sectors: 0,
            target_status_and_next: [0; 2],
            target_type: [0; 16],
            target_parameters: [0; 512],
        }
    }

    #[allow(unsafe_code)]
    fn send(mut self, control: &fs_err::File, command: u8) -> Result<Self> {
        let code = nix::request_code_readwrite!(0xfd, command, HEADER_SIZE);
        // SAFETY: the kernel reads and writes at most `self.size` bytes, which is all of `self`,
        // and every bit pattern is a valid `Request`.
        let status = unsafe { nix::libc::ioctl(control.as_raw_fd(), code, &raw mut self) };
        nix::errno::Errno::result(status).context("cannot set up dm-verity")?;
        Ok(self)
    }
}

fn padded<const N: usize>(text: &str) -> Result<[u8; N]> {
    ensure!(text.len() < N, "`{text}` is too long for the device mapper");
    let mut bytes = [0; N];
    bytes[..text.len()].copy_from_slice(text.as_bytes());
    Ok(bytes)
}
