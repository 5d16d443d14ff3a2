//! Reads a datasource's files, for as long as that takes, and keeps what it read for later boots.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kimg_firstboot::config::Version;
use kimg_firstboot::config::user_data::MAX_UNPACKED;
use kimg_firstboot::layout::{CLAIM_HEADER, PROGRESS_FILE};
use serde::{Deserialize, Serialize};

use super::detect::{Clues, Datasource, Place, Platform};
use super::{reports, shell};
use crate::http::{Reply, Url};
use crate::step::{Poll, Step};
use crate::system::{self, PRIVATE};

const SAVED: &str = "/var/lib/kimg/metadata.json";
const MOUNT_POINT: &str = "/run/kimg/seed-volume";

/// How long a node that has a saved copy waits for a newer one.
const PATIENCE_WITH_A_COPY: Duration = Duration::from_secs(10);
const PATIENCE_BEFORE_A_SHELL: Duration = Duration::from_secs(30);

pub trait Source {
    /// A file of the datasource, if it has it.
    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>>;
    fn include(&mut self, url: &str) -> Result<Vec<u8>>;

    fn require(&mut self, name: &str) -> Result<Vec<u8>> {
        self.read(name)?.with_context(|| format!("the metadata lacks {name}"))
    }

    fn text(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.read(name)?.map(|bytes| String::from_utf8_lossy(&bytes).trim().into()))
    }
}

/// All that a datasource answered. It is kept as it came, so a newer image reads it in its own way.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answers {
    version: Version<1>,
    pub datasource: Datasource,
    /// Where the service is, if there is one.
    pub addresses: Vec<SocketAddr>,
    /// In base64, by name or URL.
    files: BTreeMap<String, String>,
}

impl Answers {
    pub fn load() -> Result<Option<Self>> {
        system::load(SAVED)
    }

    pub fn save(&self) -> Result<()> {
        system::write_durably(SAVED, serde_json::to_vec_pretty(self)?, PRIVATE)
    }

    pub fn new(datasource: Datasource) -> Self {
        Self { version: Version, datasource, addresses: Vec::new(), files: BTreeMap::new() }
    }

    pub fn record(&mut self, name: &str, content: &[u8]) {
        self.files.insert(name.into(), BASE64_STANDARD.encode(content));
    }
}

impl Source for Answers {
    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let content = self.files.get(name).map(|text| BASE64_STANDARD.decode(text));
        content.transpose().with_context(|| format!("{SAVED} is damaged"))
    }

    fn include(&mut self, url: &str) -> Result<Vec<u8>> {
        self.read(url)?.with_context(|| format!("{SAVED} lacks it"))
    }
}

#[derive(Clone, Copy)]
struct Waiter<'a> {
    step: &'a Step,
    began: Instant,
    has_copy: bool,
}

impl Waiter<'_> {
    fn until<T>(self, mut ask: impl FnMut() -> Result<Poll<T>>) -> Result<T> {
        let mut pause = Duration::from_millis(50);
        self.step.wait(|| {
            let answer = ask()?;
            if let Poll::Pending(awaited) = &answer {
                let waited = self.began.elapsed();
                ensure!(!self.has_copy || waited < PATIENCE_WITH_A_COPY, "gave up on {awaited}");
                if waited > PATIENCE_BEFORE_A_SHELL {
                    shell::open(self.step);
                }
                // A service that throttles must be given room.
                std::thread::sleep(pause);
                pause = pause.mul_f32(1.25).min(Duration::from_secs(2));
            }
            Ok(answer)
        })
    }
}

/// The datasource itself.
pub struct Live<'a> {
    waiter: Waiter<'a>,
    pub answers: Answers,
    ec2_token: Option<String>,
}

impl<'a> Live<'a> {
    pub fn open(step: &'a Step, has_copy: bool) -> Result<Self> {
        let (waiter, clues) = (Waiter { step, began: Instant::now(), has_copy }, Clues::gather());
        let awaited = "a seed: attach a volume labelled cidata or config-2, or boot with `ds=`";
        let datasource = waiter.until(|| {
            Ok(clues.datasource(Path::exists)?.map_or(Poll::Pending(awaited.into()), Poll::Ready))
        })?;
        if let (Place::Url(base), Some(authority)) = (&datasource.place, &datasource.authority) {
            reports::send_to(url_of(base, PROGRESS_FILE)?.trusting(authority)?);
        }
        Ok(Self { waiter, answers: Answers::new(datasource), ec2_token: None })
    }

