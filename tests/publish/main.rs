//! `kimg publish`, against stand-ins in a network of the test's own. These tests need root.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use kimg_tests::project::Project;
use kimg_tests::{Running, assert_has, attempt, clouds};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

struct Clouds {
    project: Project,
    _servers: Running,
}

impl Clouds {
    fn with_built(recipe: &str, format: &str) -> Self {
        let mut project = Project::with_shared_store(&format!("extends = ['{recipe}']"));
        project.run(&format!("build --format {format}"));
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        project.shell("ip link set lo up");
        clouds::lead_to_stand_ins(&mut project);
        Self { project, _servers: clouds::start(Command::new("env")) }
    }

    fn get(&self, path: &str) -> String {
        self.project.shell(&format!("curl -fsS --noproxy '*' {}/{path}", clouds::URL))
    }

    /// Publishes in vain, is interrupted, then publishes for real, then again. Returns the id, and what the cloud holds.
    fn publish(&self, command: &str, refusal: &str) -> (String, Value) {
        let state = || serde_json::from_str::<Value>(&self.get("state")).unwrap();
        let empty = state();
        self.get("refuse");
        let said = attempt(&mut self.project.kimg(command)).unwrap_err();
        [refusal, "retrying"].iter().for_each(|part| assert_has(&said, part));
        assert_eq!(state(), empty);

        let log = File::create(self.project.path("log")).unwrap();
        let mut interrupted = self.project.kimg(command).stderr(log).spawn().unwrap();
        self.project.await_text("log", "uploading", Duration::from_secs(60));
        self.project.shell(&format!("kill -INT {}", interrupted.id()));
        assert_eq!((interrupted.wait().unwrap().code(), state()), (Some(1), empty));

        let (id, published) = (self.project.run(command), state());
        assert!(!self.project.progress(command).contains("uploading"));
        assert_eq!((self.project.run(command), state()), (id.clone(), published.clone()));
        (id, published)
    }

    fn hash_of(&self, output: &str) -> String {
        self.project.shell(&format!("sha256sum out/{output} | head -c 64"))
    }
}

#[test]
fn a_snapshot_reads_back_equal_to_the_disk() {
    let clouds = Clouds::with_built("kimg:aws", "raw");
    let (id, state) = clouds.publish("publish aws --region eu-west-1", "UnauthorizedOperation");
    assert!(id.starts_with("ami-"), "{id}");
    assert_eq!(state["snapshots"], json!([clouds.hash_of("t.raw")]));
    let settings = ["BootMode", "EnaSupport", "ImdsSupport"].map(|it| &state["registered"][it]);
    assert_eq!(settings, ["uefi", "true", "v2.0"]);
}

#[test]
fn an_image_is_made_from_the_archive_which_is_then_deleted() {
    let clouds = Clouds::with_built("kimg:gce", "gce");
    let (id, state) = clouds.publish("publish gce --project p --bucket staging", "QUOTA_EXCEEDED");
    let image = &state["images"][id.strip_prefix("projects/p/global/images/").unwrap()];
    assert_eq!(image["sha256"], clouds.hash_of("t.gce.tar.gz"));
    assert_has(&image["guestOsFeatures"].to_string(), "UEFI_COMPATIBLE");
    assert_eq!(state["objects"], json!([]));
}
