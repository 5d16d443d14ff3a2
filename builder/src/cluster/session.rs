//! A command's hold on the cluster: its lock, its waits, and its way to the API.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kimg_firstboot::config::Host;
use kimg_firstboot::pki::random;
use kimg_firstboot::progress::printable;
use kimg_firstboot::remote::Request;
use serde_json::Value;

use super::access::Consent;
use super::agents::Agents;
use super::{quorum, survey};
use crate::problem::Problem;
use crate::progress;

/// After this long, a command that was killed no longer holds up the next.
const LOCK_SECONDS: u32 = 12;
const RENEW_EVERY: Duration = Duration::from_secs(2);

/// For what takes seconds on a machine that is well.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What is ready, or else what is awaited.
pub type Poll<T> = Result<T, String>;

pub struct Session<'a> {
    pub agents: &'a Agents,
    pub consent: Consent,
    holder: String,
    /// Whoever has taken the lock while this command could not renew it.
    usurper: Mutex<Option<String>>,
    /// The place in `control_plane` of the one that last served the API.
    gateway: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Majority,
    /// For a recovery.
    Anyone,
}

/// Runs `work` under the cluster's lock, which a dry run does not take.
pub fn hold<T>(
    agents: &mut Agents,
    (deed, needs): (&str, Needs),
    consent: Consent,
    work: impl FnOnce(&Session) -> Result<T>,
) -> Result<T> {
    let (who, machine) = (agents.credential.facts()?.name, nix::unistd::gethostname()?);
    let holder =
        format!("`{deed}` by {who} on {} ({})", machine.display(), hex::encode(random::<3>()));
    if consent.dry_run {
        return work(&Session::new(agents, consent, &holder));
    }
    Session::new(agents, consent, &holder).acquire(needs)?;
    // The last holder may have changed it.
    agents.refresh()?;
    let (session, (done, is_done)) =
        (Session::new(agents, consent, &holder), mpsc::channel::<()>());
    thread::scope(|scope| {
        let session = &session;
        scope.spawn(move || {
            loop {
                session.renew(LOCK_SECONDS);
                if is_done.recv_timeout(RENEW_EVERY) != Err(RecvTimeoutError::Timeout) {
                    return session.renew(0);
                }
            }
        });
        let _done = done;
        work(session)
    })
}

impl<'a> Session<'a> {
    fn new(agents: &'a Agents, consent: Consent, holder: &str) -> Self {
        Self { agents, consent, holder: holder.into(), usurper: None.into(), gateway: 0.into() }
    }

    fn lock(&self, seconds: u32) -> Request {
        Request::Lock { holder: self.holder.clone(), seconds }
    }

    /// Seats are asked in order, so that of two commands one gets all.
    fn acquire(&self, needs: Needs) -> Result<()> {
        let (seats, began) = (self.agents.cluster().etcd_seats(), Instant::now());
        self.wait("the cluster's lock", PATIENCE, || {
            let mut granted = Vec::new();
            for seat in seats {
                match self.agents.ask::<Option<String>>(seat, &self.lock(LOCK_SECONDS)) {
                    Ok(None) => granted.push(seat.clone()),
                    Ok(Some(other)) if began.elapsed().as_secs() > (LOCK_SECONDS + 3).into() => {
                        let cause = format!("the cluster is locked for {}", printable(&other));
                        bail!(Problem::new(cause).hint("wait until that has ended"));
                    }
                    Ok(Some(other)) => return Ok(Err(format!("{other} to end"))),
                    Err(_) => {}
                }
            }
            let is_enough = match needs {
                Needs::Anyone => !granted.is_empty(),
                Needs::Majority => {
                    granted.len() > seats.len() / 2 || self.has_most_voters(&granted)
                }
            };
            Ok(is_enough.then_some(()).ok_or("most of the nodes that run etcd to answer".into()))
        })
    }

    /// After a restore, most seats may be empty.
    fn has_most_voters(&self, granted: &[Host]) -> bool {
        let mut listed = survey::of_listed(self.agents);
        listed.retain(quorum::has_healthy_etcd);
        let voters = quorum::voters(&listed);
        voters.iter().filter(|it| granted.contains(it)).count() > voters.len() / 2
    }

    fn renew(&self, seconds: u32) {
        let seats = self.agents.cluster().etcd_seats();
        let answers = self.agents.ask_each::<Option<String>>(seats, &self.lock(seconds));
        let answers: Vec<_> = answers.into_iter().flat_map(|(_, other)| other).collect();
        let mut others: Vec<_> = answers.iter().flatten().cloned().collect();
        if others.len() > answers.len() / 2 {
            *self.usurper.lock().unwrap() = others.pop();
        }
    }

    /// Asks until the answer is ready. Fails at the limit, or if the lock is lost.
    pub fn wait<T>(
        &self,
        who: &str,
        limit: Duration,
        mut ask: impl FnMut() -> Result<Poll<T>>,
    ) -> Result<T> {
        let (began, mut remind_at) = (Instant::now(), Duration::from_secs(10));
        loop {
            if let Some(other) = &*self.usurper.lock().unwrap() {
                bail!("the cluster's lock was lost to {}", printable(other));
            }
            let awaited = match ask()? {
                Ok(answer) => return Ok(answer),
                Err(awaited) => printable(&awaited),
            };
            let waited = began.elapsed();
            let late =
                || Problem::new(format!("{who}: waited {} s for {awaited}", limit.as_secs()));
            ensure!(waited < limit, late().hint("see `kimg cluster status`, then run this again"));
            if waited > remind_at {
                progress::note(format_args!("{who}: waiting for {awaited}"));
                remind_at += Duration::from_secs(30);
            }
            thread::sleep(
                (waited / 10).clamp(Duration::from_millis(100), Duration::from_millis(500)),
            );
        }
    }

    /// The status code and object, from whichever control plane's API server is up.
    pub fn api(&self, method: &str, path: &str, body: Value) -> Result<(u16, Value)> {
        let request = Request::Api { method: method.into(), path: path.into(), body };
        let hosts: &[Host] = &self.agents.cluster().control_plane;
        self.wait("the API", PATIENCE, || {
            let at = self.gateway.load(Ordering::Relaxed);
            let why = match self.agents.ask::<(u16, Value)>(&hosts[at], &request) {
                Ok((status, object)) if status >= 500 => object["message"].to_string(),
                Ok(reply) => return Ok(Ok(reply)),
                Err(error) => format!("{error:#}"),
            };
            self.gateway.store((at + 1) % hosts.len(), Ordering::Relaxed);
            Ok(Err(format!("a server to answer ({why})")))
        })
    }

    /// `None` if there is no such object.
    pub fn object(&self, method: &str, path: &str, body: Value) -> Result<Option<Value>> {
        match self.api(method, path, body)? {
            (404, _) => Ok(None),
            (200..300, object) => Ok(Some(object)),
            (status, object) => bail!("{method} {path}: {status} {}", object["message"]),
        }
    }

    /// `path` has a query.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        let (mut items, mut next) = (Vec::new(), String::new());
        loop {
            let page =
                self.object("GET", &format!("{path}&limit=100&continue={next}"), Value::Null)?;
            let mut page = page.with_context(|| format!("the API has no {path}"))?;
            items.append(page["items"].as_array_mut().unwrap_or(&mut Vec::new()));
            match page["metadata"]["continue"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => next = token.into(),
                None => return Ok(items),
            }
        }
    }
}