    fn download(&mut self, base: &str, name: &str) -> Result<Option<Vec<u8>>> {
        let Datasource { platform, authority, claim, .. } = self.answers.datasource.clone();
        let url = authority.iter().try_fold(url_of(base, name)?, |url, it| url.trusting(it))?;
        let claim = authority.and(claim.as_deref()).map(|claim| (CLAIM_HEADER, claim));
        // A machine's seed is often published only after the machine has started.
        let is_awaited =
            platform == Platform::NoCloud && ["meta-data", "user-data"].contains(&name);
        // A bucket forbids what it lacks, unless the caller may list it.
        let may_be_hidden = platform == Platform::NoCloud && !is_awaited && claim.is_none();
        let awaited = |why: &str| Poll::Pending(format!("{name} from {} ({why})", url.host()));
        let content = self.waiter.until(|| {
            let reply = match platform {
                Platform::Ec2 | Platform::Gce => {
                    ask_cloud(platform, base, name, &mut self.ec2_token)?
                }
                Platform::NoCloud | Platform::OpenStack => url.send("GET", claim.as_slice())?,
            };
            Ok(match reply {
                Reply::Found(content) => Poll::Ready(Some(content)),
                Reply::Absent if is_awaited => awaited("404 Not Found"),
                Reply::Absent => Poll::Ready(None),
                Reply::Unavailable(why) if may_be_hidden && why.starts_with("403") => {
                    Poll::Ready(None)
                }
                Reply::Unavailable(why) => awaited(&why),
            })
        })?;
        if self.answers.addresses.is_empty() {
            self.answers.addresses = url.addresses();
        }
        Ok(content)
    }
}

pub fn ask_cloud(
    platform: Platform,
    base: &str,
    name: &str,
    ec2_token: &mut Option<String>,
) -> Result<Reply> {
    let url = url_of(base, name)?;
    if platform == Platform::Gce {
        return url.send("GET", &[("Metadata-Flavor", "Google")]);
    }
    // IMDSv2: nothing is asked without a token, and any failure gets a new one.
    let lifetime = ("X-aws-ec2-metadata-token-ttl-seconds", "300");
    let token = match ec2_token.take() {
        Some(token) => token,
        None => match url_of(base, "latest/api/token")?.send("PUT", &[lifetime])? {
            Reply::Found(token) => String::from_utf8_lossy(&token).trim().into(),
            Reply::Absent => return Ok(Reply::Unavailable("it gives no IMDSv2 token".into())),
            unavailable @ Reply::Unavailable(_) => return Ok(unavailable),
        },
    };
    let reply = url.send("GET", &[("X-aws-ec2-metadata-token", &token)])?;
    *ec2_token = (!matches!(reply, Reply::Unavailable(_))).then_some(token);
    Ok(reply)
}

impl Source for Live<'_> {
    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let content = match self.answers.datasource.place.clone() {
            Place::Folder(folder) => read_file(&folder, name)?,
            Place::Volume(device) => read_from_volume(&device, name)?,
            Place::Url(base) => self.download(&base, name)?,
        };
        Ok(content.inspect(|content| self.answers.record(name, content)))
    }

    fn include(&mut self, text: &str) -> Result<Vec<u8>> {
        let url = Url::parse(text)?;
        let awaited = |why: &str| Poll::Pending(format!("an #include from {} ({why})", url.host()));
        let content = self.waiter.until(|| {
            Ok(match url.send("GET", &[])? {
                Reply::Found(content) => Poll::Ready(content),
                Reply::Absent => awaited("404 Not Found"),
                Reply::Unavailable(why) => awaited(&why),
            })
        })?;
        self.answers.record(text, &content);
        Ok(content)
    }
}

fn url_of(base: &str, name: &str) -> Result<Url> {
    if base.contains("%s") {
        return Url::parse(&base.replace("%s", name));
    }
    if base.contains('?') {
        return Url::parse(&format!("{base}{name}"));
    }
    Url::parse(&format!("{}/{name}", base.trim_end_matches('/')))
}

fn read_file(folder: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let mut content = Vec::new();
    match fs_err::File::open(Path::new(folder).join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?.take(MAX_UNPACKED as u64 + 1).read_to_end(&mut content)?,
    };
    ensure!(content.len() <= MAX_UNPACKED, "{name} is over 4 MiB: put large files in the image");
    Ok(Some(content))
}

/// The volume is never left mounted during a wait, so it can be swapped for a corrected one.
fn read_from_volume(device: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let unmount = || nix::mount::umount(MOUNT_POINT);
    let _in_case_an_earlier_agent_was_killed_here = unmount();
    let options = "ro,nodev,noexec,X-mount.mkdir";
    system::run("mount", &["-t", "vfat,iso9660", "-o", options, device, MOUNT_POINT])?;
    let content = read_file(MOUNT_POINT, name);
    unmount().context("cannot unmount the seed")?;
    content
}
