//! mkosi 25.3, set to build the same packages and binaries into the same kind of disk.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use kimg_tests::project::Project;
use kimg_tests::{shell, target_folder};

use crate::seconds;

const TOOLS: &str = "mkosi,systemd-repart,systemd-ukify,systemd-boot,erofs-utils,dosfstools,mtools,\
    cpio,zstd,kmod,apt-utils,ca-certificates,python3-pefile";

const PARTITIONS: [(&str, &str); 3] = [
    ("00-esp", "Type=esp\nFormat=vfat\nCopyFiles=/efi:/\nCopyFiles=/boot:/\nSizeMinBytes=512M"),
    (
        "10-root",
        "Type=root\nFormat=erofs\nCompression=lz4hc\nCopyFiles=/\nMinimize=best\n\
         Verity=data\nVerityMatchKey=root",
    ),
    ("20-verity", "Type=root-verity\nMinimize=best\nVerity=hash\nVerityMatchKey=root"),
];

pub struct Mkosi {
    folder: PathBuf,
}

impl Mkosi {
    /// Ends with a first build, which downloads the packages and fills the incremental cache.
    pub fn set_up(project: &Project) -> Self {
        let folder = target_folder().join("bench-mkosi");
        project.run("build --format rootfs -o given");
        let (given, lock) = (project.path("given/t.rootfs.tar"), project.path("recipe.lock"));
        let meaning: serde_json::Value =
            serde_json::from_str(&project.run("check recipe.toml --json")).unwrap();
        let patterns = meaning["remove"].as_array().unwrap().iter().filter_map(|it| it.as_str());
        let removed: Vec<_> = patterns.filter(|it| !it.starts_with('!')).collect();
        let removed = removed.join(" ").replace("/**", "");

        std::fs::create_dir_all(folder.join("mkosi.repart")).unwrap();
        for (name, settings) in PARTITIONS {
            let path = folder.join(format!("mkosi.repart/{name}.conf"));
            std::fs::write(path, format!("[Partition]\n{settings}\n")).unwrap();
        }
        let script = format!(
            r#"{mirror}
            [[ -x tools/usr/bin/mkosi ]] ||
                mmdebstrap --quiet --variant=apt --include={TOOLS} trixie tools "$(mirror Debian)"
            rm -rf mkosi.extra cache/*; mkdir -p mkosi.extra/etc cache packages python sandbox/etc/apt/{{sources.list.d,apt.conf.d}}
            cp -r tools/usr/lib/python3/dist-packages/mkosi python
            tar -C mkosi.extra -xf {given:?} --wildcards 'usr/bin/kube*' usr/bin/kimg-firstboot usr/lib/kimg
            cp /etc/apt/apt.conf.d/* sandbox/etc/apt/apt.conf.d; rm -f sandbox/etc/apt/apt.conf.d/*{{docker,debconf,packagekit,appstream}}*
            source() {{ printf 'Types: deb\nURIs: %s\nSuites: %s\nComponents: main\nSigned-By: %s\n\n' \
                "$(mirror $1)" "$2" /usr/share/keyrings/debian-archive-keyring.gpg; }}
            {{ source Debian 'trixie trixie-updates'; source Debian-Security trixie-security; }} \
                > sandbox/etc/apt/sources.list.d/mkosi.sources
            packages=$(awk -F'"' '/^image/ {{ exit }} /^name/ {{ print $2 }}' {lock:?} | paste -sd,)
            set -f; removed=$(echo {removed}); set +f
            printf '%s\n' '[Distribution]' Distribution=debian Release=trixie '[Output]' Format=disk \
                OutputDirectory=out '[Content]' Bootable=yes "Packages=$packages" "RemoveFiles=$removed" \
                '[Build]' ToolsTree=tools SandboxTrees=sandbox CacheDirectory=cache \
                PackageCacheDirectory=packages > mkosi.conf"#,
            mirror = kimg_tests::MIRROR_FUNCTION,
        );
        shell(&folder, &script);
        let mkosi = Self { folder };
        mkosi.build("--incremental=yes");
        mkosi
    }

    pub fn rebuild(&self) -> f64 {
        shell(&self.folder, "echo 1 >> mkosi.extra/etc/edited");
        seconds(|| self.build("--incremental=yes --cache-only=always"))
    }

    pub fn clean_build(&self) -> f64 {
        seconds(|| self.build("--incremental=no --cache-only=always"))
    }

    pub fn allocated(&self) -> u64 {
        self.folder.join("out/image.raw").metadata().unwrap().blocks() * 512
    }

    fn build(&self, options: &str) {
        shell(
            &self.folder,
            &format!("PYTHONPATH=$PWD/python python3 -m mkosi --force {options} build"),
        );
    }
}
