//! A real registry, behind a server that spoils some of its answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kimg_tests::assert_has;
use kimg_tests::image::{Blob, Layout, Packing};
use kimg_tests::project::Project;
use kimg_tests::registry::{PASSWORD, Registry, encoded_login};
use kimg_tests::server::{Reply, Request, Server};
use serde_json::json;

use crate::noise;
use crate::registries::{baking, push_text};

struct Scene {
    registry: Arc<Registry>,
    layer: Blob,
}

impl Scene {
    fn new() -> Self {
        let (registry, layout) = (Arc::new(Registry::with_passwords()), Layout::default());
        let layer = layout.file("data", noise(1, 900_000), Packing::Gzip);
        registry.push("app:1", &layout, &layout.image(&[&layer]));
        Self { registry, layer }
    }

    /// `spoil` gets the requests for the layer, each with its number and its true answer.
    fn behind(
        &self,
        spoil: impl Fn(usize, &Request, Reply) -> Reply + Send + Sync + 'static,
    ) -> (Project, Server) {
        // The front outlives the test, and must not keep the registry running.
        let (registry, layer, count) =
            (Arc::downgrade(&self.registry), self.layer.clone(), AtomicUsize::new(0));
        let front = Server::new(move |request| match registry.upgrade().unwrap().answer(request) {
            reply if reply.status == 401 || !request.path.ends_with(layer.hex()) => reply,
            reply => spoil(count.fetch_add(1, Relaxed), request, reply),
        });
        let host = front.url.trim_start_matches("http://");
        let project = Project::new(&baking(&[&format!("{host}/app:1")]));
        self.registry.admit_at(&project, host);
        (project, front)
    }

    fn range_starts(&self, front: &Server) -> Vec<Option<usize>> {
        let requests =
            front.requests().into_iter().filter(|it| it.path.ends_with(self.layer.hex()));
        requests.map(|request| request.range_start).collect()
    }

    /// Builds and bundles, and looks for the login in all that came of it.
    #[track_caller]
    fn recovers(&self, project: &Project) {
        project.write("log", project.progress("build") + &project.progress("bundle"));
        let blob = format!("usr/lib/kimg/images/blobs/sha256/{}", self.layer.hex());
        let found = project.shell(&format!("tar -xOf out/t.rootfs.tar {blob} | sha256sum"));
        assert_has(&found, self.layer.hex());
        assert_keeps_secrets(project);
    }
}

#[track_caller]
fn assert_keeps_secrets(project: &Project) {
    let secrets = format!("-e {PASSWORD} -e {} -e Bearer -e eyJhbGci", encoded_login());
    assert_eq!(project.shell(&format!("grep -rlaF {secrets} . || true")), "./docker/config.json");
}

#[test]
fn a_blob_resumes_after_a_cut_and_a_stall() {
    let scene = Scene::new();
    let (project, front) = scene.behind(|number, _, reply| match number {
        0 | 1 => Reply { cut_at: Some(300_000), stalls: number == 1, ..reply },
        _ => reply,
    });
    project.run("lock");
    project.write("config.toml", "timeout = 3");
    scene.recovers(&project);
    assert_has(&project.read("log"), "timed out");
    assert!(scene.range_starts(&front).ends_with(&[Some(300_000), Some(600_000)]));
}

