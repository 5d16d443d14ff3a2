//! The lines in which a node tells its console how the boot goes. People and `kimg run` read them.

use std::fmt;

const PREFIX: &str = "kimg: ";

/// The last step. Once it is done, the node is all that its user-data asked for.
pub const LAST_STEP: &str = "ready";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Started,
    Waiting,
    Note,
    Done,
    /// A line of a step's log. These come just before the failure that they explain.
    Log,
    Failed,
}

impl Kind {
    const ALL: [Self; 6] =
        [Self::Started, Self::Waiting, Self::Note, Self::Done, Self::Log, Self::Failed];

    fn word(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::Waiting => "waiting",
            Self::Note => "note",
            Self::Done => "done",
            Self::Log => "log",
            Self::Failed => "failed",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub step: String,
    pub kind: Kind,
    pub text: String,
}

/// Control characters become spaces, so `text` can neither forge a line nor drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Event {
    pub fn new(step: &str, kind: Kind, text: &str) -> Self {
        Self { step: step.into(), kind, text: printable(text).trim().into() }
    }

    /// Finds the event in a console line, which may begin with another program's unfinished one.
    pub fn parse(line: &str) -> Option<Self> {
        let mut parts = line.split_once(PREFIX)?.1.trim_end().splitn(3, ": ");
        let (step, word) = (parts.next()?, parts.next()?);
        let kind = Kind::ALL.into_iter().find(|kind| kind.word() == word)?;
        Some(Self::new(step, kind, parts.next().unwrap_or_default()))
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{PREFIX}{}: {}", self.step, self.kind.word())?;
        if self.text.is_empty() { Ok(()) } else { write!(f, ": {}", self.text) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_survive_a_shared_console() {
        for kind in Kind::ALL {
            for text in ["", "a: b", "one\nkimg: ready: done"] {
                let event = Event::new("etcd", kind, text);
                assert_eq!(event.to_string().lines().count(), 1);
                assert_eq!(Event::parse(&format!("node login: {event}\r\n")), Some(event));
            }
        }
        assert_eq!(Event::parse("[  OK  ] Started kimg: the agent"), None);
    }
}
