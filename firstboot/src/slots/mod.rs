//! The two root slots: which image runs, which is spare, and whether the first is on trial.
//!
//! The boot loader gives a new image one try. Only the agent's word makes it the lasting choice, so
//! any reboot before that ends on the old one.

mod esp;
pub mod stage;
pub mod watchdog;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use kimg_firstboot::config::Version;
use kimg_firstboot::image::entry::{Credit, Entry};
use kimg_firstboot::image::{DESCRIPTION, Image, ImageId};
use kimg_firstboot::remote::{Attempt, Slots};
use serde::{Deserialize, Serialize};

use self::esp::Esp;
use crate::host;
use crate::system::{self, PRIVATE};

const LEDGER: &str = "/var/lib/kimg/slots.json";

/// Init makes these links, unless the machine runs from memory.
const ESP: &str = "/run/kimg/slots/esp";
const SLOTS: [&str; 2] = ["/run/kimg/slots/a", "/run/kimg/slots/b"];
const RUNNING: &str = "/run/kimg/slots/running";

/// Held while the ledger or the ESP changes.
static CHANGING: Mutex<()> = Mutex::new(());

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    version: Version<1>,
    /// What the spare slot holds whole.
    spare: Option<Image>,
    can_go_back: bool,
    trial: Option<Trial>,
    failed: BTreeSet<ImageId>,
}

#[derive(Serialize, Deserialize)]
struct Trial {
    attempt: Attempt,
    previous: Image,
    /// The boot in which it was asked for.
    armed_in: String,
}

impl Ledger {
    fn load() -> Result<Self> {
        Ok(system::load(LEDGER)?.unwrap_or_default())
    }

    fn save(&self) -> Result<()> {
        system::write_durably(LEDGER, serde_json::to_vec_pretty(self)?, PRIVATE)
    }
}

/// `running` is `None` for a container's first root, which is in neither slot.
pub fn announce(esp: &str, slots: [&str; 2], running: Option<usize>) -> Result<()> {
    fs_err::create_dir_all("/run/kimg/slots")?;
    let links = [(esp, ESP)].into_iter().chain(slots.into_iter().zip(SLOTS));
    let mut links = links.chain(running.map(|index| (SLOTS[index], RUNNING)));
    Ok(links.try_for_each(|(target, link)| fs_err::os::unix::fs::symlink(target, link))?)
}

fn running_index() -> Option<usize> {
    let link = std::fs::read_link(RUNNING).ok()?;
    SLOTS.iter().position(|slot| Path::new(slot) == link)
}

fn spare_slot() -> &'static str {
    SLOTS[running_index().map_or(0, |index| 1 - index)]
}

/// A container that `kimg run` did not start is not told, and has an id of zeros.
fn running_id() -> Result<ImageId> {
    system::kernel_argument(ImageId::ARGUMENT).map_or(Ok(ImageId([0; 6])), |id| id.parse())
}

pub fn running() -> Result<Image> {
    Ok(Image { id: running_id()?, description: system::load(DESCRIPTION)?.unwrap_or_default() })
}

pub fn report() -> Result<Slots> {
    let Ledger { spare, can_go_back, trial, failed, .. } = Ledger::load()?;
    Ok(Slots {
        running: running()?,
        slot: running_index().map(|index| ['a', 'b'][index]),
        room: Path::new(ESP).exists().then(stage::room).transpose()?,
        spare,
        can_go_back,
        is_on_trial: trial.is_some(),
        failed,
    })
}

/// That which this boot is, if it is one.
pub fn trial() -> Result<Option<Attempt>> {
    let Some(Trial { attempt, .. }) = Ledger::load()?.trial else { return Ok(None) };
    Ok((attempt.image == running_id()?).then_some(attempt))
}

/// Gives the spare slot the next boot.
pub fn arm(attempt: Attempt) -> Result<()> {
    let _changing = CHANGING.lock().unwrap();
    let (mut ledger, image) = (Ledger::load()?, attempt.image);
    ensure!(trial()?.is_none(), "the running image is still on trial");
    ensure!(ledger.spare.as_ref().map(|it| it.id) == Some(image), "{image} is not staged");
    ledger.trial = Some(Trial { attempt, previous: running()?, armed_in: host::boot_id()? });
    ledger.save()?;

    let esp = Esp::open()?;
    let number = esp.entries()?.iter().map(|entry| entry.number).max().unwrap_or_default() + 1;
    esp.drop_entries(|entry| entry.image == image)?;
    let entry = Entry { number, image, credit: Credit::OneTry };
    esp.write(&entry.path(), entry.text().as_bytes())?;
    esp.close()
}

/// Ends this boot's trial, if it is one, in the new image's favour.
pub fn keep() -> Result<()> {
    let _changing = CHANGING.lock().unwrap();
    let (mut ledger, running) = (Ledger::load()?, running_id()?);
    let Some(trial) = ledger.trial.take_if(|it| it.attempt.image == running) else { return Ok(()) };
    let esp = Esp::open()?;
    let entry = esp.entries()?.into_iter().rfind(|entry| entry.image == running);
    entry.context("the running image has no boot entry")?.change(esp.folder(), Credit::Kept)?;
    esp.close()?;
    ledger.failed.remove(&running);
    (ledger.spare, ledger.can_go_back) = (Some(trial.previous), !trial.attempt.is_rollback);
    ledger.save()
}

/// Closes a trial that an earlier boot has left open. Gives the image, if it had its try.
pub fn close_lost_trial() -> Result<Option<ImageId>> {
    let _changing = CHANGING.lock().unwrap();
    let (mut ledger, boot) = (Ledger::load()?, host::boot_id()?);
    let is_lost =
        |it: &mut Trial| it.armed_in != boot && running_id().ok() != Some(it.attempt.image);
    let Some(Trial { attempt: Attempt { image, .. }, .. }) = ledger.trial.take_if(is_lost) else {
        return Ok(None);
    };
    let esp = Esp::open()?;
    let was_tried = esp.entries()?.iter().any(|it| it.image == image && it.credit == Credit::Spent);
    esp.drop_entries(|entry| entry.image == image && entry.credit == Credit::OneTry)?;
    esp.close()?;
    watchdog::collect_last_words()?;
    ledger.failed.extend(was_tried.then_some(image));
    ledger.save().map(|()| was_tried.then_some(image))
}