#[test]
fn a_blob_starts_over_if_its_range_is_ignored_or_its_first_part_was_corrupt() {
    let scene = Scene::new();
    let whole = std::fs::read(scene.registry.stored(scene.layer.hex())).unwrap();
    let (project, front) = scene.behind(move |number, _, _| Reply {
        cut_at: (number == 0).then_some(1000),
        ..Reply::whole(&*whole)
    });
    scene.recovers(&project);
    assert_eq!(scene.range_starts(&front), [None, Some(1000)]);

    let (project, front) = scene.behind(|number, _, reply| match number {
        0 => Reply { cut_at: Some(1000), body: vec![0; reply.body.len()], ..reply },
        _ => reply,
    });
    scene.recovers(&project);
    assert_eq!(scene.range_starts(&front), [None, Some(1000), None]);
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_lasts_hours() {
    let scene = Scene::new();
    let limited = |headers: &str| Reply { headers: headers.into(), ..Reply::status(429) };
    let (project, _front) = scene.behind(move |number, _, reply| match number {
        0 => limited(""),
        1 => limited("Retry-After: 1\r\n"),
        _ => reply,
    });
    let began = Instant::now();
    scene.recovers(&project);
    assert!(began.elapsed() >= Duration::from_secs(2));

    let (project, front) = scene.behind(move |_, _, _| limited("Retry-After: 21600\r\n"));
    project.refuse("build", &["429 Too Many Requests", "set a mirror"]);
    assert_eq!(scene.range_starts(&front).len(), 1);
}

#[test]
fn another_origin_sees_no_login_even_if_it_asks() {
    let scene = Scene::new();
    let whole = std::fs::read(scene.registry.stored(scene.layer.hex())).unwrap();
    let elsewhere = Server::new(move |request| match &*request.path {
        "/first?signature=secret" => Reply::redirect("/second"),
        "/second" => Reply::whole(&*whole),
        _ => Reply {
            headers: "WWW-Authenticate: Bearer realm=\"/token\"\r\n".into(),
            ..Reply::status(401)
        },
    });
    let sent_to = |path| {
        let url = format!("{}{path}", elsewhere.url);
        scene.behind(move |_, _, _| Reply::redirect(&url)).0
    };
    let project = sent_to("/first?signature=secret");
    scene.recovers(&project);
    assert!(!project.read("log").contains("signature"));
    sent_to("/asking").refuse("build", &["401 Unauthorized"]);
    let requests = elsewhere.requests();
    assert_eq!(requests.len(), 3);
    assert!(requests.iter().all(|it| !it.headers.contains_key("authorization")), "{requests:?}");
}

#[test]
fn a_corrupt_or_endless_blob_never_enters_the_store() {
    let scene = Scene::new();
    let (project, _front) = scene.behind(|_, _, _| Reply::whole(vec![0; 2_000_000]));
    project.refuse("build", &["the server sends more than", "recipe.toml:3:"]);

    std::fs::write(scene.registry.stored(scene.layer.hex()), "rotten").unwrap();
    project.set_recipe(&baking(&[&format!("{}/app:1", scene.registry.host)]));
    scene.registry.admit(&project);
    project.refuse("build", &["wrong hash", scene.layer.hex(), "damaged", "recipe.toml:3:"]);
    assert_eq!(project.shell(&format!("find store -name {} -size +0", scene.layer.hex())), "");
}

#[test]
fn an_expired_token_is_renewed() {
    let registry = Registry::with_tokens();
    let tokens = registry.tokens.as_ref().unwrap();
    let project = Project::new(&baking(&[&push_text(&registry, "app:1", "").0]));
    registry.admit(&project);
    let before = tokens.server.requests().len();
    tokens.expire_next(1);
    project.write("log", project.progress("bundle"));
    assert_eq!(tokens.server.requests().len() - before, 2);
    assert_keeps_secrets(&project);

    tokens.expire_next(usize::MAX);
    project.refuse("lock --update", &["401 Unauthorized", "docker login"]);
}

#[test]
fn a_config_that_contradicts_its_index_is_refused() {
    let (registry, layout) = (Registry::with_passwords(), Layout::default());
    let image = layout.image_with(&[&layout.file("a", "", Packing::Gzip)], "arm64", json!({}));
    let name = registry.push("app:1", &layout, &layout.index(&[("linux/amd64", &image)]));
    let project = Project::new(&baking(&[&name]));
    registry.admit(&project);
    project.refuse("lock", &["contradicts its index", "is for linux/arm64", "recipe.toml:3:"]);
    assert!(!project.path("recipe.lock").exists());
}

#[test]
fn a_decompression_bomb_is_refused() {
    let (registry, layout) = (Registry::with_passwords(), Layout::default());
    let bomb = layout.file("zeros", vec![0; 300 << 20], Packing::Zstd);
    let name = registry.push("bomb:1", &layout, &layout.image(&[&bomb]));
    let project = Project::new(&format!("base = '{name}'"));
    registry.admit(&project);
    project.refuse("build", &["/zeros", "decompression bomb", "recipe.toml:3:"]);

    project.shell("truncate -s 1T hole; tar -Scf sparse.tar hole; rm hole");
    project.set_recipe("archive = [{ source = 'sparse.tar' }]");
    project.refuse("build", &["/hole", "decompression bomb"]);
    project.shell("{ tar -c recipe.toml; head -c 300M /dev/zero; } | zstd > endless.tar");
    project.set_recipe("archive = [{ source = 'endless.tar' }]");
    project.refuse("build", &["decompression bomb"]);
    assert_eq!(project.shell("find store -size +1M"), "");
}
