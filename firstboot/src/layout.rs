//! Where the builder puts things in an image, and so where the agent finds them.

use uuid::{Uuid, uuid};

/// The agent in the root. The initrd holds the same file as `/init`.
pub const AGENT: &str = "/usr/bin/kimg-firstboot";

/// An OCI layout of the baked images. Each entry of its index has an [`IMAGE_NAME`] annotation.
pub const BAKED_IMAGES: &str = "/usr/lib/kimg/images";
pub const IMAGE_NAME: &str = "io.containerd.image.name";

/// The agent runs the baked images that are called so.
pub const SYSTEM_IMAGES: [&str; 3] = ["pause", "coredns", "kube-router"];

/// What an image is called: the last part of its repository.
pub fn short_name(image: &str) -> &str {
    image.rsplit('/').next().and_then(|last| last.split([':', '@']).next()).unwrap_or(image)
}

/// The initrd's kernel modules: plain ELF files, whose names sort dependencies first.
pub const INITRD_MODULES: &str = "/modules";

/// GPT partition types. Only the ESP's is standard, so that no other tool mounts ours unasked.
pub const ESP_TYPE: Uuid = uuid!("c12a7328-f81f-11d2-ba4b-00a0c93ec93b");
pub const SLOT_TYPE: Uuid = uuid!("6b696d67-736c-4f74-8d1e-5b0c7a3f9e01");
pub const STATE_TYPE: Uuid = uuid!("6b696d67-7374-4174-8d1e-5b0c7a3f9e02");

/// The least that a disk must have left for the node's state.
pub const SMALLEST_STATE: u64 = 1 << 30;

/// Where a netboot's second initrd puts the disk's image.
pub const NETBOOT_IMAGE: &str = "/kimg-image";

/// An ISO's primary descriptor is at this offset, and kimg's begins so. Such a disk is only read.
pub const ISO_DESCRIPTOR: u64 = 32 << 10;
pub const ISO_SIGNATURE: &[u8] = b"\x01CD001\x01\0KIMG";

/// The block size of the root file system and of its hash tree.
pub const BLOCK: u64 = 4096;

/// The kernel argument that gives the size of each root slot, in bytes.
pub const SLOT_SIZE_ARGUMENT: &str = "kimg.slot_size";

/// In a container, these files and this folder of the state stand for the partitions.
pub const CONTAINER_SLOTS: [&str; 2] = ["slot-a", "slot-b"];
pub const CONTAINER_ESP: &str = "esp";

/// The label that has the name of a Node's pool.
pub const POOL_LABEL: &str = "kimg/pool";

/// Where the node's state is mounted: its partition, or a folder that a container is given.
pub const STATE: &str = "/run/kimg/state";

/// The folders that take writes, besides `/var`. Only what was changed is kept, so a newer image
/// shows through everywhere else.
pub const OVERLAID: [&str; 7] = ["/etc", "/opt", "/usr/local", "/root", "/home", "/mnt", "/srv"];

/// A NoCloud seed as a folder, for nodes that have no disk to carry one.
pub const SEED_FOLDER: &str = "/run/kimg/seed";

/// What `kimg serve` adds to a NoCloud seed: the header in which an installed node sends its claim,
/// and the name to which a node posts its console's lines.
pub const CLAIM_HEADER: &str = "kimg-claim";
pub const PROGRESS_FILE: &str = "progress";

/// An image without this program is not a Kubernetes node.
pub const KUBELET: &str = "/usr/bin/kubelet";
