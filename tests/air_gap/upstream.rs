//! Local stand-ins for the sites and registries that `kimg:kubernetes` names, laid out as they are.
//! The programs are real ones, of the versions that Debian and conda-forge have.

use std::fs;

use kimg_tests::image::{Blob, Layout, Packing};
use kimg_tests::project::Project;
use kimg_tests::registry::Registry;
use kimg_tests::server::Server;
use kimg_tests::{kimg, succeed, target_folder};
use serde_json::json;
use tempfile::TempDir;

const PARTS: &str = "
    debian.omit = ['systemd']
    debian.packages = [
        'busybox-static', 'catatonit', 'containerd', 'containernetworking-plugins', 'etcd-client',
        'etcd-server', 'runc',
    ]
    archive = [
        { conda = 'coredns=1.8.4', include = ['bin/coredns'], into = '/usr' },
        { conda = 'kubernetes-client=1.34.3', include = ['bin/kubectl'], into = '/usr' },
        { conda = 'kubernetes-node=1.34.3', include = ['bin/kubelet', 'bin/kube-proxy'], into = '/usr' },
        { conda = 'kubernetes-server=1.34.3', include = ['bin/kube-{api,con,sch}*'], into = '/usr' },
    ]";

/// Debian's runc, unlike the official one, needs a library.
const RECIPE: &str = "extends = ['kimg:kubernetes']
    debian.packages = ['libseccomp2']
    vars.kubernetes = '1.34.3'
    vars.coredns = '1.8.4'";

/// The recipe's variables, and the packages whose versions they get.
const VERSIONS: [(&str, &str); 4] = [
    ("etcd", "etcd-server"),
    ("containerd", "containerd"),
    ("runc", "runc"),
    ("cni_plugins", "containernetworking-plugins"),
];

const LAY_OUT: &str = r#"
    tar -xf out/t.rootfs.tar usr/bin usr/sbin usr/lib/cni; rm out/t.rootfs.tar; usr=$PWD/usr; sites=$PWD/sites
    enter() { mkdir -p "$sites/$1"; cd "$sites/$1"; }
    release() { enter "github.com/$1/releases/download/v$2"; }
    pack() { tar --use-compress-program 'gzip -1' -cf "$@"; }
    (
        enter dl.k8s.io/release/v1.34.3/bin/linux/amd64; mv "$usr"/bin/kube* .
        for it in *; do openssl dgst -sha256 -r $it | head -c 64 > $it.sha256; done

        release etcd-io/etcd $etcd; name=etcd-v$etcd-linux-amd64
        mkdir $name; mv "$usr"/bin/etcd* $name; pack $name.tar.gz $name; rm -r $name
        echo > etcd-v$etcd-linux-arm64.tar.gz; sha256sum *.gz > SHA256SUMS

        release opencontainers/runc $runc; cp -L "$usr"/bin/runc runc.amd64; echo > runc.arm64
        printf '%s\n' '-----BEGIN PGP SIGNED MESSAGE-----' 'Hash: SHA512' '' "$(sha256sum runc.*)" \
            '-----BEGIN PGP SIGNATURE-----' '' '-----END PGP SIGNATURE-----' > runc.sha256sum
    ) &
    release containerd/containerd $containerd; name=containerd-$containerd-linux-amd64.tar.gz
    pack $name -C "$usr" bin/{containerd,containerd-shim-runc-v2,ctr}; sha256sum $name > $name.sha256sum

    release containernetworking/plugins $cni_plugins; name=cni-plugins-linux-amd64-v$cni_plugins.tgz
    pack $name -C "$usr/lib/cni" .; sha256sum $name > $name.sha256
    wait $!
"#;

pub struct Upstream {
    pub sites: Server,
    pub registry: Registry,
    layout: Layout,
    busybox: Blob,
    /// Lines like `runc='1.1.15'`, which both a shell and TOML read.
    versions: [String; 4],
    _parts: Project,
}

