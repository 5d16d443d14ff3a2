//! What keeps a node from having etcd, in words that tell the operator what to do.

use std::fmt;

use kimg_firstboot::config::{DnsName, Host};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Awaited {
    Clock,
    Permit,
    DistinctNames(DnsName),
    Founders(Vec<Host>),
    Promises(Vec<Host>),
    /// With the seats that are silent.
    Quorum(Vec<Host>),
    /// With the seats that have lost the cluster's data, which are a majority.
    Recovery(Vec<Host>),
    Namesake,
    Learner(Host),
    OwnMember,
    /// For a control plane whose etcd is on these machines.
    Voter(Vec<Host>),
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list =
            |hosts: &[Host]| hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(", ");
        match self {
            Self::Clock => write!(f, "the clock to be set: it is before the cluster's creation"),
            Self::Permit => write!(
                f,
                "this node is blank, and its permit to found a cluster has ended. If the cluster \
                 never existed or is meant to start empty, run `kimg cluster found`"
            ),
            Self::DistinctNames(name) => {
                write!(f, "distinct host names: two machines are called {name}")
            }
            Self::Founders(silent) => write!(
                f,
                "{} to answer: a blank node founds nothing while a founder is silent. \
                 Start or reconnect them",
                list(silent)
            ),
            Self::Promises(lagging) => write!(f, "{} to agree on the founders", list(lagging)),
            Self::Quorum(silent) if silent.is_empty() => write!(f, "etcd to elect a leader"),
            Self::Quorum(silent) => {
                write!(f, "etcd to have a quorum: start or reconnect {}", list(silent))
            }
            Self::Recovery(emptied) => write!(
                f,
                "recovery: {} lost the cluster's data, so etcd has no quorum. Nothing is changed \
                 meanwhile. Put their disks back, or run `kimg cluster restore`",
                list(emptied)
            ),
            Self::Namesake => write!(
                f,
                "another machine to stop: it is a live etcd member at this one's name or address"
            ),
            Self::Learner(seat) => write!(f, "{seat} to finish joining etcd"),
            Self::OwnMember => write!(f, "this node's etcd to catch up with the others"),
            Self::Voter(seats) => write!(f, "etcd to be up on any of {}", list(seats)),
        }
    }
}