/// A project whose store starts with the lab's packages, to save time, but knows no upstream URL.
pub struct Production {
    pub project: Project,
    _store: TempDir,
}

impl Upstream {
    pub fn of_debian(suite: &str) -> Self {
        let parts = Project::with_shared_store(&format!("debian.suite = '{suite}'{PARTS}"));
        parts.run("build");
        let lock = parts.read("recipe.lock");
        let versions = VERSIONS.map(|(variable, package)| {
            let (_, rest) = lock.split_once(&format!("\"{package}\"\nversion = \"")).unwrap();
            format!("{variable}='{}'\n", rest.split(['~', '+', '-']).next().unwrap())
        });
        parts.shell(&(versions.concat() + LAY_OUT));
        let (registry, layout) = (Registry::with_tokens(), Layout::default());
        let program = |name| {
            layout.file(name, fs::read(parts.path("usr/bin").join(name)).unwrap(), Packing::Gzip)
        };
        let [pause, coredns, busybox] = ["catatonit", "coredns", "busybox"].map(program);
        let sites = Server::of_folder(parts.path("sites"));
        let it = Self { sites, registry, layout, busybox, versions, _parts: parts };
        it.publish("registry.k8s.io/pause:3.10.1", &pause, &["/catatonit", "-P"]);
        it.publish("registry.k8s.io/coredns/coredns:v1.8.4", &coredns, &["/coredns"]);
        // kube-router itself is not to be had, so the cluster uses `bridge`.
        it.publish_greeter("docker.io/cloudnativelabs/kube-router:v2.11.1");
        it
    }

    /// An image that prints its own name. Returns its index and its manifest.
    pub fn publish_greeter(&self, name: &str) -> [Blob; 2] {
        self.publish(name, &self.busybox, &["/busybox", "echo", name])
    }

    /// As public images are: for several platforms, twice for one, and with an attestation.
    fn publish(&self, name: &str, layer: &Blob, entrypoint: &[&str]) -> [Blob; 2] {
        let layout = &self.layout;
        let foreign = layout.file("foreign", "", Packing::Gzip);
        let other = |arch| layout.image_with(&[&foreign], arch, json!({}));
        let ours = layout.image_with(&[layer], "amd64", json!({ "Entrypoint": entrypoint }));
        let index = layout.index(&[
            ("linux/arm64", &other("arm64")),
            ("linux/amd64", &ours),
            ("linux/amd64", &other("amd64")),
            ("unknown/unknown", &other("unknown")),
        ]);
        self.registry.push(name, layout, &index);
        [index, ours]
    }

    /// `kimg:kubernetes`, with `entries` added.
    pub fn production(&self, entries: &str) -> Production {
        let versions = self.versions.join("vars.");
        let mut project = Project::new(&format!("{RECIPE}\nvars.{versions}{entries}"));
        project.keep_to_loopback();
        self.registry.admit(&project);
        let sites = ["dl.k8s.io", "github.com"]
            .map(|it| format!("'https://{it}' = '{}/{it}'\n", self.sites.url));
        let registries = ["registry.k8s.io", "docker.io"]
            .map(|it| format!("'{it}' = '{}/{it}'\n", self.registry.host));
        project
            .write("config.toml", format!("[mirrors]\n{}{}", sites.concat(), registries.concat()));

        succeed(kimg().args(["inspect", "kimg:lab"]).current_dir(target_folder()));
        let (store, shared) =
            (TempDir::new_in(target_folder()).unwrap(), target_folder().join("test-store/v1"));
        project.shell(&format!(
            "ln -s {:?} store; mkdir store/v1; cp -al {shared:?}/{{downloads,packs}} store/v1",
            store.path()
        ));
        Production { project, _store: store }
    }

    pub fn request_counts(&self) -> [usize; 2] {
        [self.sites.requests().len(), self.registry.requests().len()]
    }
}
